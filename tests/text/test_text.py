import puppet
import pytest
import tiny
from hypothesis import given, settings
from hypothesis import strategies as st

from selfspec.text.stream import TextStream

TOKENIZER = tiny.tokenizer()
LETTERS = "ab é漢🙂\n"


def pieces(ids, stops=()):
    stream, out = TextStream(TOKENIZER, stops), []
    for token in ids:
        out.append(stream.push(token))
        if stream.stopped:
            break
    return [*out, stream.close()]


@settings(max_examples=200)
@given(
    st.text(LETTERS, max_size=30), st.lists(st.text(LETTERS, min_size=1, max_size=3), max_size=2)
)
def test_text_ends_before_the_first_stop_to_be_completed(text, stops):
    expected = text
    for end in range(len(text) + 1):
        if found := [text.index(stop) for stop in stops if stop in text[:end]]:
            expected = text[: min(found)]
            break
    assert "".join(pieces(TOKENIZER.encode(text), stops)) == expected


@settings(max_examples=200)
@given(st.lists(st.integers(0, 258), max_size=30))
def test_any_bytes_join_to_the_tokenizers_own_text(ids):
    assert "".join(pieces(ids)) == TOKENIZER.decode(ids, skip_special_tokens=True)


def test_a_character_comes_out_whole_and_as_soon_as_it_is():
    assert pieces(TOKENIZER.encode("a漢b")) == ["a", "", "", "漢", "b", ""]


def test_a_special_token_can_be_a_stop():
    assert "".join(pieces(TOKENIZER.encode("a<</s>b<s>c"), ["<s>"])) == "a<b"


WORDS = puppet.tokenizer()


def said(names, prompt=""):
    stream = TextStream(WORDS, (), WORDS.encode(prompt) if prompt else ())
    return "".join(map(stream.push, WORDS.convert_tokens_to_ids(names))) + stream.close()


@settings(max_examples=100)
@given(st.text(LETTERS, min_size=1, max_size=8), st.text(LETTERS, max_size=12))
def test_a_prompt_and_its_continuation_join_up(prompt, rest):
    new = WORDS.encode(prompt + rest)[len(WORDS.encode(prompt)) :]
    if WORDS.encode(prompt) + new == WORDS.encode(prompt + rest):
        assert said(WORDS.convert_ids_to_tokens(new), prompt) == rest


@pytest.mark.parametrize(
    ("names", "prompt", "expected"),
    [
        (["▁dog", "s"], "a", " dogs"),
        (["▁dog", "s"], "", "dogs"),
        (["<pad>", "▁dog", "[INST]", "▁ran"], "a</s>", " dog ran"),
        (["<0xC3>", "<0xA9>", "<0xF0>", "<0x9F>"], "a", "é\ufffd"),
        (["<0xC3>", "<0xA9>", "<0xFF>", "<0x41>", "<0xE4>", "s"], "a", "é\ufffdA\ufffds"),
        (puppet.MARKERS, "a", ""),
        (puppet.TAGS, "a", "".join(puppet.TAGS)),
    ],
)
def test_spaces_bytes_and_special_tokens(names, prompt, expected):
    assert said(names, prompt) == expected


@pytest.mark.parametrize(
    ("tokenizer", "name"), [(WORDS, "<pad>"), (WORDS, "<0xFF>"), (TOKENIZER, "ÿ"), (WORDS, "▁")]
)
def test_a_long_run_costs_the_same_for_each_token(tokenizer, name, monkeypatch):
    decode, lengths = tokenizer.decode, []
    monkeypatch.setitem(
        vars(tokenizer), "decode", lambda ids, **k: (lengths.append(len(ids)), decode(ids, **k))[1]
    )
    stream = TextStream(tokenizer, ["stop"])
    for _ in range(500):
        stream.push(tokenizer.convert_tokens_to_ids(name))
    assert 0 < sum(lengths) < 12 * 500
