import csv
import io
import json
import os
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from selfspec.errors import SelfspecError
from selfspec.prompt_file import (
    PromptFile,
    json_document,
    json_records,
    read_prompts,
    records,
    table_rows,
)

TURN = [{"role": "user", "content": "Grüße"}]
LINES = '{"Prompt": "one"}\n\n{"MESSAGES": [{"Role": "User", "content": "Grüße"}]}\n'


def read(tmp_path, name, data):
    (tmp_path / name).write_bytes(data if isinstance(data, bytes) else data.encode())
    return [entry.prompt for entry in read_prompts(tmp_path / name)]


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
)
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_encodings_and_line_ends(tmp_path, encoding, newline):
    assert read(tmp_path, "p.jsonl", LINES.replace("\n", newline).encode(encoding)) == ["one", TURN]
    assert read(tmp_path, "p.txt", f"a{newline} {newline}Grüße{newline}".encode(encoding)) == [
        "a",
        "Grüße",
    ]


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("p.json", '[\n "a",\n {"prompt": "b"}\n]', ["a", "b"]),
        ("p.json", '{"prompts": ["a", "b"]}', ["a", "b"]),
        ("p.json", '[{"role": "user", "content": "Grüße"}]', [TURN]),
        (
            "p.json",
            '{"messages": [{"role": "user", "content": [{"type": "text", "text": "Grüße"}]}]}',
            [TURN],
        ),
        ("p.txt", '{"a": 1,} Fix this.\nb', ['{"a": 1,} Fix this.', "b"]),
        ("p.json", '{\n"prompt": "a", "x": NaN\n},\n\ufeff{\n"text": "b"}{"text": "c"}', [*"abc"]),
        ("p.csv", 'id,prompt\n1,"a, ""b"""\n\n,\n2,"c\r\nd"', ['a, "b"', "c\nd"]),
        ("p.csv", "sep=;\nMy prompts;;\n\n ID ; Prompt ;\n1;a, b;\n2; c ;", ["a, b", "c"]),
        ("p.csv", 'id, prompt\n1, "a, b" \nid, prompt\n2, c', ["a, b", "c"]),
        ("p.csv", "prompt\na, b\nc", ["a, b", "c"]),
        ("p.csv", "Say a, b.\nSay c, d.\ntext", ["Say a, b.", "Say c, d.", "text"]),
        ("p.csv", '"a, b"\n"c" d\n"e\nf', ["a, b", '"c" d', '"e', "f"]),
        ("p.csv", 'messages\n"[{""role"": ""user"", ""content"": ""Grüße""}]"', [TURN]),
        ("p.tsv", 'Prompt\tID\n"a" b\t1\n"c\td"\t2', ['"a" b', "c\td"]),
        ("p.csv", "Say a, or else b\nSay c, d", ["Say a, or else b", "Say c, d"]),
        ("p.csv", "sep=;\na, b;;\nc;;", ["a, b", "c"]),
        (
            "p.csv",
            "Hi\nChoose one: image, text, audio\nGo",
            ["Hi", "Choose one: image, text, audio", "Go"],
        ),
        ("p.csv", "Define this\n\ntext\nmore", ["Define this", "text", "more"]),
        ("p.csv", "My prompts\nprompt\na", ["a"]),
        ("p.csv", "Made,today\n\nid,prompt\n1,a", ["a"]),
        ("p.csv", "Title\nlabel,text\n1,a", ["a"]),
        ("p.tsv", "```\nid\tprompt\n1\ta\n```\n", ["a"]),
        ("p.csv", "What is 1,000 + 2,000?\nAnd 3,000?", ["What is 1,000 + 2,000?", "And 3,000?"]),
        ("p.csv", 'id,prompt\n1,"  a "\n2, b ', ["  a ", "b"]),
        ("p.txt", "text,image\nb", ["text,image", "b"]),
        ("p.json", '{"text": "a", "instruction": "b", "turns": []}', ["a"]),
        ("p.txt", "id\tprompt\n1\ta", ["a"]),
        ("p.txt", "Fix this,text\nb", ["Fix this,text", "b"]),
        ("p.txt", LINES, ["one", TURN]),
        ("p.txt", '{"a": 1} is this {"b": 2}', ['{"a": 1} is this {"b": 2}']),
        ("p.txt", '["b", "a"]\nSort that.', ['["b", "a"]', "Sort that."]),
        ("p.txt", '{"a": 1} 改 {}\n{"b": 2} fix: "c"', ['{"a": 1} 改 {}', '{"b": 2} fix: "c"']),
        ("p.txt", '[\n {\n  "prompt": "a \\" b",\n  "x": -1e3\n }\n]', ['a " b']),
        ("p.txt", "[INST] hi\n{braces}\u2028too", ["[INST] hi", "{braces}\u2028too"]),
    ],
)
def test_layouts(tmp_path, name, text, expected):
    assert read(tmp_path, name, text) == expected


@pytest.mark.parametrize(
    ("data", "words"),
    [
        ('{"prompt": "a"}\n{"prompt": "b"\n{"prompt": "c"}', "line 2: invalid JSON"),
        ('{"prompt": "a"}\n\n{"question": "b"}', 'line 3: expected a "prompt"'),
        ('[\n"a",\n7\n]', "record 2: expected"),
        ('[\n"a",\n"b"\n"c"]', "line 4: invalid JSON"),
        pytest.param(
            '{"prompt": "a", "n": ' + "1" * 5000 + "}", "line 1: a number has", id="digits"
        ),
        pytest.param("[" * 100_000, "limit of 100 levels", id="open"),
        pytest.param('{"x": ' * 101 + "1" + "}" * 101, "limit of 100 levels", id="deep"),
        ('{"prompt": "a", "max_tokens": "many"}', "line 1: the token limit"),
        (b'[\n"a",\n"caf\xe9"]', "line 3: not UTF-8"),
        ('{"prompt": " "}', "line 1: the prompt is empty"),
        ('{"messages": [{"content": "a"}]}', 'line 1: each message needs a "role"'),
        (b'"a"\n"caf\xe9"', "line 2: not UTF-8"),
        ("\n\n", "no prompts"),
    ],
)
def test_errors_give_the_line(tmp_path, data, words):
    with pytest.raises(SelfspecError, match=words):
        read(tmp_path, "p.jsonl", data)


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("p.csv", "question,answer\na,b", 'columns are "question", "answer"'),
        ("p.csv", "Title\n\nquestion;answer\na;b\nc;d", 'columns are "question", "answer"'),
        ("p.csv", "id,prompt\n1,a, b", "line 2: the row has 3 cells"),
        ("p.csv", 'id,prompt\n1,"a\n2,b', "line 2: a quote"),
        ("p.csv", "prompt,Prompt\na,b", "two columns"),
        ("p.csv", "id,prompt\n1,a\n2,\n", "line 3: the prompt is empty"),
        ("p.csv", "id,prompt\n1,café".encode("cp1252"), "line 2: not UTF-8"),
        ("p.csv", b"PK\x03\x04\x14\x00\x00\x00", "not UTF-8"),
        ("p.csv", "question,notes\na,\nb,\nc,", 'columns are "question", "notes"'),
        ("p.csv", "Prompt,Max Tokens\na,1.000", "the token limit"),
        ("p.json", '[\n"a",\n]', "line 3: invalid JSON .remove the comma"),
        ("p.json", '[{"from": "Ann", "value": "a"}]', "'Ann', not human"),
        ("p.csv", "question,type\nWhy?,text\nHow?,image", 'columns are "question", "type"'),
        ("p.json", '{"id": [1, 2], "prompt": ["a", "b"]}', "list of prompts"),
        ("p.YAML", "- a", "YAML is not read"),
    ],
)
def test_what_is_ambiguous_is_named(tmp_path, name, text, words):
    with pytest.raises(SelfspecError, match=words):
        read(tmp_path, name, text)


@given(
    st.lists(st.text('ab ,;\t"\né', min_size=1).map(str.strip).filter(bool), min_size=1),
    st.sampled_from(",;\t"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_any_table_that_a_spreadsheet_writes(tmp_path_factory, prompts, delimiter, quoting):
    rows = [("id", "prompt"), *enumerate(prompts)]
    csv.writer(text := io.StringIO(), delimiter=delimiter, quoting=quoting).writerows(rows)
    assert read(tmp_path_factory.mktemp("csv"), "p.csv", text.getvalue()) == prompts


def turns(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": x} for n, x in enumerate(texts)]


HUSH = {"role": "system", "content": "Hush"}
SHARED = [{"from": ("human", "gpt")[n % 2], "value": x} for n, x in enumerate("abcd")]


@pytest.mark.parametrize(
    ("record", "prompt", "own", "options", "said"),
    [
        ({"instruction": "a", "input": "b", "output": "c", "text": "abc"}, "a\n\nb", 0, {}, ""),
        ({"instruction": "c", "input": "", "history": [["a", "b"]]}, turns(*"abc"), 0, {}, ""),
        ({"question_id": 81, "turns": ["a", "b"], "reference": ["c"]}, "a", 81, {}, "first"),
        ({"id": "x", "conversations": SHARED}, turns(*"abc"), "x", {}, "left out"),
        ({"messages": turns(*"ab"), "id": 0.5}, turns("a"), 0.5, {}, "left out"),
        ({"turns": SHARED}, turns("a"), 0, {}, "first"),
        ({"messages": [HUSH, {"role": "Model", "content": "a"}]}, [HUSH], 0, {}, "left out"),
        ({"prompt": "a", "system": "Hush"}, [HUSH, *turns("a")], 0, {"system": "Hush"}, ""),
        ({"prompt": "a", "system": float("nan"), "max_tokens": 8.0}, "a", 0, {"max_new_tokens": 8}, ""),
        (
            {"custom_id": "q", "body": {"messages": turns("a"), "max_completion_tokens": 3, "n": 2}},
            turns("a"), "q", {"max_new_tokens": 3, "n": 2}, "",
        ),
        ({"body": {"prompt": "a", "seed": 1, "model": "m"}}, "a", 0, {"raw": True, "seed": 1}, ""),
    ],
)  # fmt: skip
def test_the_shapes_of_public_data_sets(tmp_path, caplog, record, prompt, own, options, said):
    (tmp_path / "p.json").write_text(json.dumps([record, record]))
    entry, _ = read_prompts(tmp_path / "p.json")
    assert (entry.prompt, entry.id, entry.options | entry.settings) == (prompt, own, options)
    assert len(caplog.messages) == bool(said) and said in caplog.text


def test_an_answer_stays_if_it_is_to_be_continued(tmp_path):
    (tmp_path / "p.json").write_text(json.dumps(turns(*"ab")))
    assert read_prompts(tmp_path / "p.json", continuing=True)[0].prompt == turns(*"ab")


def test_a_template_fills_in_any_fields(tmp_path):
    (tmp_path / "p.csv").write_text("Review Text,a.b,prompt\nGood {x},5,no")
    (entry,) = PromptFile(tmp_path / "p.csv", "{{{review text}}}: {a.b}")
    assert entry.prompt == "{Good {x}}: 5"
    with pytest.raises(SelfspecError, match="plain name"):
        PromptFile(tmp_path / "p.csv", '{"label": {a}}')
    (tmp_path / "p.json").write_text('{"a": [1, "é"]} {"b": 1}')
    good, bad = PromptFile(tmp_path / "p.json", "{a}")
    assert (good.prompt, bad.error) == ('[1, "é"]', 'the template needs "a", but the fields are b')


def test_a_bad_record_spoils_no_other(tmp_path):
    lines = [b'{"messages": [', b'{"prompt": "b"}', b'"\xff"', b'{"id": "x"}', b"[" * 9999, b'"c"']
    (tmp_path / "p.jsonl").write_bytes(b"\n".join(lines))
    entries = list(PromptFile(tmp_path / "p.jsonl"))
    assert [(x.id, x.prompt) for x in entries if not x.error] == [(1, "b"), (5, "c")]
    assert [x.id for x in entries if x.error] == [0, 2, "x", 4]


def test_an_open_quote_spoils_one_row(tmp_path):
    (tmp_path / "p.csv").write_text('id,prompt\n1,"a\n2,b\n3,"c, d"\n4,"e\n5,f')
    assert [x.prompt for x in PromptFile(tmp_path / "p.csv")] == ["", "b", "c, d", "", "f"]


def test_a_pipe_is_read():
    source, sink = os.pipe()
    os.write(sink, b"id,prompt\n1,a\n")
    os.close(sink)
    assert [entry.prompt for entry in read_prompts(f"/dev/fd/{source}")] == ["a"]
    os.close(source)


@pytest.fixture
def small_limit(monkeypatch):
    for module in records, json_document, json_records, table_rows:
        monkeypatch.setattr(module, "LONGEST", 100_000)


LAYOUTS = {
    "p.txt": lambda texts: "\n".join(texts),
    "p.csv": lambda texts: "\n".join(["prompt", *texts]),
    "p.jsonl": lambda texts: "\n".join(json.dumps({"prompt": x}) for x in texts),
    "p.json": lambda texts: json.dumps([{"prompt": x, "score": 0.5} for x in texts]),
    "wrapped.json": lambda texts: json.dumps({"name": "n", "prompts": texts}, indent=1),
    "jq.json": lambda texts: "\n".join(json.dumps({"prompt": x}, indent=1) for x in texts),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_large_file_is_never_held_whole(tmp_path, small_limit, name):
    (tmp_path / name).write_text(LAYOUTS[name](["x" * 10_000] * 2000))
    tracemalloc.start()
    size = sum(len(entry.prompt) for entry in PromptFile(tmp_path / name).checked())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert size == 20_000_000 and peak < size / 4


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_record_past_the_limit_is_refused(tmp_path, small_limit, name):
    with pytest.raises(SelfspecError, match="longer than the limit"):
        read(tmp_path, name, LAYOUTS[name](["a", "x" * 2_000_000, "b"]))


def large(odd):
    items = [json.dumps({"prompt": f"{n:500}", "top_p": 0.5}) for n in range(400)]
    items[300] = items[300].replace("}", f', "x": {odd}}}')
    return f"[{','.join(items)}]"


@pytest.mark.parametrize(
    "odd",
    [
        "1e999",
        "-0.0",
        '"\\ud83d\\ude00"',
        "7" * 30,
        "NaN",
        '"\\ude00"',
        f'" {"7" * 5000} 3e{"1" * 20}"',
    ],
    ids=lambda x: x[:9],
)
def test_a_large_document_reads_as_a_small_one_does(tmp_path, small_limit, odd):
    assert read(tmp_path, "p.json", large(odd)) == [f"{n:500}" for n in range(400)]
    (setting,) = {repr(entry.settings) for entry in read_prompts(tmp_path / "p.json")}
    assert setting == "{'top_p': 0.5}"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (large("1" * 5000), "a number has more"),
        (large("1,"), "remove the comma"),
        (large("\n\n'a'"), "line 3: invalid JSON"),
        (large(1)[:-1], "cut short"),
        (large('1} {"prompt": "a"'), "Expecting ','"),
        (large(1)[:-1] + ",]", "remove the comma"),
        (f'{{"prompts": {large(1)}', "cut short"),
        (f'{{"prompts": {large(1)}, "a" 1}}', "Expecting ':'"),
        (json.dumps({str(n): "x" * 500 for n in range(400)}), "longer than the limit"),
    ],
    ids=range(9),
)
def test_a_large_document_that_is_broken(tmp_path, small_limit, text, words):
    with pytest.raises(SelfspecError, match=words):
        read(tmp_path, "p.json", text)


def test_only_the_outer_list_of_a_large_object_holds_its_prompts(tmp_path, small_limit):
    text = f'{{"about": {{"prompts": ["no"]}}, "Prompts": {large(1)}, "more": ["no"]}}\n["end"]'
    assert read(tmp_path, "p.json", text) == [f"{n:500}" for n in range(400)] + ["end"]


@pytest.mark.parametrize(
    "prompts",
    [
        ['{"name": "Bob"}', "[INST] Who? [/INST]"],
        ['["b", "a"]', '{"x": 1} is this valid?'],
        ['{"a": 1}', "12 + 30", "Why?"],
        ['{"name": "Ada", "city": "'],
        ['{"prompt": "a"} means what?', "And this?"],
    ],
)
def test_text_may_begin_like_json(tmp_path, prompts):
    assert read(tmp_path, "p.txt", "\n".join(prompts)) == prompts


@pytest.mark.parametrize("text", ['[\n"a",\n]', '[{"prompt": "a"}, {"prompt": "b"', '{"q": "a"}'])
def test_faulty_json_is_not_taken_for_text(tmp_path, text):
    with pytest.raises(SelfspecError, match="invalid JSON|fields are q"):
        read(tmp_path, "p", text)


def test_piped_json_lines_may_begin_with_a_broken_one(tmp_path):
    (tmp_path / "p").write_text('{"prompt": a}\n{"prompt": "b"}')
    assert [x.prompt for x in PromptFile(tmp_path / "p")] == ["", "b"]


def test_piped_json_lines_may_have_fields_of_their_own_and_a_broken_one(tmp_path):
    (tmp_path / "p").write_text('{"review": "a"}\n{"review": "b\n{"review": "c"}')
    assert [x.prompt for x in PromptFile(tmp_path / "p", "{review}")] == ["a", "", "c"]


def test_a_bad_line_is_one_record(tmp_path):
    (tmp_path / "p.jsonl").write_text('"a"\n"Smith","John"\n,\n{broken\n2024 10 5\n"z"')
    assert [x.prompt for x in PromptFile(tmp_path / "p.jsonl")] == ["a", "", "", "", "", "z"]
