import pytest
import tiny
from tiny import cli, records

import selfspec
from selfspec.cli import output

RUN = "runs/0123456789abcdef-01234567"


@pytest.fixture
def stored(folder, fresh_cache):
    selfspec.load(folder)
    tiny.untrained_head(tiny.target()).save(fresh_cache / "heads" / "mine")
    (fresh_cache / RUN / "process-0").mkdir(parents=True)
    (fresh_cache / RUN / "process-0" / "text").write_bytes(b"x" * 2500)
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
