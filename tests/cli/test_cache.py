import os
import shutil
from pathlib import Path

import pytest
import tiny
import torch
from safetensors.torch import save_file
from tiny import cli, records

import selfspec
from selfspec.cli import output
from selfspec.host.cache import KINDS

RUN = "runs/0123456789abcdef-01234567"


@pytest.fixture
def stored(folder, fresh_cache):
    selfspec.load(folder)
    tiny.untrained_head(tiny.target()).save(fresh_cache / "heads" / "mine")
    (fresh_cache / RUN / "process-0").mkdir(parents=True)
    (fresh_cache / RUN / "process-0" / "text-00000.safetensors").write_bytes(b"x" * 2500)
    (fresh_cache / "runs" / "my-tensorboard").mkdir()
    (fresh_cache / "notes.txt").write_text("Not ours.")
    return fresh_cache


def listed(capsys):
    return {item["name"]: item for item in records(cli(capsys, "cache", "--json")[1])}


def test_it_lists_what_is_stored_with_sizes(capsys, stored, folder):
    items = listed(capsys)
    assert [x["kind"] for x in items.values()] == ["prepared", "checked", "heads", "runs"]
    assert [x["model"] for x in items.values()] == [folder, None, "tiny", None]
    assert items[RUN]["bytes"] == 2500
    assert "2.5 kB" in cli(capsys, "cache")[1]


def test_it_removes_only_what_is_named(capsys, stored):
    assert cli(capsys, "cache", "remove", RUN, "prepared")[0] == 0
    assert list(listed(capsys)) == ["checked", "heads/mine"]


@pytest.mark.parametrize("name", ["notes.txt", "..", "heads/../notes.txt", "", "heads/other"])
def test_one_wrong_name_removes_nothing(capsys, stored, name):
    before = sorted(stored.rglob("*"))
    status, _, err = cli(capsys, "cache", "remove", "runs", name)
    assert status == 2 and "holds nothing called" in err
    assert sorted(stored.rglob("*")) == before


def test_what_is_not_ours_stays(capsys, stored):
    assert cli(capsys, "cache", "remove", "prepared", "checked", "heads", "runs")[0] == 0
    assert [path.name for path in stored.glob("*/*")] == ["my-tensorboard"]


THEIRS = {
    "prepared/invoice-20240101.json": '{"format_version": 1, "total": 3}',
    f"checked/{'a' * 32}": "A blob, by its hash.",
    f"heads/{'a' * 32}.json": '{"folder": "x"}',
    "heads/theirs/head.json": '{"format_version": 1, "model": "classifier"}',
    "heads/theirs/head.safetensors": "Theirs.",
    "heads/model-5e684aef/notes.txt": "Mine.",
    "heads/model-5e684aef/old/head.json": "{}",
    f"links/{'a' * 32}.json": "[]",
    f"skips/{'a' * 32}.json/inside": "",
    "runs/5e684aef2408d2ef-1180fff8/notes.md": "Mine.",
    "runs/5e684aef2408d2ef-1180fff8/process-0/text-final.safetensors": "Mine.",
    "runs/aaaaaaaaaaaaaaaa-20240101/run.json": "{}",
    "matched/report-20240101-2.docx": "PK",
    "matched/report-20240101-2": "A report.",
    f"peers/{'a' * 16}/mine.gguf": "GGUF",
    f"soak/{'a' * 16}.json": "{}",
}


def test_all_that_we_wrote_goes_and_nothing_that_only_looks_like_it(capsys, fresh_cache, folder):
    shutil.copytree(Path(__file__).parents[1] / "release/a5efcf6/cache", fresh_cache)
    selfspec.load(folder)
    (cut_short,) = fresh_cache.glob("prepared/*")
    os.truncate(cut_short, 99)
    for name, text in (THEIRS | {f"peers/{'b' * 16}/f16.gguf": "GGUF"}).items():
        (fresh_cache / name).parent.mkdir(parents=True, exist_ok=True)
        (fresh_cache / name).write_text(text)
    state = {"a.weight": torch.ones(2), "done": torch.tensor(1)}
    save_file(state, fresh_cache / "matched" / "dense-0123abcd-2000")
    assert cli(capsys, "cache", "remove", *KINDS)[0] == 0
    left = (x for x in fresh_cache.rglob("*") if x.is_file())
    assert {x.relative_to(fresh_cache).as_posix(): x.read_text() for x in left} == THEIRS
    assert listed(capsys) == {}


def test_a_link_goes_and_what_it_points_to_stays(capsys, stored, tmp_path):
    tiny.untrained_head(tiny.target()).save(tmp_path / "elsewhere")
    (stored / "heads" / "link").symlink_to(tmp_path / "elsewhere")
    assert cli(capsys, "cache", "remove", "heads")[0] == 0
    assert not list((stored / "heads").iterdir()) and (tmp_path / "elsewhere/head.json").exists()


def test_an_empty_cache_and_a_missing_name(capsys, fresh_cache):
    assert cli(capsys, "cache") == (0, "", f"{fresh_cache} holds 0 bytes.\n")
    assert cli(capsys, "cache", "remove")[0] == 2


def test_a_table_keeps_its_cells_as_text_and_aligned(capsys):
    output.table([("[b]name[/b]", "n"), (":smile: \x1b[2J", 1), ("漢字", "x" * 300)])
    header, first, second = capsys.readouterr().out.splitlines()
    assert header.startswith("[b]name[/b]") and first.startswith(r"':smile: \x1b[2J'")
    assert second.endswith("x" * 300) and len(second) + 2 == len(first)
