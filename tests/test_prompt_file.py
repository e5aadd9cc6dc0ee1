import pytest

from selfspec.errors import SelfspecError
from selfspec.prompt_file import read_prompts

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
        ("p.txt", LINES, ["one", TURN]),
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
        ('[\n"a",\n7\n]', "line 3: expected"),
        ('{"prompt": " "}', "line 1: the prompt is empty"),
        ('{"messages": [{"content": "a"}]}', 'line 1: each message needs a "role"'),
        (b'"a"\n"caf\xe9"', "line 2: not UTF-8"),
        ("\n\n", "no prompts"),
    ],
)
def test_errors_give_the_line(tmp_path, data, words):
    with pytest.raises(SelfspecError, match=words):
        read(tmp_path, "p.jsonl", data)
