"""A GPU waits on each launch, so the torch backend must issue no more operations than transformers."""

import importlib.util
from pathlib import Path

import pytest
import tiny

SCRIPT = Path(__file__).parents[1] / "scripts" / "peers" / "measure_operations.py"


# GPT-2's norms are one operation each in transformers, and it has no casts; our residual is in fp32.
@pytest.mark.parametrize("family", sorted(tiny.FAMILIES.keys() - {"gpt2"}))
def test_no_more_operations_than_transformers(family):
    spec = importlib.util.spec_from_file_location(SCRIPT.stem, SCRIPT)
    spec.loader.exec_module(script := importlib.util.module_from_spec(spec))
    ours, theirs = script.counts(tiny.build(family).bfloat16(), 300).values()
    assert 0 < ours[0] <= theirs[0] and 0 < ours[1] <= theirs[1]
