"""The maths of IQL's policy and of off-policy estimates, against slower ways to them."""

import numpy as np
import pytest
import torch

from trl_unlearn.ops.importance import effective_count, running_weights, weighted_sum
from trl_unlearn.ops.interpolation import distinct_rows, interpolating_weights
from trl_unlearn.ops.offline import agreed_mean, possible_values, tilted_shift


def test_shards_are_believed_as_far_as_they_agree():
    by_shard = torch.tensor([[2.0, 2.0, 3.0], [2.0, -2.0, 5.0]])
    assert agreed_mean(by_shard).tolist() == [2, 0, 4 - 4 * 1 / 4]
    assert agreed_mean(by_shard[:1]).tolist() == [2, 2, 3]


def test_the_shift_is_the_mean_of_the_tilted_gaussian():
    grid, spread, slope, curvature = torch.linspace(-9, 9, 9001), 0.7, 1.5, 2.0
    density = (-((grid / spread) ** 2) / 2 + slope * grid - curvature * grid**2 / 2).softmax(0)
    found = tilted_shift(*map(torch.tensor, (spread, slope, curvature)))
    assert float(found) == pytest.approx(float(density @ grid), abs=1e-4)
    assert tilted_shift(*map(torch.tensor, (0.5, 1e6, -3.0))) == 1


def test_an_episode_may_end_before_any_reward():
    assert possible_values(1, 2, 0.75, 9) == (0, 8)
    assert possible_values(-1, -1, 1, 9) == (-9, 0)


def padded_sum(terms, weights, lengths):
    """Pad each episode with its last weight, and sum the weighted means."""
    parts = [np.split(each, lengths.cumsum()[:-1]) for each in (terms, weights)]
    table, held = (
        np.array([np.pad(own, (0, 5 - len(own)), mode) for own in part])
        for part, mode in zip(parts, ("constant", "edge"), strict=True)
    )
    return lambda counted: ((table * held * counted).sum(0) / (held * counted).sum(0)).sum()


@pytest.mark.parametrize("seed", range(3))
def test_a_weighted_sum_and_its_influences_are_those_of_padded_episodes(seed):
    rng = np.random.default_rng(seed)
    lengths = np.append(rng.integers(1, 6, 20), 5)
    time = np.concatenate([*map(np.arange, lengths)])
    ratios = rng.choice([0, 0.5, 1, 2], len(time), p=[0.1, 0.3, 0.3, 0.3])
    ratios[-5:], terms = 1, rng.normal(size=len(time))
    weights = running_weights(ratios, time)
    products = [*map(np.cumprod, np.split(ratios, lengths.cumsum()[:-1]))]
    assert weights == pytest.approx(np.concatenate(products))

    found, plain = weighted_sum(terms, weights, time), padded_sum(terms, weights, lengths)
    assert found.value == pytest.approx(plain(1))
    nudged = [(plain(1 + 1e-6 * each[:, None]) - plain(1)) / 1e-6 for each in np.eye(len(lengths))]
    assert found.influence == pytest.approx(nudged, abs=1e-4)


def test_weights_past_float64_leave_one_person():
    weights = running_weights(np.full(3000, 1e3), np.arange(3000))
    assert effective_count(np.array([weights[-1], 1.0])) == 1
    assert effective_count(np.zeros(3)) == 0


def test_neighbours_that_crowd_on_one_side_still_average_to_the_point():
    offsets = np.random.default_rng(0).normal(0.4, 1, (200, 16, 2))
    offsets = np.take_along_axis(offsets, np.square(offsets).sum(-1).argsort()[..., None], 1)
    weights = interpolating_weights(offsets, np.ones((200, 16)))
    assert weights.sum(1) == pytest.approx(1, abs=1e-5)
    assert np.abs((weights[..., None] * offsets).sum(1).mean(0)).max() < 0.4 / 10
    offsets[:, 0] = 0
    assert (interpolating_weights(offsets, np.ones((200, 16)))[:, 0] == 1).all()


def test_distinct_rows_are_numpys():
    rows = np.random.default_rng(0).choice([0.0, -0.0, 1.0, -1.0, 2.0], (2000, 4))
    firsts, kind = distinct_rows(rows)
    assert len(firsts) == len(np.unique(rows + 0.0, axis=0))
    assert (rows[firsts][kind] == rows).all()
