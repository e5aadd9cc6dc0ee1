"""transformers' tokenizer is the oracle."""

import puppet
import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer
from transformers import AutoTokenizer

from selfspec.errors import SelfspecError
from selfspec.loading import light_tokenizer
from selfspec.loading.light_tokenizer import LightTokenizer
from selfspec.loading.tokenizer_export import TOOL, export
from selfspec.options import Options
from selfspec.text.prompts import PromptFormat

RICH = """{{ bos_token }}{% set seen = namespace(users=0) %}
{% for tool in tools or [] %}{{ tool | tojson(indent=1) }}{% endfor %}
{% for m in messages %}
  {% if m.role == 'user' %}{% set seen.users = seen.users + 1 %}{% endif %}
  {% if m.role == 'system' and not loop.first %}{{ raise_exception('late system') }}{% endif %}
[INST]{% generation %}{{ seen.users }} {{ m.content | trim }}{% endgeneration %}{{ eos_token }}
{{ m.thinking }}{{ m.reasoning_content }}{{ documents }}
{% endfor %}
{% if add_generation_prompt %}{{ 'think' if enable_thinking else 'say' }}{% endif %}"""
ROLES = st.sampled_from(["system", "user", "assistant"])
TEXTS = st.lists(st.text(max_size=9) | st.sampled_from([" ", "\n\n1.", "</s>", "<|im_end|>"]))
FIELDS, REASONING = dict(role=ROLES, content=TEXTS.map("".join)), dict(reasoning_content=st.text())
MESSAGES = st.lists(st.fixed_dictionaries(FIELDS, optional=REASONING), min_size=1)
OPTIONS = st.sampled_from(
    [
        Options(), Options(raw=True), Options(tools=[TOOL]), Options(continue_final_message=True),
        Options(chat_template_kwargs={"enable_thinking": True}),
        Options(chat_template_kwargs={"documents": [{"text": "Sheep."}]}),
    ]
)  # fmt: skip


@pytest.fixture(scope="module", params=["smol", "gpt2", "sentencepiece"])
def pair(request):
    names = {"smol": tiny.SMOL, "gpt2": "openai-community/gpt2"}
    name = names.get(request.param)
    full = AutoTokenizer.from_pretrained(name) if name else puppet.tokenizer(RICH)
    saved = export(full)
    assert set(saved.features) == set(light_tokenizer.FEATURES if full.chat_template else ())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(light_tokenizer, "full_tokenizer", lambda _: full)
        yield [PromptFormat(x, 10**6, len(full)) for x in (LightTokenizer(saved, ""), full)]


def outcome(form, messages, options):
    try:
        ids = form.encode(messages, options)
    except SelfspecError as error:
        return str(error)
    return ids, form.tokenizer.decode(ids, clean_up_tokenization_spaces=False), form.ends


@given(MESSAGES, OPTIONS)
def test_ids_text_and_errors_are_transformers(pair, messages, options):
    light, full = (outcome(form, messages, options) for form in pair)
    assert light == full


@pytest.mark.parametrize(
    ("more", "variables"),
    [
        ({"reasoning_content": "Hm."}, {}),
        ({"role": "system"}, {}),
        ({}, {"documents": [{"text": "Sheep."}]}),
        ({}, {"documents": ["Sheep."]}),
    ],
)
def test_what_clients_send_does_not_import_transformers(monkeypatch, more, variables):
    """That would hold Python's lock, and so stop a server's streams."""
    monkeypatch.setattr(light_tokenizer, "full_tokenizer", lambda _: pytest.fail("it was imported"))
    form = PromptFormat(LightTokenizer(export(puppet.tokenizer(RICH)), ""), 999, 999)
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hi"} | more]
    outcome(form, messages, Options(chat_template_kwargs=variables))


@pytest.mark.parametrize("text", ["Hi", "A typed </s>"])
def test_text_is_tokenised_by_calls_that_let_other_threads_run(monkeypatch, text):
    form = PromptFormat(LightTokenizer(export(puppet.tokenizer(RICH)), ""), 999, 999)
    monkeypatch.setattr(Tokenizer, "encode", lambda *_, **__: pytest.fail("it holds the lock"))
    assert text in form.tokenizer.decode(form.encode(text))


def test_a_tokenizer_with_code_of_its_own_is_left_to_transformers():
    words = tiny.tokenizer()

    class Shouting(type(words)):
        def __call__(self, text, **more):
            return super().__call__(text.upper(), **more)

    assert export(words)
    words.__class__ = Shouting
    assert export(words) is None


@pytest.mark.parametrize(
    "template", ["{{ ''.__class__.__mro__ }}", "{{ messages.append(1) }}", "{{ dict.mro() }}"]
)
def test_a_template_stays_in_its_sandbox(template):
    light = LightTokenizer(export(puppet.tokenizer(template)), "")
    with pytest.raises(Exception, match="unsafe|no attribute"):
        light.render([{"role": "user", "content": "Hi"}], False, False)
