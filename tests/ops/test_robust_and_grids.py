import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from trl_unlearn.ops.grids import ladder_step, rounded, rounding_error
from trl_unlearn.ops.robust import held_out_predictions, huber_fit, influences, shrinkage, whitening


def regression(rows=2000):
    rng = np.random.default_rng(0)
    features = rng.normal(size=(rows, 3))
    return features, features @ [1, -2, 0] + 0.1 * rng.normal(size=rows)


def test_outliers_pull_the_fit_far_less_than_they_pull_least_squares():
    features, targets = regression()
    targets[features[:, 2] > 2] += 30
    assert np.linalg.lstsq(features, targets)[0][2] > 1
    assert huber_fit(features, targets) == pytest.approx([1, -2, 0], abs=0.1)


def test_a_fit_to_noise_reaches_nowhere_and_a_true_one_all_the_way():
    features, targets = regression()
    noise = np.random.default_rng(1).normal(size=(60, 21))
    assert shrinkage(held_out_predictions(noise[:, 1:], noise[:, 0], 30), noise[:, 0]) < 0.3
    assert shrinkage(held_out_predictions(features, targets, 1000), targets) > 0.99


def test_an_influence_is_near_the_move_that_leaving_a_group_out_makes():
    features, targets = regression()
    groups, whole = np.arange(2000) // 20, huber_fit(features, targets)
    true = np.array([huber_fit(features[groups != g], targets[groups != g]) for g in range(100)])
    found = influences(features, targets - features @ whole, groups, 100)
    assert np.linalg.norm(found - (true - whole)) < 0.25 * np.linalg.norm(true - whole)


def test_whitening_keeps_the_order_and_drops_what_adds_nothing():
    first, second = np.random.default_rng(0).normal(size=(2, 500))
    columns = np.column_stack([first, 2 * first, first + second])
    matrix = whitening(columns, 0.05)
    white = columns @ matrix
    assert white.T @ white / 500 == pytest.approx(np.diag([1, 0, 1]), abs=1e-9)
    assert not np.tril(matrix, -1).any()


@given(st.floats(-50, 50), st.floats(0.01, 0.5))
def test_a_move_crosses_the_grid_at_most_as_often_as_its_share_of_a_step(value, share):
    offsets, moved = np.arange(1000) / 1000, value + 2 * share
    before, after = (rounded(np.full(1000, each), 2, offsets) for each in (value, moved))
    assert (before != after).mean() < share + 0.003
    assert abs(value) < 2 or (before != after).mean() > share - 0.003
    assert abs(before - value).max() <= (1 if abs(value) > 2.5 else 2.5) + 1e-9


def test_what_is_near_zero_is_always_zero_and_the_error_is_as_stated():
    offsets = np.random.default_rng(0).random(10_000)
    assert not rounded(np.linspace(-0.7, 0.7, 10_000), 3, offsets).any()
    errors = rounded(np.full(10_000, 9.1), 3, offsets) - 9.1
    assert np.linalg.norm(errors) == pytest.approx(rounding_error(3, 10_000), rel=0.02)


@given(st.floats(1e-9, 1e9), st.floats(0, 1))
def test_a_ladders_step_is_the_largest_that_fits(most, phase):
    assert most / 2 * (1 - 1e-9) < ladder_step(most, phase) <= most * (1 + 1e-9)
