"""A state that cannot be cut back keeps snapshots where later prompts will part from it."""

import pytest
import tiny
from served import chat_request

from selfspec.engine.generation import OWNER, Extras, Tenant
from selfspec.engine.results import result_of
from selfspec.options import Options
from selfspec.pipeline import Pipeline
from selfspec.serving.chat import chat_replies
from selfspec.text.token_ids import BLOCK, shared_length

# It shows reasoning only after the user's last message, so the next one rewrites a loop of calls.
TEMPLATE = """{% set seen = namespace(last=0) %}
{% for m in messages %}{% if m.role == 'user' %}{% set seen.last = loop.index %}{% endif %}
{% endfor %}{{ tools }}
{% for m in messages %}<s>{{ m.role }}:
{% if loop.index > seen.last %}{{ m.reasoning_content }}{% endif %}{{ m.content }}</s>
{% endfor %}<s>assistant:"""
OPTIONS = Options(max_new_tokens=3, logprobs=True, draft="none", tools=[{"name": "look " * 20}])
SYSTEM = {"role": "system", "content": "Count the sheep. " * 20}
FAMILIES = ["qwen3_5_text", "lfm2", "mistral", "gemma4_text"]
GRAIN = 64


class Chats:
    def __init__(self, family, **config):
        words = tiny.tokenizer()
        words.chat_template = TEMPLATE
        target = tiny.target(family, max_position_embeddings=8192, **config)
        self.pipeline = Pipeline(target, words, head="none")
        self.prefixes = self.pipeline.engine.scheduler.prefixes
        self.prefixes.grain, self.prompts = GRAIN, []

    def run(self, ids, messages, tenant):
        made = self.pipeline.generation(ids, False, OPTIONS, Extras(tenant=Tenant(tenant, False)))
        made.landmarks = self.pipeline.landmarks(ids, messages, OPTIONS)
        self.pipeline.engine.add(made)
        self.pipeline.engine.run_until(lambda: made.finished)
        assert made.cached % GRAIN == 0
        for text in self.prefixes.kept:
            assert len(text.state.snapshots) <= text.state.most_snapshots
        return made

    def ask(self, messages, checked=False):
        """How much of what it shares with earlier prompts is read again."""
        ids = self.pipeline.prompts.encode(messages, OPTIONS)
        shared = max((shared_length(ids, x) for x in self.prompts), default=0)
        self.prompts.append(ids)
        made = self.run(ids, messages, "ours")
        if checked:
            cold = self.run(ids, messages, f"stranger {len(self.prompts)}")
            assert cold.cached == 0
            assert result_of(cold.chunks).logprobs == result_of(made.chunks).logprobs
        return shared - made.cached


def user(text):
    return {"role": "user", "content": text}


def step(number, rows=12):
    call = {"role": "assistant", "content": f"look({number})", "reasoning_content": "One more."}
    return [call, {"role": "tool", "content": f"{number} sheep, asleep\n" * rows}]


@pytest.mark.parametrize("family", FAMILIES)
def test_after_a_long_tool_loop_only_the_loop_is_read_again(family):
    chats, talk = Chats(family), [SYSTEM]
    most = chats.pipeline.model.chunk + GRAIN
    for turn, steps in enumerate([12, 4, 0]):
        talk += [user(f"Now field {turn}. " * 40)]
        assert chats.ask(talk, checked=turn == 1) < most
        for number in range(steps):
            talk += step(number)
            assert chats.ask(talk) < 2 * most
        talk += [{"role": "assistant", "content": "Done."}]
    assert chats.ask([SYSTEM, user("And the goats?")], checked=True) < GRAIN


@pytest.mark.parametrize("family", FAMILIES)
def test_conversations_that_take_turns_read_their_system_message_once(family):
    chats, talks = Chats(family), [[SYSTEM, user(f"{x} field. " * 170)] for x in "ABC"]
    assert all(chats.ask(talk) < GRAIN for talk in talks)
    for number in range(4):
        for talk in talks:
            talk += step(number)
            chats.ask(talk)
    for talk in talks:
        assert chats.ask([*talk, user("Thanks.")]) < chats.pipeline.model.chunk + GRAIN


def test_a_conversation_that_outgrows_the_window_keeps_its_beginning():
    chats, talk = Chats("mistral", sliding_window=800), [SYSTEM, user("Go on.")]
    for number in range(7):
        chats.ask(talk)
        talk += step(number)
    assert chats.prefixes.kept[-1].state.window.start > 0
    assert chats.ask([*talk, user("Thanks.")], checked=True) < 2 * GRAIN


@pytest.mark.parametrize("family", ["lfm2", "llama"])
def test_the_library_and_the_server_find_landmarks_for_a_model_that_needs_them(family):
    pipeline, talk = Chats(family).pipeline, [SYSTEM, user("Go on.")]
    choices = chat_replies(pipeline, chat_request(talk, n=2), OWNER)
    for made in pipeline.request(talk), *(x.generation for x in choices):
        opening, question = made.landmarks
        assert question - opening == (len("Go on.") if family == "lfm2" else 0)
    assert not any(pipeline.request(made.tokens).landmarks)


@pytest.mark.parametrize("length", [0, 1, BLOCK - 1, BLOCK, BLOCK + 1, 3 * BLOCK])
def test_the_shared_length(length):
    same = list(range(length))
    for a, b in ([], []), ([], [1]), ([1], [2]), ([1, 3] * BLOCK, [2, 3] * BLOCK):
        assert shared_length(same + a, same + b) == shared_length(same + b, same + a) == length
