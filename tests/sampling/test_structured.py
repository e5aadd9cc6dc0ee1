"""Schemas, regular expressions and the user's logits processors."""

import json
import re
from collections import Counter

import jsonschema
import numpy as np
import pytest
import tiny
import torch
from tiny import cli, records
from transformers import NoRepeatNGramLogitsProcessor

import selfspec
from selfspec import SelfspecError
from selfspec.blocks.runner import Runner
from selfspec.engine.generation import Extras
from selfspec.engine.results import result_of
from selfspec.engine.streams import stream
from selfspec.options import Options
from selfspec.pipeline import Pipeline
from selfspec.sampling.sampling import Bias, Sampling

PERSON = {
    "type": "object",
    "properties": {
        "first name": {"type": "string", "maxLength": 6},
        "colour": {"enum": ["red", "green", None]},
        "ages": {"type": "array", "items": {"$ref": "#/$defs/age"}, "maxItems": 3},
    },
    "required": ["first name", "colour", "ages"],
    "additionalProperties": False,
    "$defs": {"age": {"type": "integer", "minimum": 0, "maximum": 120}},
}
PATTERN = r"(id [a-f]{2}/[0-9]é; ){3,5}"
DRAFTS = [
    dict(draft="auto"), dict(draft="lookup"), dict(num_draft_tokens=5), dict(draft_bits=4),
    dict(draft="lookup", num_draft_tokens=4), dict(draft="low-bit"),
    dict(draft="layer-skip", num_draft_tokens=3), dict(draft="early-exit"),
]  # fmt: skip


def chain_of_references(length):
    links = {str(n): {"$ref": f"#/$defs/{n + 1}"} for n in range(length)}
    return {"$ref": "#/$defs/0", "$defs": links | {str(length): {"const": 1}}}


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
@pytest.mark.parametrize("sampling", [{}, dict(temperature=1.0, top_k=20, seed=3)])
@pytest.mark.parametrize("shape", [dict(json_schema=PERSON), dict(regex=PATTERN)])
def test_every_draft_gives_the_plain_text_and_it_fits(family, sampling, shape):
    decoder, options = tiny.decoder(family, head=True), shape | sampling | dict(max_new_tokens=500)
    decoder._pipeline.costs.fixed = True  # By the clock, so small a model would hardly draft.
    plain = decoder.generate("Go", draft="none", **options)
    assert plain.finish_reason == "stop" and plain.stats.num_draft_tokens == 0
    if "regex" in shape:
        assert re.fullmatch(PATTERN, plain.text)
    else:
        jsonschema.validate(json.loads(plain.text), PERSON)
    for draft in DRAFTS:
        drafted = decoder.generate("Go", **draft, **options)
        assert drafted.token_ids == plain.token_ids
        assert drafted.stats.num_grammar_tokens > 0


@pytest.mark.parametrize("draft", DRAFTS)
def test_nothing_forbidden_is_drafted(draft, monkeypatch):
    decoder, verified, run = tiny.decoder(head=True), [], Runner.run
    prompt = tiny.tokenizer().encode("abxabyab" * 3)  # Lookup would guess x or y.

    def noting(self, trees):
        verified.extend(x for tree in trees if tree.state.length >= 24 for x in tree.tokens)
        run(self, trees)

    monkeypatch.setattr(Runner, "run", noting)
    result = decoder.generate(prompt, regex="[ab]{40}", temperature=1, **draft)
    assert set(tiny.tokenizer().decode(verified)) == {"a", "b"}
    assert result.stats.num_draft_tokens > 0


def test_forced_tokens_share_passes():
    result = tiny.decoder().generate("Go", regex="The quick brown fox jumps", draft="lookup")
    assert result.text == "The quick brown fox jumps"
    assert result.stats.mean_acceptance_length > 4


@pytest.mark.parametrize("draft", [dict(draft_bits=4), dict(draft="low-bit", num_draft_tokens=3)])
def test_rejection_keeps_the_constrained_distribution(draft):
    decoder, module, runs = tiny.decoder(head=True), tiny.build("llama"), 600
    prompt, encode = tiny.tokens(5), tiny.tokenizer().encode

    def chance(text):
        logits = module(torch.tensor([prompt + encode(text)])).logits[0, 4:].detach()
        return np.prod([logits[i, encode("ab")].softmax(0)["ab".index(text[i])] for i in (0, 1, 3)])

    options = dict(regex="[ab]{2}-[ab]", temperature=1, rule="rejection", **draft)
    seen = Counter(decoder.generate(prompt, seed=seed, **options).text for seed in range(runs))
    expected = {
        x: runs * chance(x) for x in (f"{a}{b}-{c}" for a in "ab" for b in "ab" for c in "ab")
    }
    assert sum((seen[x] - n) ** 2 / n for x, n in expected.items()) < 24.3  # 0.1%, of 7 degrees.


@pytest.mark.parametrize("space", [" ", "\n"])
def test_white_space_is_bounded_whatever_the_schema_says(space):
    (token,) = tiny.tokenizer().encode(space)
    eager = [lambda _, scores: scores + 100 * (torch.arange(259) == token)]
    schema = {"const": [1, 2], "x-guidance": {"whitespace_pattern": r"\s+"}}
    result = tiny.decoder().generate("Go", json_schema=schema, logits_processors=eager)
    assert json.loads(result.text) == [1, 2] and space in result.text


def test_an_end_token_comes_only_where_the_text_may_end():
    decoder = selfspec.load(tiny.build("llama"), tiny.tokenizer(end="</s>"))
    eager = [lambda _, scores: scores + 100 * (torch.arange(259) == tiny.END)]
    result = decoder.generate("Go", regex="a{3,}", logits_processors=eager)
    assert (result.text, result.token_ids[-1], result.finish_reason) == ("aaa", tiny.END, "stop")
    assert decoder.generate("Go", regex="").text == ""
    assert decoder.generate("Go", regex="a{9}", max_new_tokens=4).finish_reason == "length"


@pytest.mark.parametrize(
    "options, cause",
    [
        (dict(json_schema={"type": "array", "uniqueItems": True}), "uniqueItems"),
        (dict(json_schema={"not": {}, "x-guidance": {"lenient": True}}), '"not"'),
        (dict(json_schema={"type": "integer", "minimum": 3, "maximum": 1}), "Unsatisfiable"),
        (dict(json_schema={"$ref": "#"}), "nothing fits"),
        (dict(json_schema=chain_of_references(3500)), "too deep"),
        (dict(json_schema={"enum": {1, 2}}), "not made of JSON"),
        (dict(json_schema={"name": "x", "schema": PERSON}), 'just its "schema"'),
        (dict(regex="a{100000}"), "4096 bytes in a row"),
        (dict(json_schema="{}"), "must be a dictionary"),
        (dict(regex="a(?=b)"), "look-around"),
        (dict(regex="\ud800"), "Unicode"),
        (dict(regex="a", json_schema={}), "not both"),
        (dict(logits_processors=[1]), "callables"),
    ],
)
def test_what_is_unsupported_is_refused_before_any_output(options, cause):
    with pytest.raises(SelfspecError, match=cause):
        tiny.decoder().stream("Go", **options)


@pytest.mark.parametrize(
    "idle, binding",
    [
        (
            {"propertyNames": {"type": "string", "title": "Key"}},
            {"propertyNames": {"maxLength": 1}},
        ),
        ({"uniqueItems": False}, {"uniqueItems": True}),
        ({"type": "integer", "uniqueItems": True}, {"type": "array", "uniqueItems": True}),
        ({"format": "binary"}, {"format": "json-pointer"}),
        ({"unevaluatedProperties": True}, {"unevaluatedProperties": False}),
        ({"dependentRequired": {"a": []}}, {"dependentRequired": {"a": ["b"]}}),
        ({"if": {"const": 1}, "minContains": 2}, {"if": {"const": 1}, "then": False}),
        ({"anyOf": [{"not": {}}, {"type": "null"}]}, {"anyOf": [{"not": {"const": 1}}]}),
    ],
)
def test_only_a_keyword_that_rules_something_out_is_refused(idle, binding):
    def within(schema):
        items = {"$ref": "#/$defs/uniqueItems"}  # A name is no keyword.
        return {"type": "array", "items": items, "$defs": {"uniqueItems": schema}}

    decoder = tiny.decoder()
    assert decoder.generate("Go", json_schema=within(idle), max_new_tokens=1).text == "["
    with pytest.raises(SelfspecError, match="unsupported schema"):
        decoder.stream("Go", json_schema=within(binding))


def test_a_long_schema_is_taken():
    schema = {"enum": [f"colour {n}" for n in range(1000)]}
    assert json.loads(tiny.decoder().generate("Go", json_schema=schema).text) in schema["enum"]


def test_an_object_may_have_many_optional_properties():
    schema = {"type": "object", "properties": {str(n): {"const": n} for n in range(600)}}
    assert len(tiny.decoder().generate("Go", json_schema=schema, max_new_tokens=2).token_ids) == 2


def test_a_schema_cannot_read_a_file(tmp_path):
    (path := tmp_path / "other.json").write_text('{"const": 1}')
    with pytest.raises(SelfspecError, match="unsupported schema"):
        tiny.decoder().stream("Go", json_schema={"$ref": path.as_uri()})


def test_a_request_replaces_the_decoders_own_constraint():
    decoder = selfspec.load(tiny.build("llama"), tiny.tokenizer(), json_schema={"const": 7})
    assert [decoder.generate("Go", regex=x).text for x in (None, "no")] == ["7", "no"]


@pytest.mark.parametrize("draft", DRAFTS[:4])
def test_processors_see_each_prefix_once_and_give_transformers_text(draft):
    prompt, seen = tiny.tokens(30, below=6), []

    def spy(ids, scores):
        seen.append(ids[0].tolist())
        return scores.index_fill_(1, torch.arange(12, 259), -torch.inf)

    options = dict(max_new_tokens=30, repetition_penalty=1.2)
    processors = [spy, NoRepeatNGramLogitsProcessor(3)]
    ours = tiny.decoder(head=True).generate(
        prompt, logits_processors=processors, **options, **draft
    )
    assert seen == [prompt + ours.token_ids[:n] for n in range(30)]
    theirs = tiny.build("llama").generate(
        torch.tensor([prompt]), logits_processor=processors, **options
    )
    assert ours.token_ids == theirs[0, 30:].tolist()


@pytest.mark.parametrize(
    "processor, cause",
    [(lambda _, x: x - torch.inf, "no token"), (lambda _, x: None, "must return scores")],
)
def test_a_faulty_processor_ends_its_own_request(processor, cause):
    with pytest.raises(SelfspecError, match=cause):
        tiny.decoder().generate("Go", logits_processors=[processor])
    assert len(tiny.decoder().generate("Go", max_new_tokens=3).token_ids) == 3


def test_penalties_count_the_reply_alone():
    sampling, history = Sampling(bias=Bias(2, 0.5, 0.25, {0: 3, 2: -1})), [1, 4, 2, 3, 3]
    assert sampling.penalise(np.zeros(5), history).tolist() == [3, 0, -1.75, -1, 0]
    assert sampling.penalise(np.zeros((1, 2)), history, np.array([3, 1])).tolist() == [[-1, 0]]


@pytest.mark.parametrize("encoding", [None, "utf-8", "utf-8-sig", "utf-16"])
def test_the_command_takes_a_schema_or_its_file(capsys, folder, tmp_path, encoding):
    given = '\r\n{"const": "é"}\r\n'
    if encoding:
        (tmp_path / "schema.json").write_text(given, encoding)
        given = tmp_path / "schema.json"
    out = cli(capsys, "generate", "Go", "--model", folder, "--json-schema", given, "--json")[1]
    assert json.loads(records(out)[0]["text"]) == "é"


@pytest.mark.parametrize(
    "flag, given, cause",
    [
        ("--json-schema", "absent.json", "No such file"),
        ("--json-schema", "{type: 1}", "invalid JSON"),
        ("--regex", "(a", "unclosed group"),
    ],
)
def test_the_command_names_the_fault(capsys, folder, flag, given, cause):
    status, out, err = cli(capsys, "generate", "Go", "--model", folder, flag, given)
    assert (status, out) == (2, "") and cause in err


@pytest.mark.parametrize("regex", ["[ab]{3}", "[ab]{3}c*"])
def test_nothing_is_drafted_past_the_end(regex):
    """The biases make the rounded copy sure of every token. The second reply has an end token."""
    words, options = tiny.tokenizer(end="</s>"), Options(draft="low-bit", regex=regex)
    pipeline = Pipeline(tiny.target(), words, options)
    extras = Extras(Bias(2, 0, 0, {words.encode("a")[0]: 100, tiny.END: 100}))
    result = result_of(stream(pipeline.engine, pipeline.generation([1, 2], True, options, extras)))
    assert result.text == "aaa" and result.stats.num_draft_tokens == len(result.token_ids) - 1
