import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from selfspec.drafting.tree import Node
from selfspec.planning.calibration import MOST, Calibrator, merge


def guessed(calibrator, reach=1.0, **sources):
    node = Node(0, probability=reach)
    for source, estimates in sources.items():
        merge(node, source, estimates)
    calibrator.weigh(node)
    return node


def taught(rate, **sources):
    """The probability of token 1, after 600 places where it came at `rate`."""
    calibrator, rng, said = Calibrator(), np.random.default_rng(0), []
    for _ in range(600):
        node = guessed(calibrator, **sources)
        said.append(node.find(1).probability)
        calibrator.learn(node, 1 if rng.random() < rate else 9)
    return np.mean(said[300:])


@pytest.mark.parametrize("rate", [0.15, 0.5, 0.9])
@pytest.mark.parametrize("sources", [dict(a={1: 0.6}), dict(a={1: 0.8}, b={1: 0.3})])
def test_probabilities_come_to_the_true_rate(rate, sources):
    assert taught(rate, **sources) == pytest.approx(rate, abs=0.06)


def test_no_run_of_luck_makes_a_guess_hopeless_or_certain():
    assert 0 < taught(0, a={1: 0.6}) < 0.1
    assert 0.95 < taught(1, a={1: 0.6}) <= MOST


def test_sources_learn_apart():
    calibrator = Calibrator()
    for _ in range(20):
        calibrator.learn(guessed(calibrator, poor={1: 0.5}), 9)
    assert guessed(calibrator, poor={1: 0.5}).find(1).probability < 0.25
    assert guessed(calibrator, other={1: 0.5}).find(1).probability == 0.5


def test_what_is_certain_has_no_rivals():
    (child,) = guessed(Calibrator(), 0.5, grammar={1: 1.0}, later={2: 0.9}).children
    assert (child.token, child.probability, child.sources) == (1, 0.5, ("grammar",))


@given(
    st.lists(st.floats(0.01, 1), min_size=1, max_size=5), st.floats(0.01, 0.99), st.floats(0.01, 1)
)
def test_children_share_at_most_their_parents_probability(weights, estimate, reach):
    later = {token: 0.999 * weight / sum(weights) for token, weight in enumerate(weights)}
    children = guessed(Calibrator(), reach, earlier={7: estimate}, later=later).children
    assert {child.token for child in children} == {*later, 7}
    assert all(child.probability > 0 for child in children)
    assert sum(child.probability for child in children) <= reach + 1e-9
