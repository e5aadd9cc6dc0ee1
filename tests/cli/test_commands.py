"""bench and check."""

import pytest
import tiny
from tiny import cli, records

from selfspec.analysis.sweep import advice
from selfspec.blocks.readout import Logits
from selfspec.blocks.runner import Runner
from selfspec.drafting.drafter import predicted_speedup


def test_bench_times_lookup_after_other_prompts_and_never_after_the_same(capsys, folder, tmp_path):
    timed, earlier = tmp_path / "timed.txt", tmp_path / "earlier.txt"
    timed.write_text("One more\n")
    earlier.write_text("".join(f"Prompt {number}\n" for number in range(20)))
    args = "bench", "--model", folder, "--prompts", timed, "--no-transformers", "--json"
    args += "--draft", "lookup", "--num-draft-tokens", 2, "--temperature", 0
    (_, fresh), (_, warm) = (records(cli(capsys, *args, *x)[1]) for x in ([], ["--after", earlier]))
    assert fresh["recalled_rows"] == 0 < warm["recalled_rows"] and warm["same_as_plain"] == 1
    assert warm["rows_per_round"] > fresh["rows_per_round"]
    for flags, words in ([timed], "also timed"), ([earlier, "--passes"], "does not go with"):
        status, _, err = cli(capsys, *args, "--after", *flags)
        assert status == 2 and words in err


def test_bench(capsys, folder):
    args = (
        "bench",
        "--model",
        folder,
        "--limit",
        2,
        "--max-new-tokens",
        12,
        "--draft",
        "auto",
        "early-exit",
    )
    rows = records(cli(capsys, *args, "--json")[1])
    assert [row["draft"] for row in rows] == [
        "none",
        "auto",
        "early-exit",
        "transformers (float32)",
        "drop-in",
    ]
    assert [row["same_as_plain"] for row in rows] == [2] * 5
    assert rows[1]["speedup"] == pytest.approx(
        rows[1]["tokens_per_second"] / rows[0]["tokens_per_second"]
    )
    assert rows[1]["speedup_by_task"].keys() == {"conversation", "code"}
    assert all(0 < share < 1 for share in rows[2]["time_share"].values())
    assert "draft/verify/rest" in cli(capsys, *args)[1]


def test_sweep(capsys, folder, tmp_path):
    args = (
        "bench",
        "--model",
        folder,
        "--sweep",
        "--limit",
        1,
        "--max-new-tokens",
        6,
        "--plot",
        tmp_path / "s.png",
    )
    rows = records(cli(capsys, *args, "--json")[1])
    assert [(row["exit_layer"], row["num_draft_tokens"]) for row in rows] == [
        (n, k) for n in (1, 2) for k in range(1, 13)
    ]
    assert [row["speedup"] for row in rows if row["best"]] == [max(row["speedup"] for row in rows)]
    assert (tmp_path / "s.png").read_bytes().startswith(b"\x89PNG")
    assert not any(row["head"] for row in rows) and rows[0]["default_speedup"] > 0
    tiny.untrained_head(tiny.load(folder).target).save(tmp_path)
    _, table, notes = cli(capsys, *args, "--head", tmp_path)
    header, *lines = table.splitlines()
    assert "exit 1, trained" in header and "exit 2, untrained" in header and len(lines) == 12
    assert "adaptive default" in notes
    assert predicted_speedup(0.8, 5, 0) == pytest.approx(3.69, abs=0.005)  # The paper's table 1.


def test_a_sweep_advises_only_a_credible_chain_that_beats_the_default():
    row = dict(
        exit_layer=1, num_draft_tokens=2, speedup=1.53, tokens_per_round=2, default_speedup=1.2
    )
    assert "--num-draft-tokens 2, at 1.53x" in advice([row])
    for change in dict(tokens_per_round=1.03), dict(default_speedup=1.6):
        assert advice([row | change]).startswith("No chain both pays")


def test_passes(capsys, tmp_path):
    model = tiny.save(tmp_path, "falcon_h1", max_position_embeddings=450)
    costs, against = records(cli(capsys, "bench", "--model", model, "--passes", 30, "--json")[1])
    rounded = "low-bit", "low-bit, 3 rows", "low-bit, 6 rows"
    assert costs["cost_by_draft"].keys() == {"early-exit", "layer-skip", "component", *rounded}
    assert list(costs["cost_by_rows"]) == ["1", "2", "4", "6", "8", "12", "16"]
    assert costs["context"] == 30 and against["baseline"] == "transformers (float32)"


def test_check_passes_on_a_hybrid(capsys, tmp_path):
    status, out, _ = cli(
        capsys, "check", "Hello", "--model", tiny.save(tmp_path, "granitemoehybrid")
    )
    assert status == 0 and "seeded component against plain" in out and "FAILED" not in out


def test_check_reports_the_first_difference(capsys, folder, monkeypatch):
    def negated(*args, real=Runner.read_out):
        return [Logits(-x.values) if len(x.values) == 4 else x for x in real(*args)]

    monkeypatch.setattr(Runner, "read_out", negated)
    status, out, _ = cli(
        capsys, "check", "Hello", "--model", folder, "--draft", "early-exit", "--json"
    )
    failed = [record["first_difference"] for record in records(out) if not record["ok"]]
    assert status == 1 and failed[0]["position"] == 1 and failed[0]["gap"] > 0
