import numpy as np
import pytest

from trl_unlearn.ops.scaling import centre_and_spread, reward_size, usual_range

COLUMNS = {
    "ages": lambda rng: rng.uniform(20, 70, 400),
    "ratings": lambda rng: rng.integers(1, 6, 400).astype(float),
    "flags": lambda rng: rng.integers(2, size=400).astype(float),
    "tiny": lambda rng: rng.normal(0, 1e-6, 400),
}


@pytest.mark.parametrize("kind", COLUMNS)
@pytest.mark.parametrize("placeholders", [[999], [-9999], [-9999, 999_999]])
@pytest.mark.parametrize("each", [1, 4, 80])
def test_placeholders_move_neither_the_centre_nor_the_spread(kind, placeholders, each):
    clean = COLUMNS[kind](np.random.default_rng(0))
    spoiled = np.concatenate([clean, np.repeat(placeholders, each)])
    assert usual_range(spoiled) == (clean.min(), clean.max())
    assert centre_and_spread(spoiled) == pytest.approx((clean.mean(), clean.std()), abs=0, rel=1e-9)


@pytest.mark.parametrize(
    "column",
    [
        np.random.default_rng(0).lognormal(0, 1.5, 5000),
        np.r_[np.zeros(999), 1.0],
        np.r_[np.zeros(900), np.random.default_rng(0).exponential(50, 100)],
        np.repeat([0.0, 1.0, 100.0, 200.0], 25),
        np.repeat([0.0, 0.01, 5.0], [10, 10, 80]),
        np.float32([0.3, 0.3, np.nextafter(np.float32(0.3), 1), 1]),
        np.array([3.0]),
        np.arange(3, dtype=np.uint8),
    ],
)
def test_tails_rare_flags_and_levels_are_no_outliers(column):
    assert usual_range(column) == (column.min(), column.max())


@pytest.mark.parametrize("seed", range(10))
def test_the_measures_follow_the_units(seed):
    rng = np.random.default_rng(seed)
    column = np.r_[rng.standard_t(3, 200), -9999]
    factor, offset = rng.choice([-1, 1]) * 10 ** rng.uniform(-200, 200), rng.uniform(-1e6, 1e6)
    centre, spread = centre_and_spread(column)
    expected = factor * (centre + offset), abs(factor) * spread
    assert centre_and_spread(factor * (column + offset)) == pytest.approx(expected, abs=0, rel=1e-6)


def test_a_constant_has_no_spread_whatever_its_rounding():
    assert centre_and_spread(np.array([0.1 + 0.2, 0.3]))[1] == 0
    assert centre_and_spread(1.7e9 + np.array([0, 1.0])) == (1.7e9 + 0.5, 0.5)


def test_a_rewards_size_does_not_depend_on_how_often_it_is_paid():
    assert reward_size(np.float32([0, 0, 3, -3])) == reward_size(np.float32([3])) == 3
    assert reward_size(np.zeros(5)) == 0
