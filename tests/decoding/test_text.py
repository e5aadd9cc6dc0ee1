import tiny
from hypothesis import given, settings
from hypothesis import strategies as st

from selfspec.decoding.text import TextStream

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
