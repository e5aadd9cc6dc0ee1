import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from selfspec.planning.calibration import MOST_PROBABILITY, Calibrator, Guess

ROOT = Guess(0)


def taught(rate, drafted, looked_up):
    """The probability of token 1, after 600 places where it came at `rate`."""
    calibrator, rng, said = Calibrator(), np.random.default_rng(0), []
    for _ in range(600):
        children = calibrator.children(ROOT, drafted, looked_up)
        said.append(children[0].probability)
        calibrator.learn(children, drafted or {}, 1 if rng.random() < rate else 9)
    return np.mean(said[300:])


@pytest.mark.parametrize("rate", [0.15, 0.5, 0.9])
@pytest.mark.parametrize(
    ("drafted", "looked_up"), [({1: 0.6}, []), (None, [(1, 3, 1.0)]), ({1: 0.3}, [(1, 8, 1.0)])]
)
def test_probabilities_come_to_the_true_rate(rate, drafted, looked_up):
    assert taught(rate, drafted, looked_up) == pytest.approx(rate, abs=0.06)


def test_no_run_of_luck_makes_a_guess_hopeless_or_certain():
    assert 0 < taught(0, None, [(1, 3, 1.0)]) < 0.1
    assert taught(1, None, [(1, 3, 1.0)]) == pytest.approx(MOST_PROBABILITY)


def test_a_longer_match_is_likelier_and_learns_apart():
    calibrator = Calibrator()

    def guesses(length):
        return calibrator.children(ROOT, None, [(1, length, 1.0)])

    short, long = guesses(1)[0].probability, guesses(12)[0].probability
    for _ in range(20):
        calibrator.learn(guesses(1), {}, 9)
    assert guesses(1)[0].probability < short < long == guesses(12)[0].probability


@given(st.lists(st.floats(0.01, 1), min_size=1, max_size=5), st.integers(1, 16), st.floats(0.01, 1))
def test_children_share_at_most_their_parents_probability(weights, length, reach):
    drafted = {token: weight / sum(weights) for token, weight in enumerate(weights)}
    parent = Guess(0, path_probability=reach, depth=2)
    children = Calibrator().children(parent, drafted, [(7, length, 1.0)])
    assert {child.token for child in children} == {*drafted, 7}
    assert all(child.depth == 3 and child.path_probability > 0 for child in children)
    assert sum(child.path_probability for child in children) <= reach + 1e-9
