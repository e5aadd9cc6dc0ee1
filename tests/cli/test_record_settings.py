"""A record's own settings apply as they do in a request."""

import csv
import json

import pytest
import tiny
from served import CHAT, COMPLETE, HI, serving
from tiny import cli, records

from selfspec.prompt_file import read_prompts
from selfspec.prompt_file.settings import SETTINGS, settings_in
from selfspec.serving.records import RecordSettings

SHAPE = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"enum": ["yes", "no"]}}}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"properties": {}}}}]
CASES = [
    {"temperature": 1.5, "seed": 2**60 + 1},
    {"temperature": 0.9, "seed": -3, "top_k": -1, "top_p": 0.5, "min_p": 0.01, "n": 1},
    {"repetition_penalty": 5},
    {"presence_penalty": -2, "frequency_penalty": -1.5},
    {"logit_bias": {"64": 100}},
    {"logit_bias": {"64": 100}, "stop": ["b", "aaa"]},
    {"response_format": SHAPE},
    {"response_format": {"type": "json_object"}, "max_completion_tokens": 3},
    {"json_schema": {"type": "boolean"}},
    {"regex": "[0-9]{4}"},
    {"tools": TOOLS},
    {"continue_final_message": True},
]


@pytest.fixture
def run(capsys, folder, tmp_path):
    def run(given, *flags, name="p.jsonl"):
        with (tmp_path / name).open("w", newline="") as file:
            if name == "p.csv":
                writer = csv.DictWriter(file, {key: 0 for x in given for key in x}, delimiter=";")
                writer.writeheader()
                writer.writerows({key: cell(x) for key, x in row.items()} for row in given)
            else:
                file.writelines(json.dumps(record) + "\n" for record in given)
        args = "--model", folder, "--prompts", tmp_path / name, "--max-new-tokens", 24, "--json"
        status, out, err = cli(capsys, "generate", *args, *flags)
        return records(out) if status < 2 else err.splitlines()[-1]

    return run


def cell(value):
    """As a spreadsheet in Germany would write it."""
    if isinstance(value, dict | list):
        return json.dumps(value)
    return str(value).upper().replace(".", ",") if isinstance(value, bool | float) else value


@pytest.fixture(scope="module")
def server():
    with serving() as server:
        yield server


@pytest.mark.parametrize("form", ["json", "table", "batch"])
def test_each_gives_the_servers_reply(run, server, form):
    replies = [server.ask(CHAT, {"messages": HI, **x})[1] for x in [{}, *CASES]]
    plain, *wanted = (x["choices"][0]["message"]["content"] for x in replies)
    if form == "batch":
        lines = run(
            [{"custom_id": "a", "body": {"model": "m", "messages": HI, **x}} for x in CASES]
        )
    else:
        lines = run(
            [{"prompt": "Hi", **x} for x in CASES],
            name=f"p.{'csv' if form == 'table' else 'jsonl'}",
        )
    assert [line["text"] for line in lines] == wanted and plain not in wanted


def test_a_call_may_be_required(run):
    (line,) = run(
        [
            {
                "prompt": "Hi",
                "tools": TOOLS,
                "tool_choice": "required",
                "max_tokens": 99,
                "parallel_tool_calls": False,
            }
        ]
    )
    assert line["text"].startswith('<tool_call>\n{"name": "f"') and line["finish_reason"] == "stop"


def test_a_completion_may_echo_and_score_its_prompt(run, server):
    body = {"prompt": "abc", "echo": True, "logprobs": 2, "max_tokens": 4}
    (line,), (choice,) = run([{"body": body}]), server.ask(COMPLETE, body)[1]["choices"]
    assert line["text"] == choice["text"]
    assert line["prompt_logprobs"] + line["logprobs"] == choice["logprobs"]["token_logprobs"][1:]
    assert [int(max(x, key=x.get)) for x in line["top_logprobs"]] == line["token_ids"]


def test_a_records_value_wins_and_the_flags_fill_the_rest(run):
    flags = "--temperature", 1, "--seed", 1, "--regex", "a+", "--logprobs"
    free = {"response_format": {"type": "text"}, "logprobs": False}
    given = [{}, free, free | {"seed": 2}, free | {"temperature": 0}]
    flagged, *lines = run([{"prompt": "Hi", **x} for x in given], *flags)
    assert set(flagged["text"]) == {"a"} and "logprobs" in flagged and "logprobs" not in lines[0]
    options = {"temperature": 1, "seed": 1}, {"temperature": 1, "seed": 2}, {}
    wanted = [tiny.decoder().generate("Hi", max_new_tokens=24, **x).text for x in options]
    assert [line["text"] for line in lines] == wanted


def test_a_field_that_the_template_names_is_data(run):
    record = {"temperature": 21.5, "n": 7, "system": "x", "max_tokens": "many", "regex": "b{3}"}
    (line,) = run([record], "--template", "{temperature} {N} {system} {max tokens}", name="p.csv")
    wanted = tiny.decoder().generate("21,5 7 x many", regex="b{3}")
    assert (line["text"], line["stats"]["num_prompt_tokens"]) == (
        "bbb",
        wanted.stats.num_prompt_tokens,
    )


@pytest.mark.parametrize(
    ("record", "words"),
    [
        ({"prompt": "a", "n": 2}, "n must be 1"),
        ({"prompt": "a", "top_p": 3}, "top_p"),
        ({"prompt": "a", "temperature": "warm"}, "temperature"),
        ({"prompt": "a", "seed": "1.000"}, "seed"),
        ({"prompt": "a", "response_format": "json"}, "response_format"),
        ({"prompt": "a", "tools": str(TOOLS)}, "tools must be a list"),
        ({"prompt": "a", "tools": TOOLS[0]}, "tools must be a list"),
        ({"prompt": "a", "tool_choice": "required"}, "tool_choice"),
        ({"prompt": "a", "logit_bias": {"999": 1}}, "logit_bias"),
        ({"body": {"prompt": "a", "temprature": 1}}, "temprature is not supported"),
    ],
)
def test_a_bad_setting_gives_its_record_an_error(run, tmp_path, record, words):
    assert f"line 1: {words}" in run([record])
    bad, good = run([record, {"prompt": "a"}], "--out", tmp_path / "out")
    assert words in bad["error"] and good["text"]


def test_cells_as_spreadsheets_and_pandas_write_them():
    cells = {
        "seed": "1.2E+03",
        "top_k": "40.0",
        "n": 1.0,
        "min_p": "5e-2",
        "stop": "[x]",
        "top_p": "",
    }
    assert settings_in(cells) == {"seed": 1200, "top_k": 40, "n": 1, "min_p": 0.05, "stop": "[x]"}


def test_every_parameter_that_bears_on_a_reply_is_a_setting():
    assert RecordSettings.model_fields.keys() - SETTINGS == {
        "model", "stream", "stream_options", "user", "safety_identifier", "cache_salt", "draft",
        "return_drafts",
    }  # fmt: skip


def test_only_a_table_spells_a_missing_value(tmp_path):
    (tmp_path / "p.csv").write_text("prompt,regex,seed,stop\nNA,NA,NaN,[]")
    (tmp_path / "p.json").write_text('{"prompt": "a", "stop": "NA"}')
    (row,), (line,) = read_prompts(tmp_path / "p.csv"), read_prompts(tmp_path / "p.json")
    assert (row.prompt, row.settings, line.settings) == ("NA", {"stop": []}, {"stop": "NA"})


@pytest.mark.parametrize("name", ["p.jsonl", "p.csv"])
def test_tools_that_no_request_has_spoil_no_record(run, name):
    odd = "hammer, drill", [{"function": {"name": "f"}}], [{"name": "a b"}], '[{"name": "f"}]'
    plain, *lines = run([{"prompt": "Hi"}, *({"prompt": "Hi", "tools": x} for x in odd)], name=name)
    assert [line["text"] for line in lines] == [plain["text"]] * 4
