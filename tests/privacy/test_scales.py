"""One unit moves the histograms that scale features no further than their noise allows for."""

import math

import numpy as np
import pytest

from trl_unlearn.core.preferences import Preferences
from trl_unlearn.privacy import scales
from trl_unlearn.privacy.plan import Plan
from trl_unlearn.privacy.units import PrivacyUnits
from trl_unlearn.rewards import scaling

WIDTH = 9


class Recording:
    """A generator that records each Gaussian release, and adds no noise."""

    def __init__(self):
        self.releases, self._rng = [], np.random.default_rng(0)

    def normal(self, mean, std):
        self.releases.append((mean, std))
        return mean + 0.0

    def __getattr__(self, name):
        return getattr(self._rng, name)


def pairs_of(chosen, rejected):
    rows = np.arange(len(chosen))
    return Preferences(
        np.concatenate([chosen, rejected]), rows, rows + len(rows), ["a"] * len(rows)
    )


def cost_of_a_user(votes, units_of):
    """Return the squared distance, over the noise, that one user moves all the releases."""
    plan = Plan("dp_sgd", "user", 1, 1e-7, 500, 1, 1, 1, None, scaling_noise=1)
    releases = []
    for owners in (np.arange(500), np.r_[np.arange(500), [500] * votes]):
        chosen, secret = np.full((len(owners), WIDTH), 0.5), Recording()
        scaling.private_scaling(pairs_of(chosen, -chosen), units_of(owners), plan, True, secret)
        releases.append(secret.releases)
    assert len(releases[0]) == 1 + WIDTH
    return sum(np.square((a - b) / std).sum() for (a, std), (b, _) in zip(*releases, strict=True))


def test_a_user_costs_one_gaussian_release_however_many_votes_they_have():
    assert cost_of_a_user(40, PrivacyUnits.from_keys) == pytest.approx(1)
    assert cost_of_a_user(40, lambda owners: PrivacyUnits.from_keys(np.arange(len(owners)))) > 1000


def test_a_row_counts_once_whatever_its_size():
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(200, WIDTH)) * 10 ** rng.uniform(-30, 15, (200, WIDTH))
    rows[rng.random(rows.shape) < 0.3], rows[0] = 0, 0
    norms = [np.linalg.norm(scales.exponent_counts(row, -row)) for row in rows[:, None]]
    np.testing.assert_allclose(norms, rows.any(1))


def test_a_unit_changes_one_random_pair_at_most():
    rng = np.random.default_rng(0)
    rows, buckets = 10 ** rng.uniform(-9, 9, (40, 1)), rng.integers(15, size=40)

    def counts(kept):
        first, second = scales.paired_in(buckets[kept])
        return scales.exponent_counts(rows[kept][first], rows[kept][second])

    everyone = np.arange(40)
    moves = [np.linalg.norm(counts(everyone) - counts(everyone != at)) for at in everyone]
    _, std = scales.noisy_exponents(rows, None, 40, math.sqrt(scales.SCALE_SHARE), rng)
    assert 1.01 < max(moves) <= std + 1e-9


def test_a_bin_of_one_unit_is_shown_no_more_often_than_delta_allows():
    alone, rng = np.arange(200_000.0), np.random.default_rng(0)
    shown, _ = scales.common_bins(alone, WIDTH, 2.0, math.log(0.05), rng)
    assert WIDTH * len(shown) / len(alone) == pytest.approx(0.05, rel=0.1)


def test_one_odd_feature_among_many_is_found_and_the_rest_keep_their_common_scale():
    rng = np.random.default_rng(0)
    first, second = rng.normal(size=(2, 4000, 100))
    first[:, 7], second[:, 7] = 1e-4 * first[:, 7] + 3, 1e-4 * second[:, 7] + 3
    found = scales.private_scales(first, second, 4000, 8.0, -20.0, rng)
    assert set(np.delete(found.scale, 7)) == {1}
    assert 0.5e-4 < found.scale[7] < 2e-4
    assert found.centre[7] == pytest.approx(3, abs=3e-4)


@pytest.mark.parametrize("is_linear", [True, False])
def test_swapping_labels_changes_no_bit_of_an_exact_scaling(is_linear):
    rng = np.random.default_rng(0)
    sides = rng.lognormal(size=(2, 300, WIDTH))
    sides[0, :5, 0] = -9999
    swapped = np.where(rng.random((300, 1)) < 0.5, sides, sides[::-1])
    one, other = (scaling.exact_scaling(pairs_of(*each), is_linear) for each in (sides, swapped))
    assert all(each.equal(other.state()[name]) for name, each in one.state().items())
