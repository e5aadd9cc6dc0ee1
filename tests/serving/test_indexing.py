"""Work that holds Python's lock for long is done before the server takes requests."""

from served import serving

from selfspec.sampling import grammars
from selfspec.text import markers


def test_no_request_copies_or_indexes_the_vocabulary(monkeypatch):
    with serving() as server:
        for module, name in (
            (grammars, "Tokenizer"),
            (grammars, "LLTokenizer"),
            (markers, "Tokenizer"),
        ):
            monkeypatch.setattr(module, name, None)
        long_grammar = {"regex": "|".join(map(str, range(grammars.LONGEST_UNTRIED // 3)))}
        reply = server.chat(
            [{"role": "user", "content": "</s>"}], logprobs=True, extra_body=long_grammar
        )
    assert reply.choices[0].message.content.isdigit()
