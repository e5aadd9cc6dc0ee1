"""The script that judges planners, on one short reply of the real 135M model."""

from pathlib import Path

import pytest


@pytest.fixture
def scripts(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "scripts" / "replay")
    import record
    import replay

    monkeypatch.setattr(record, "LENGTH", 48)
    return record, replay


def test_a_replay_repeats_and_tells_good_drafts_from_bad(scripts, smol):
    record, replay = scripts
    texts = [record._record(smol, "Why do leaves change colour in autumn?", 0, 0)]
    lookup, head, useless, *_ = replay.CASES
    assert replay.replay(texts, head, 0.12, drafts=False) == pytest.approx(1)
    speeds = [replay.speedup(texts, case, 0.12) for case in (useless, lookup, head, head)]
    assert speeds[0] < speeds[1] < speeds[2] == speeds[3] < replay.speedup(texts, head, 0.06)
    assert all(replay.speedup(texts * case.texts, case, 0.12) > 0.9 for case in replay.CASES)
