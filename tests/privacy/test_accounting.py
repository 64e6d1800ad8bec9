"""Epsilon against Google's dp-accounting, and the noise that is really added against the plan's."""

import dataclasses
import math

import dp_accounting
import numpy as np
import pytest
import torch
from dp_accounting import pld, rdp
from dp_accounting.pld import privacy_loss_distribution as distributions
from scipy.special import softmax

from trl_unlearn.core import seeding
from trl_unlearn.ops import preferences
from trl_unlearn.privacy import mechanisms
from trl_unlearn.privacy.pair_gradients import LinearComparisons
from trl_unlearn.privacy.plan import Plan
from trl_unlearn.privacy.units import PrivacyUnits
from trl_unlearn.rewards import sparse
from trl_unlearn.rewards.learner import OptimiserSettings, RewardLearner
from trl_unlearn.rewards.scorers import feature_scorer


def plan(mechanism, epsilon, delta=1e-6, steps=50, rate=1.0, sparsity=None):
    return Plan(mechanism, "pair", epsilon, delta, 1000, steps, rate, 0.5, sparsity).calibrated()


def dp_sgd_event(own, steps):
    gaussian = dp_accounting.GaussianDpEvent(own.noise)
    step = (
        dp_accounting.PoissonSampledDpEvent(own.sample_rate, gaussian)
        if own.sample_rate < 1
        else gaussian
    )
    return dp_accounting.SelfComposedDpEvent(step, steps)


@pytest.mark.parametrize(("epsilon", "rate"), [(0.05, 1), (2, 1), (100, 1), (0.5, 0.1), (8, 0.01)])
def test_dp_sgd_agrees_with_an_independent_accountant(epsilon, rate):
    own = plan("dp_sgd", epsilon, rate=rate)
    for steps in (20, 50):
        accountant = pld.PLDAccountant(value_discretization_interval=min(epsilon / 2000, 1e-3))
        theirs = accountant.compose(dp_sgd_event(own, steps)).get_epsilon(own.delta)
        assert 0.999 * theirs <= own.spent(steps) <= 1.03 * theirs
    assert 0.97 * epsilon <= theirs <= 1.001 * epsilon
    assert own.spent(0) == 0


def test_rdp_answers_where_prv_cannot():
    own = plan("dp_sgd", 2, delta=1e-14, rate=0.05)
    theirs = rdp.RdpAccountant().compose(dp_sgd_event(own, 50)).get_epsilon(1e-14)
    assert own.statement(50)["accountant"].startswith("RDP")
    assert own.spent(50) == pytest.approx(theirs, rel=0.03)


@pytest.mark.parametrize("epsilon", [0.1, 1, 8])
def test_pursuit_agrees_with_an_independent_accountant(epsilon):
    own = plan("pursuit", epsilon, sparsity=10)
    each_draw = 2 / (own.noise * math.sqrt(10 / 17))  # The exponential mechanism's own epsilon.
    accountant = rdp.RdpAccountant(np.geomspace(1.1, 1000, 300))
    accountant.compose(dp_accounting.ZCDpEvent(each_draw**2 / 8), 3 * 10)
    theirs = accountant.compose(dp_accounting.GaussianDpEvent(own.noise), 50).get_epsilon(own.delta)
    assert theirs == pytest.approx(epsilon, rel=0.01)


@pytest.mark.parametrize(("epsilon", "sparsity"), [(1, 1), (1, 10), (8, 100)])
def test_peeling_keeps_to_an_independent_accountant(epsilon, sparsity):
    own = plan("disjoint_batches", epsilon, sparsity=sparsity)
    pick, value = (
        distributions.from_privacy_parameters(
            pld.common.DifferentialPrivacyParameters(cost / own.noise, 0), 1e-5
        )
        for cost in (2, 1)
    )
    theirs = pick.compose(value).self_compose(sparsity).get_epsilon_for_delta(own.delta)
    assert 0.7 * epsilon <= theirs <= 1.001 * epsilon


def paying_plan(mechanism, rate=1.0, sparsity=None):
    """With epsilon 2, of which the count costs 0.08, and ten private evaluations."""
    paid = {"count_epsilon": 0.08, "held_out": "private", "evaluations": 10}
    return Plan(mechanism, "user", 2, 1e-6, 1000, 50, rate, 0.5, sparsity, **paid).calibrated()


@pytest.mark.parametrize(("mechanism", "rate"), [("dp_sgd", 1), ("dp_sgd", 0.1), ("pursuit", 1)])
def test_the_count_the_metrics_and_training_share_the_budget(mechanism, rate):
    def total(own):
        if mechanism == "pursuit":  # Each round's choice costs as much as its 17 steps.
            accountant, steps = rdp.RdpAccountant(np.geomspace(1.1, 1000, 300)), 50 + 3 * 17
        else:
            accountant, steps = pld.PLDAccountant(value_discretization_interval=1e-3), 50
        accountant.compose(dp_sgd_event(own, steps))
        for step in range(5, 51, 5):
            noise = own.held_out_noise / math.sqrt(own.evaluation_share(step))
            accountant.compose(dp_accounting.GaussianDpEvent(noise))
        return own.count_epsilon + accountant.get_epsilon(own.delta)

    own = paying_plan(mechanism, rate, 10 if mechanism == "pursuit" else None)
    assert 0.97 * 2 <= total(own) <= 1.001 * own.spent(50) <= 1.001 * 2
    unpaid = dataclasses.replace(own, held_out=None).calibrated()
    assert total(dataclasses.replace(own, noise=unpaid.noise)) > 1.05 * 2


@pytest.mark.parametrize("asked", [1e-3, 10, 1e6])
def test_scaling_the_features_is_paid_for(asked):
    def total(own):
        accountant = pld.PLDAccountant(value_discretization_interval=1e-3)
        accountant.compose(dp_sgd_event(own, 50))
        for noise in (own.held_out_noise, own.scaling_noise):
            accountant.compose(dp_accounting.GaussianDpEvent(noise))
        delta = own.delta - math.exp(own.log_bin_delta + own.budget)
        return own.count_epsilon + accountant.get_epsilon(delta)

    unpaid = paying_plan("dp_sgd")
    own = unpaid.calibrated(asked)
    assert 0.97 * 2 <= total(own) <= 1.001 * own.spent(50) <= 1.001 * 2
    assert total(dataclasses.replace(own, noise=unpaid.noise)) > 1.005 * 2
    assert own.noise < 1.16 * unpaid.noise


def test_the_other_mechanisms_leave_room_for_the_metrics():
    flips = paying_plan("randomised_response")
    spent = math.log(1 / flips.noise - 1) + 1 / flips.held_out_noise + flips.count_epsilon
    assert spent == pytest.approx(2)
    peeling = paying_plan("disjoint_batches", sparsity=10)
    accountant = rdp.RdpAccountant(np.geomspace(1.1, 1000, 300))
    accountant.compose(dp_accounting.ZCDpEvent(10 * 5 / (2 * peeling.noise**2)))
    accountant.compose(dp_accounting.GaussianDpEvent(peeling.held_out_noise))
    assert accountant.get_epsilon(1e-6) == pytest.approx(2 - 0.08, rel=0.01)


def test_a_count_is_as_likely_from_its_neighbour_as_epsilon_allows():
    rng = np.random.default_rng(0)
    few, more = (
        np.bincount([mechanisms.noisy_count(count, 0.5, rng) for _ in range(20_000)])[48:54]
        for count in (50, 51)
    )
    assert np.abs(np.log(few / more)) == pytest.approx([0.5] * 6, abs=0.1)


def learner_on_nothing(own, width):
    scorer = feature_scorer(width, [], 0)
    comparisons = LinearComparisons(scorer.head, torch.zeros(1000, width))
    return RewardLearner(
        own,
        scorer,
        comparisons,
        PrivacyUnits.from_keys(np.arange(1000)),
        OptimiserSettings(1, False, 1e9, 0),
    )


@pytest.mark.usefixtures("seeded_noise")
@pytest.mark.parametrize("rate", [1, 1e-9])
def test_dp_sgd_adds_the_planned_noise_even_to_an_empty_batch(rate):
    own = Plan("dp_sgd", "pair", 1, 1e-6, 1000, 5, rate, 0.5, None, noise=3)
    learner = learner_on_nothing(own, 4000)
    learner.update(0)
    gradient = 10 * learner.state()["estimator"]["0"]["exp_avg"]
    assert gradient.std() * own.expected_batch == pytest.approx(1.5, rel=0.05)


@pytest.mark.usefixtures("seeded_noise")
def test_the_sparse_estimators_add_the_planned_noise(monkeypatch):
    scales = []
    for name in ("gumbel_top_k", "peel"):
        real = getattr(sparse, name)
        monkeypatch.setattr(
            sparse, name, lambda *how, real=real: scales.append(how[2]) or real(*how)
        )
    spreads = []
    for mechanism in ("pursuit", "disjoint_batches"):
        learner = learner_on_nothing(
            Plan(mechanism, "pair", 1, 1e-6, 1000, 5, 1, 0.5, 2500, noise=3), 2500
        )
        learner.update(0)
        spreads.append(float(learner.weights()["head.weight"].std()))
    assert scales == pytest.approx([3 * 0.5 * 50 / math.sqrt(2), 3 * 0.5 / 200])
    assert spreads == pytest.approx([3 * 0.5 * 50 / 1000, math.sqrt(2) * 3 * 0.5 / 200], rel=0.07)


def test_noisy_choices_have_the_chances_that_the_account_assumes():
    rng, scores = np.random.default_rng(0), np.array([0.0, 1.0, 3.0])
    picks = [mechanisms.gumbel_top_k(scores, 2, 2.0, rng)[0] for _ in range(5000)]
    assert np.bincount(picks) / 5000 == pytest.approx(softmax(scores / 2), abs=0.02)
    # The difference of two unit Laplace draws passes 1 with a chance of 3 / (4e).
    upsets = [mechanisms.peel(np.array([0.0, -2.0]), 1, 2.0, rng)[0] != 0 for _ in range(5000)]
    assert np.mean(upsets) == pytest.approx(3 / (4 * math.e), abs=0.02)


@pytest.mark.usefixtures("seeded_noise")
def test_labels_flip_at_the_rate_for_epsilon():
    own = plan("randomised_response", math.log(3))
    assert own.noise == pytest.approx(0.25)
    assert (learner_on_nothing(own, 1).state()["signs"] < 0).float().mean() == pytest.approx(
        0.25, abs=0.04
    )


@pytest.mark.parametrize("loss", [preferences.soft_label_loss, preferences.flipped_label_loss])
def test_the_losses_on_flipped_labels_are_least_at_the_true_margin(loss):
    margins, kept = torch.linspace(-3, 3, 601), torch.tensor(1.2).sigmoid() * 0.5 + 0.25
    expected = kept * loss(margins, 0.25) + (1 - kept) * loss(-margins, 0.25)
    assert margins[expected.argmin()] == pytest.approx(1.2, abs=0.011)


def test_secret_draws_follow_no_seed():
    draws = set()
    for _ in range(2):
        torch.manual_seed(0)
        np.random.seed(0)
        secret = seeding.secret_generator()
        state = secret.bit_generator.state
        assert ("ChaCha" in state["bit_generator"], state["state"]["rounds"]) == (True, 20)
        assert np.count_nonzero(state["state"]["keysetup"]) == 8  # All 256 bits are filled.
        draws.add(secret.random())
    assert len(draws) == 2
