"""Prompts, chat templates and end tokens, as real checkpoints and clients have them."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from queue import Empty, Queue
from threading import Event

import puppet
import pytest
import tiny
import torch

import selfspec
from selfspec.loading.light_tokenizer import LightTokenizer
from selfspec.loading.tokenizer_export import export
from selfspec.options import Options
from selfspec.text.prompts import PromptFormat

JOINED = "{% for m in messages %}{{ m.content }}{% endfor %}"
USER = {"role": "user", "content": "a"}
CALL = {"type": "function", "function": {"name": "now", "arguments": '{"zone": "UTC"}'}}


def render(template, prompt, **options):
    return PromptFormat(puppet.tokenizer(template), 999, 999).render(prompt, Options(**options))


def test_only_a_continuation_begins_with_a_space():
    decoder = puppet.decoder(["▁dog", "▁ran"], template=JOINED)
    assert decoder.generate("a").text == "dog ran"
    assert decoder.generate("a", raw=True).text == " dog ran"
    assert decoder.generate([1, 15]).text == " dog ran"
    assert decoder.generate([USER], continue_final_message=True).text == " dog ran"
    stopped = decoder.generate("a", raw=True, stop=" dog")
    assert (stopped.text, stopped.finish_reason) == ("", "stop")


@pytest.mark.parametrize("end", ["<|eot_id|>", "</s>"])
def test_a_reply_ends_on_the_tokenizers_end_and_on_the_models(end):
    result = puppet.decoder(["▁dog", end, "▁ran"], end="<|eot_id|>").generate("a")
    assert (result.text, result.finish_reason, len(result.token_ids)) == (" dog", "stop", 2)


def test_the_drop_in_ends_only_where_transformers_does():
    module = puppet.model(puppet.tokenizer(end="<|eot_id|>"), ["▁dog", "<|eot_id|>", "▁ran"])
    ours = module.generate(
        torch.tensor([[1]]), max_new_tokens=3, custom_generate=selfspec.speculate
    )
    assert ours.shape == (1, 4)


def test_a_typed_start_token_is_not_doubled():
    form = PromptFormat(puppet.tokenizer(), 999, 999)
    assert form.encode("<s>a") == form.encode("a") == [1, 15]
    assert form.encode("<s><s>a") == [1, 1, 15]


@pytest.mark.parametrize("content", [{}, {"content": None}])
def test_a_tool_call_needs_no_content(content):
    template = (
        "{% for m in messages %}{{ m.content + '|' }}{% if 'tool_calls' in m %}"
        "{{ m.tool_calls[0].function.arguments.zone }}{% endif %}{% endfor %}"
    )
    call = {"role": "assistant", "tool_calls": [CALL], **content}
    assert render(template, [USER | {"tool_calls": None}, call]) == "a||UTC"


def test_a_template_may_want_the_arguments_as_text():
    template = "{{ '>' + messages[0].tool_calls[0].function.arguments }}"
    assert render(template, [{"role": "assistant", "tool_calls": [CALL]}]) == '>{"zone": "UTC"}'


def test_tools_go_where_the_template_looks_for_them():
    tools = [{"type": "function", "function": {"name": "now"}}]
    assert render("{{ xml_tools[0].function.name }}", "Hi", tools=tools) == "now"
    template = "{% for m in messages %}{{ m.content }}{{ m.tools }}<|/tool|>{% endfor %}"
    listed = '[{"name": "now"}]<|/tool|>Hi<|/tool|>'
    assert render(template, "Hi", tools=tools, system="Hush") == f"Hush{listed}"
    assert render(template, "Hi", tools=tools) == f"You are a helpful assistant.{listed}"


def test_a_token_that_ends_the_templates_turns_ends_a_reply():
    words = tiny.tokenizer(end="</s>")
    words.add_tokens(["<turn|>", "<|end|>", "<|tool_response>"], special_tokens=True)
    words.chat_template = "<|turn><turn|> <start_of_turn><end_of_turn> <|end|>"
    assert PromptFormat(words, 99, 999).ends == {tiny.END, words.convert_tokens_to_ids("<turn|>")}


def test_a_warm_start_marks_an_open_message_as_transformers_does():
    words, options = tiny.tokenizer(), Options(continue_final_message=True)
    words.chat_template = (
        "{% set m = messages[-1] %}{{ m.name if 'CONTINUE_FINAL' in m.content }}{{ m.content }}"
    )
    for tokenizer in words, LightTokenizer(export(words), ""):
        assert PromptFormat(tokenizer, 99, 259).render([USER | {"name": "b"}], options) == "ba"


def test_tools_variables_and_an_open_message_reach_the_template():
    template = "{{ tools[0].name }} {{ enable_thinking }} {{ messages[-1].content }}<end>"
    options = dict(tools=[{"name": "now"}], chat_template_kwargs={"enable_thinking": False})
    assert render(template, "Hi", **options) == "now False Hi<end>"
    assert render(template, "Hi", continue_final_message=True, **options) == "now False Hi"


def test_the_command_passes_them_too(capsys, tmp_path):
    model = tiny.save(tmp_path)
    (tmp_path / "chat_template.jinja").write_text("{{ lead }}{{ messages[0].content }}...")
    args = "generate", "Hi", "--model", model, "--json", "--max-new-tokens", 1
    flags = "--chat-template-kwargs", '{"lead": "12345"}', "--continue-final-message"
    assert json.loads(tiny.cli(capsys, *args, *flags)[1])["stats"]["num_prompt_tokens"] == 7
    status, _, err = tiny.cli(capsys, *args, "--chat-template-kwargs", "{lead: 1}")
    assert status == 2 and "invalid JSON" in err


@pytest.mark.parametrize(
    ("template", "options"),
    [
        ("{{ messages[0].content + 1 }}", {}),
        ("{{ 1 // 0 }}", {}),
        ("{% if %}", {}),
        ("{{ raise_exception('roles must alternate') }}", {}),
        (JOINED, {"chat_template_kwargs": {"chat_template": "mine"}}),
    ],
)
def test_whatever_a_template_raises_is_bad_input(template, options):
    with pytest.raises(selfspec.SelfspecError, match="template"):
        render(template, "a", **options)


@pytest.mark.parametrize(
    ("prompt", "words"),
    [
        (puppet.tokenizer(JOINED).apply_chat_template([USER]), '"input_ids"'),
        (["a", "b"], "one at a time"),
        ([[USER], [USER]], "one at a time"),
        ([[1, 2]], "one at a time"),
        (torch.tensor([[1, 2]]), "tolist"),
        (USER, "in a list"),
    ],
)
def test_the_wrong_kind_of_prompt_is_told_what_to_pass(prompt, words):
    with pytest.raises(selfspec.SelfspecError, match=words):
        tiny.decoder().generate(prompt)


@pytest.mark.parametrize("terminal", [False, True])
def test_control_characters_reach_a_pipe_but_not_a_terminal(
    capsys, tmp_path, monkeypatch, terminal
):
    words, text = puppet.tokenizer(), "\x1b[2J\x07\r\x9b\t\n"
    puppet.model(words, [*(f"<0x{x:02X}>" for x in text.encode()), "</s>"]).save_pretrained(
        tmp_path
    )
    words.save_pretrained(tmp_path)
    monkeypatch.setattr(sys.stdout, "isatty", lambda: terminal)
    args = "generate", "a", "--model", tmp_path
    shown = "\\x1b[2J\\x07\\r\\x9b\t\n" if terminal else text
    assert tiny.cli(capsys, *args)[1] == shown + "\n"
    assert json.loads(tiny.cli(capsys, *args, "--json")[1])["text"] == text


def test_large_texts_are_tokenised_one_at_a_time_and_small_ones_do_not_wait(monkeypatch):
    prompts, inside, free = PromptFormat(tiny.tokenizer(), 999, 999), Queue(), Event()

    def slow(text, start):
        inside.put(len(text))
        assert len(text) < 100_000 or free.wait(60)

    monkeypatch.setattr(prompts, "_tokenize", slow)
    with ThreadPoolExecutor(3) as pool:
        large = [pool.submit(prompts.tokenize, "a" * 600_000)]
        assert inside.get(timeout=60) == 600_000
        large.append(pool.submit(prompts.tokenize, "a" * 4_000_000))
        pool.submit(prompts.tokenize, "a" * 90_000).result(60)
        assert inside.get() == 90_000
        with pytest.raises(Empty):
            inside.get(timeout=0.2)
        free.set()
    assert [x.result() for x in large] == [None, None] and inside.get() == 4_000_000
