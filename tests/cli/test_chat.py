"""`selfspec chat`."""

import io
import os
import select
import subprocess
import sys
from itertools import cycle, pairwise

import pytest
import tiny
from tiny import cli, records

import selfspec
from selfspec.blocks.runner import Runner
from selfspec.cli import output
from selfspec.pipeline import Pipeline


@pytest.fixture
def chat(capsys, folder, monkeypatch):
    """Gives each turn's messages and reply, and the notes. The context holds 1,024 tokens."""

    def run(lines, *flags):
        asked, stream = [], Pipeline.stream

        def watched(self, messages, **options):
            asked.append([message["content"] for message in messages])
            return stream(self, messages, **options)

        monkeypatch.setattr(Pipeline, "stream", watched)
        monkeypatch.setattr(sys, "stdin", io.StringIO("\n".join(lines)))
        _, out, err = cli(capsys, "chat", "--model", folder, "--json", "--draft", "none", *flags)
        return asked, records(out), err

    return run


@pytest.mark.parametrize("family", ["llama", "falcon_h1"])
def test_chat_reuses_its_state_and_equals_a_cold_run(capsys, tmp_path, monkeypatch, family):
    model, lines = tiny.save(tmp_path, family), ["x" * 200, "And then?"]
    monkeypatch.setattr(sys, "stdin", io.StringIO("\n".join(lines)))
    run, rows = Runner.run, []
    monkeypatch.setattr(Runner, "run", lambda self, x: (rows.extend(map(len, x)), run(self, x)))
    args = "--max-new-tokens", 8, "--draft", "none", "--json"
    selfspec.load(model)
    rows.clear()
    replies = records(cli(capsys, "chat", "--model", model, *args)[1])
    first, second = (reply["stats"]["num_prompt_tokens"] for reply in replies)
    assert sum(rows) - first - 2 * 7 < 120 < second
    turns = zip(
        ["user", "assistant", "user"], [lines[0], replies[0]["text"], lines[1]], strict=True
    )
    cold = selfspec.load(model).generate(
        [{"role": r, "content": c} for r, c in turns], max_new_tokens=8
    )
    assert replies[1]["token_ids"] == cold.token_ids


def test_chat_takes_a_system_message_and_keeps_the_conversation(capsys, folder, monkeypatch):
    lines = "/help", "/system", "one", "/system  Be brief.", "two", "/reset", "/systemd?"
    monkeypatch.setattr(sys, "stdin", io.StringIO("\n".join(lines)))
    _, out, err = cli(capsys, "chat", "--model", folder, "--max-new-tokens", 8, "--json")
    assert "/system TEXT" in err and "No system message" in err
    first, second, third = records(out)
    turns = ("user", "one"), ("assistant", first["text"]), ("user", "two")
    decoder = selfspec.load(folder, max_new_tokens=8, system="Be brief.")
    messages = [{"role": role, "content": text} for role, text in turns]
    assert second["token_ids"] == decoder.generate(messages).token_ids
    assert third["token_ids"] == decoder.generate("/systemd?").token_ids


def test_chat_edits_the_line_and_brings_back_the_last(folder):
    ours, theirs = os.openpty()
    command = sys.executable, "-m", "selfspec", "chat", "--model", folder
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=subprocess.PIPE) as chat:
        for keys in b"/system ac\x1b[Db\r", b"\x1b[Ad\r", b"\x04":  # Left, and then up.
            seen = b""
            while not seen.endswith(b"> "):
                assert select.select([ours], [], [], 120)[0]
                seen += os.read(ours, 1024)
            os.write(ours, keys)
        assert b"message: abc\nSystem message: abcd\n" in chat.stderr.read()


def test_ctrl_c_stops_the_reply_and_not_the_chat(capsys, folder, monkeypatch):
    shown = []

    def show(chunk, colour):
        shown.append(chunk)
        if len(shown) == 3:
            raise KeyboardInterrupt

    monkeypatch.setattr(output, "show", show)
    monkeypatch.setattr(sys, "stdin", io.StringIO("one\ntwo\n"))
    assert cli(capsys, "chat", "--model", folder, "--max-new-tokens", 8)[0] == 0
    assert len(shown) == 3 + 8


@pytest.mark.parametrize(
    "line, flags, note",
    [
        ("Hi", ["--max-new-tokens", 5], "cut at 5 tokens, the most that --max-new-tokens allows"),
        ("x" * 1000, [], "cut at 6 tokens, the most that the context allows"),
        ("Hi", ["--max-new-tokens", 5, "--regex", "[a-z]{5}"], None),
    ],
    ids=["limit", "context", "whole"],
)
def test_chat_says_when_a_reply_was_cut(chat, line, flags, note):
    err = chat([line], *flags)[2]
    assert note in err if note else "was cut" not in err


@pytest.mark.parametrize("system", ["Be brief.", "Be brief. " * 50], ids=["short", "long"])
def test_a_full_context_loses_its_oldest_turns_and_not_at_every_turn(chat, folder, system):
    lines = [f"Message {number}" for number in range(40)]
    asked, replies, err = chat(lines, "--max-new-tokens", 8, "--system", system)
    assert [len(reply["token_ids"]) for reply in replies] == [8] * 40
    whole = [x for line, reply in zip(lines, replies, strict=True) for x in (line, reply["text"])]
    for turn, texts in enumerate(asked):
        assert texts == whole[: 2 * turn + 1][-len(texts) :] and texts[0] in lines
    drops = sum(after[0] != before[0] for before, after in pairwise(asked))
    assert 1 < drops == err.count("forgets the oldest") < 10 and min(map(len, asked[1:])) > 1
    last = [
        {"role": role, "content": x} for role, x in zip(cycle(["user", "assistant"]), asked[-1])
    ]
    cold = selfspec.load(folder).generate(last, max_new_tokens=8, system=system)
    assert replies[-1]["token_ids"] == cold.token_ids


def test_only_a_message_that_cannot_fit_is_refused_and_the_conversation_stays(chat):
    asked, replies, err = chat(["one", "x" * 1024, "two", "y" * 1000], "--max-new-tokens", 4)
    assert asked == [["one"], ["one", replies[0]["text"], "two"], ["y" * 1000]]
    assert err.count("shorten it") == 1 and "oldest 2 turns" in err and err.count("forgets") == 1
