"""The benchmark harness, on tiny models, with a mock in place of llama.cpp's server."""

import json
import re
import subprocess
import sys
from contextlib import nullcontext
from importlib import import_module
from pathlib import Path

import converter
import pytest
import tiny

from selfspec.errors import SelfspecError

ROOT = Path(__file__).parents[1]
PEERS = ROOT / "scripts" / "peers"
MOCK = """
import http.server, json, sys
if "--version" in sys.argv:
    sys.exit(print("version: 7 (mock)"))
if {"-rtr", "--no-mmap"} & set(sys.argv) or any(":" in x for x in sys.argv):  # These are another fork's.
    sys.exit("unknown flag")
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
    def do_POST(self):
        count = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["max_tokens"]
        self.do_GET()
        last = {"choices": [], "usage": {"completion_tokens": count}}
        for event in [{"choices": [{"text": "a"}]}] * count + [last]:
            self.wfile.write(f"data: {json.dumps(event)}\\n\\n".encode())
http.server.HTTPServer(("127.0.0.1", int(sys.argv[-1])), Handler).serve_forever()
"""


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(PEERS)
    Path("prompts.txt").write_text("one two one two one two\nred green blue and red\nthe end\n")


def run(*args, status=0):
    command = [sys.executable, PEERS / "run.py", "--out", "out.json", *args]
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    return done


def rows(done):
    lines = (re.split(r"  +", line.strip()) for line in done.stdout.splitlines())
    return {name: cells for name, *cells in lines}


def planned(*args, **settings):
    lines = (f"{key} = {json.dumps(x, default=str)}" for key, x in settings.items())
    Path("plan.toml").write_text("\n".join(["[it]", "max_new_tokens = 6", *lines]))
    return rows(run("prompts.txt", "--plan", "plan.toml", *args))


def saved(name="it"):
    return json.loads(Path("out.json").read_text())["runs"][name]


def outcome(decode, prefill=1, digest="a", peak=100):
    reply = dict(
        digest=digest, tokens=13, decoded=12, prefill_seconds=prefill, decode_seconds=decode
    )
    return dict(replies=[reply], seconds=prefill + decode, peak_mb=peak)


def record(*turns, peers=(), **settings):
    settings = import_module("plan").Run(model="m", **settings)
    return import_module("results").Record(settings, {"peers": peers}, turns=list(turns))


def test_a_peer_takes_part_and_a_cut_run_resumes_and_another_is_refused():
    Path("mock.py").write_text(MOCK)
    converter.write(Path("model.gguf"), tiny.build("llama"))
    args = "prompts.txt", "--model", "model.gguf", "--max-new-tokens", 12
    args += "--peer", f"mock={sys.executable} mock.py"
    table, whole = rows(run(*args)), saved("replies")
    assert table["auto"][-1] == "3/3"
    assert {cells[-1] for name, cells in table.items() if name.startswith("mock: ")} == {"0/3"}
    plain, guessing = whole["auditions"]["mock"]
    assert list(plain) == ["-cram 0 -fa on -lm none", "-cram 0 -fa off -lm none"]
    assert len(guessing) == 3
    assert whole["terms"]["peers"] == {"mock": ["7 (mock)", "mock.py"]}
    assert [next(iter(turn)) for turn in whole["turns"][:2]] == ["auto", "plain"]

    cut = whole | {"turns": whole["turns"][:2]}
    Path("out.json").write_text(json.dumps({"format_version": 2, "runs": {"replies": cut}}))
    run(*args)
    *kept, last = saved("replies")["turns"]
    assert kept == cut["turns"] and last != whole["turns"][2]
    assert last["auto"]["replies"][0]["digest"] == whole["turns"][2]["auto"]["replies"][0]["digest"]

    before = Path("out.json").read_bytes()
    assert "other settings" in run(*args, "--limit", 1, status=2).stderr
    Path("prompts.txt").write_text("something else\n")
    assert "other prompts" in run(*args, status=2).stderr
    assert Path("out.json").read_bytes() == before


def test_a_peer_gets_its_fastest_modes():
    timed = record()
    race = import_module("race").Race("it", timed.run, "", {}, None, {}, None)
    race.record = timed
    plain = {"slow": [outcome(3)], "fast": [outcome(2)], "reads": [outcome(4, prefill=0.95)]}
    timed.auditions["peer"] = plain, {"poor": [outcome(5)], "good": [outcome(1)]}
    best_modes = import_module("modes").best_modes
    assert best_modes(race, "peer", None) == ["fast", "good"]
    plain["reads"] = [outcome(4, prefill=0.5)]
    assert best_modes(race, "peer", None) == ["fast", "good", "reads"]


def test_a_run_fails_if_guessing_changed_the_text():
    timed = record({"auto": outcome(1, digest="b"), "plain": outcome(2)})
    race = import_module("race").Race("it", timed.run, "", {}, None, {}, None)
    race.record, race.prompts = timed, [[1]]
    with pytest.raises(SelfspecError, match="auto did not give plain decoding's text"):
        import_module("replies").measure(race)


def test_several_clients_and_another_checkout(folder):
    Path("earlier.txt").write_text("one two three\n")
    Path("other/selfspec").mkdir(parents=True)
    Path("other/selfspec/__init__.py").touch()
    Path("other/selfspec/__main__.py").write_text(MOCK)
    table = planned("--checkout", "other", model=folder, clients=2, after="earlier.txt")
    assert (table["auto"][-1], table["other checkout"][-1]) == ("3/3", "0/3")
    assert len(saved()["turns"]) == 1


def test_the_library_and_transformers(folder):
    table = planned(model=folder, in_process=True)
    names = "library", "drop-in", "transformers: plain", "transformers: lookup of 3"
    assert [table[name][-1] for name in names] == ["3/3"] * 4


def test_starts(folder):
    planned(model=folder, measure="start")
    (turn,) = saved()["turns"]
    assert len(turn) == 4 and all(0 < x["first_token"] <= x["whole_reply"] for x in turn.values())


def test_load():
    planned(model=tiny.save(Path("model"), vocab_size=300), measure="load", requests=30)
    outcomes = saved()["turns"][0]["load"]["outcomes"]
    counts = {name: sum(by_route.values()) for name, by_route in outcomes.items()}
    assert counts == {"the same": 21, "cancelled": 6, "refused": 3, "wrong": 0}
    assert len(outcomes["the same"]) == 4  # On each route.


def test_pauses(monkeypatch):
    pauses, model = import_module("pauses"), tiny.save(Path("model"), vocab_size=300)
    monkeypatch.setattr(pauses, "LARGE_BODY", 4000)
    monkeypatch.setattr(pauses, "LONG_PROMPT", 20)
    settings = import_module("plan").Run("pauses", str(model))
    race = import_module("race").Race("it", settings, "prompts.txt", {}, None, {}, lambda: None)
    pauses.measure(race)
    refused = [name for name, x in race.record.turns[0].items() if x["status"] != 200]
    assert refused and all("forced bytes" in name or "4 MB" in name for name in refused)


def test_divergence_and_passes(folder):
    table = planned(model=folder, measure="divergence")
    coarse, fine = (
        float(x[1]) for bits in "48" for name, x in table.items() if f"int{bits}" in name
    )
    assert coarse > fine > 0
    Path("out.json").unlink()
    assert "GB/s" in planned(model=folder, measure="passes", title="tiny")["tiny"][1]


@pytest.mark.parametrize(
    ("plan", "args", "cause"),
    [
        ("[it]\nlimt = 3", (), "limt"),
        ("[it]\nlimit = 0", (), ">= 1"),
        ("[it", (), "is not a plan"),
        ("[it]\nafter = 'absent'", (), "absent is missing"),
        ("[it]", ("--only", "other"), "there is no run other"),
        ("[it]", ("--limit", 1), "--limit does not go with --plan"),
        ("[it]", ("--peer", "x=./absent"), "x names no program"),
    ],
)
def test_bad_input_is_named(plan, args, cause):
    Path("plan.toml").write_text(plan)
    assert cause in run("prompts.txt", "--plan", "plan.toml", *args, status=2).stderr
    assert not Path("out.json").exists()


def test_a_pages_tables_give_each_rival_its_best():
    turn = {"auto": outcome(1), "plain": outcome(2), "no head": outcome(1.5)}
    turn |= {"peer: a": outcome(4, prefill=0.5), "peer: b": outcome(3, peak=50)}
    records = {"it": record(turn, peers=["peer"], title="a|b", also={"no head": ""})}
    page = "<!-- table speed: it -->\n| old |\n\n<!-- table gains: it -->\n\n<!-- table waiting: it -->\nText\n"
    lines = import_module("pages").filled(page, records).splitlines()
    assert [x for x in lines if x.startswith("| a")] == [
        r"| a\|b | **12.0** | 6.0 (2.00×) | 4.0 (3.00×) |",
        r"| a\|b | 6.0 | 2.00× | 1.33× |",
        r"| a\|b | 1.00 / 0.50 | 2.00 / 4.00 | 100 / 50 |",
    ]
    assert "| old |" not in lines and lines[-1] == "Text"
    for marker, cause in ("sped: it", "no table"), ("load: it", "measure"), ("speed: x", "no res"):
        with pytest.raises(SelfspecError, match=cause):
            import_module("pages").filled(f"<!-- table {marker} -->\n", records)


def test_a_streams_times(monkeypatch):
    servers = import_module("servers")
    events = [{"choices": [{"text": x}]} for x in "abc"]
    events.append({"choices": [], "usage": {"completion_tokens": 5}})
    lines = [f"data: {json.dumps(x)}".encode() for x in events]
    monkeypatch.setattr(servers.Server, "response", lambda *_: nullcontext(lines))
    monkeypatch.setattr(servers, "perf_counter", iter([10, 13, 14, 17, 18]).__next__)
    reply = servers.Server(0, 0).reply([1])
    assert (reply["prefill_seconds"], reply["decode_seconds"], reply["decoded"]) == (3, 5, 4)


def test_the_speed_of_several_clients_counts_their_whole_time():
    together = {"replies": outcome(2)["replies"] * 2, "seconds": 4}
    speed = import_module("figures").speed
    assert (speed([together], 1), speed([together], 2)) == (24 / 4, 26 / 4)


def test_a_mode_that_skipped_prompts_is_compared_on_the_rest():
    first = {"auto": outcome(1), "plain": outcome(2), "theirs": outcome(6)}
    timed = record(first, {"auto": outcome(9), "plain": outcome(2)})
    *_, theirs = import_module("tables").contenders([timed])
    assert (theirs[2], theirs[-1]) == ("6.00×", "1/1")


@pytest.mark.parametrize("release", ["0c61850", "a5efcf6"])
def test_a_releases_results_open_and_are_left_alone(release):
    before = (ROOT / "tests" / "release" / release / "peers.json").read_bytes()
    Path("out.json").write_bytes(before)
    table, modes = rows(run()), json.loads(before)["modes"]
    replies = modes["selfspec auto"]["replies"].values()
    rate = sum(x["decoded"] for x in replies) / sum(x["decode_seconds"] for x in replies)
    assert (table["auto"][0], table["auto"][-1]) == (f"{rate:.1f}", "2/2")
    assert sum(len(cells) == len(table["auto"]) for cells in table.values()) == 1 + len(modes)
    assert "earlier release" in run("prompts.txt", status=2).stderr
    assert Path("out.json").read_bytes() == before


@pytest.mark.parametrize("page", ["README.md", "docs/benchmarks.md"])
def test_the_docs_tables_are_those_of_the_stored_results(page):
    pages, plan = import_module("pages"), import_module("plan").read_plan(PEERS / "plan.toml")
    records = import_module("results").read_results(PEERS / "results.json")
    text = (ROOT / page).read_text("utf-8")
    assert pages.MARKED.search(text) and pages.filled(text, records) == text
    assert all(record.run == plan[name] for name, record in records.items())
