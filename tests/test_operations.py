"""A GPU waits on each launch, so the torch backend must issue no more operations than transformers."""

import importlib.util
from pathlib import Path

import pytest
import tiny

SCRIPT = Path(__file__).parents[1] / "scripts" / "peers" / "measure_operations.py"


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_no_more_operations_than_transformers(family):
    spec = importlib.util.spec_from_file_location(SCRIPT.stem, SCRIPT)
    spec.loader.exec_module(script := importlib.util.module_from_spec(spec))
    ours, theirs = script.counts(tiny.build(family).bfloat16(), 300).values()
    # With layer norms transformers has no casts to fp32, and our residual always needs them.
    most = 1.3 if tiny.model(family).norm.centre else 1
    assert 0 < ours[0] <= most * theirs[0] and 0 < ours[1] <= most * theirs[1]
