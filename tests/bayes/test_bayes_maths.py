"""Posteriors, objectives and predictions, against answers found another way."""

import copy
import math
from dataclasses import replace

import numpy as np
import pyro
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.distributions import MultivariateNormal, kl_divergence

from trl_unlearn.bayes.bases import KernelBasis, LinearBasis
from trl_unlearn.bayes.design import Design
from trl_unlearn.bayes.fitting import Fit, FitSettings
from trl_unlearn.bayes.guides import Guide, Posterior, mirrored_noise
from trl_unlearn.bayes.likelihoods import Classes, Noise
from trl_unlearn.bayes.objectives import Objectives
from trl_unlearn.bayes.predictions import Prediction, predict
from trl_unlearn.bayes.program import elbo, log_likelihood
from trl_unlearn.bayes.removal import CollapseError, remove_sites, subtract
from trl_unlearn.bayes.sites import sites_of
from trl_unlearn.ops.gaussians import Gaussian, divergence, without_sites

CPU = torch.device("cpu")


def real(values):
    return torch.tensor(values, dtype=torch.float64)


def design_of(likelihood, rows=40, seed=0, basis=None, width=2, strength=1.5):
    rng = np.random.default_rng(seed)
    inputs = real(rng.standard_normal((rows, width)))
    signal = strength * inputs[:, 0] + real(rng.logistic(size=rows))
    if isinstance(likelihood, Classes):
        signal = torch.bucketize(signal, real([0, 1.5][: likelihood.outputs])).double()
    basis = basis or LinearBasis(width, real(2.0))
    return Design(basis, likelihood, inputs, torch.arange(rows)[:, None], signal)


def kernel(points, name="rbf"):
    return KernelBasis(name, real(2.0), real([0.8, 1.3]), points)


def fitted(design, family="full", steps=300, batch_size=None):
    fit = Fit(design, FitSettings(family, 2, steps, 0.02, batch_size, 0))
    while not fit.is_done:
        fit.step()
    return fit


def as_torch(gaussian):
    return MultivariateNormal(gaussian.mean, gaussian.scale @ gaussian.scale.T)


def random_gaussian(seed, size=3):
    rng = np.random.default_rng(seed)
    root = real(rng.standard_normal((size, size)))
    return Gaussian(real(rng.standard_normal(size)), root @ root.T + torch.eye(size))


@given(st.integers(0, 10**6))
def test_the_divergence_is_torchs(seed):
    first, second = random_gaussian(seed), random_gaussian(seed + 1)
    assert divergence(first, second) == pytest.approx(
        float(kl_divergence(as_torch(first), as_torch(second)))
    )


def test_predictive_divergences_on_numbers_worked_out_by_hand():
    even, skewed = (Prediction(real([each]), real([each])) for each in ([0.5, 0.5], [0.25, 0.75]))
    assert float(even.divergences(skewed)) == pytest.approx(math.log(4 / 3) / 2)
    narrow, wide = Prediction(real([0]), real([1])), Prediction(real([2]), real([2]))
    assert float(narrow.divergences(wide)) == pytest.approx(math.log(2) + 5 / 8 - 1 / 2)


def test_a_gp_with_a_point_at_each_row_is_the_exact_one():
    design = design_of(Noise(real(0.7)), rows=12)
    design = replace(design, basis=kernel(design.inputs.clone()))
    new = real([[0.3, -0.2], [4, 4]])

    def covariance(first, second):
        return (
            2 * (-(torch.cdist(first / real([0.8, 1.3]), second / real([0.8, 1.3])) ** 2) / 2).exp()
        )

    noisy, across = (
        covariance(design.inputs, design.inputs) + 0.49 * torch.eye(12),
        covariance(new, design.inputs),
    )
    fit = fitted(design)
    mean, std = predict(replace(design, inputs=new).take(slice(2)), fit.posterior)
    assert mean == pytest.approx(across @ noisy.inverse() @ design.targets, abs=1e-4)
    assert std**2 == pytest.approx(
        2.49 - (across @ noisy.inverse() @ across.T).diagonal(), abs=1e-4
    )
    evidence = MultivariateNormal(torch.zeros(12).double(), noisy).log_prob(design.targets)
    assert fit.elbo == pytest.approx(float(evidence), abs=1e-3)


@pytest.mark.parametrize("family", ["diagonal", "full"])
@pytest.mark.parametrize("likelihood", [Classes(2), Classes(3), Noise(real(0.7))])
@pytest.mark.parametrize("basis", [None, kernel(real([[-1, 0], [1, 0], [0, 1]]), "matern52")])
def test_natural_steps_reach_the_optimum_of_pyros_elbo(family, likelihood, basis):
    design = design_of(likelihood, basis=basis)
    fit = fitted(design, family)
    guide = Guide(fit.posterior)
    value, _ = elbo(design, guide, mirrored_noise(np.random.default_rng(0), 2000, guide.shift))
    value.backward()
    assert fit.has_converged
    assert float(value.detach()) == pytest.approx(fit.elbo, abs=0.25)
    assert torch.cat([guide.shift.grad, guide.log_scale.grad]).abs().max() < 0.15


def test_mini_batches_end_at_the_same_gaussian():
    design = design_of(Classes(2), rows=300)
    whole, batched = fitted(design), fitted(design, batch_size=32)
    assert divergence(whole.posterior.gaussian, batched.posterior.gaussian) < 1e-9
    assert batched.taken > whole.taken


@pytest.mark.parametrize("batch_size", [None, 8])
def test_a_flow_is_nearer_to_a_skewed_posterior_than_a_gaussian(batch_size):
    design = design_of(
        Classes(2), 20, basis=LinearBasis(1, real(10.0), False), width=1, strength=50
    )
    grid = torch.linspace(-2, 6, 4001).double()[:, None]
    truth = (log_likelihood(design, grid) - grid[:, 0] ** 2 / 2).log_softmax(0)

    def distance(family):
        with torch.no_grad():
            own = (
                Guide(fitted(design, family, 300, batch_size).posterior)
                .log_prob(grid)
                .log_softmax(0)
            )
        return float(own.exp() @ (own - truth))

    assert distance("flow") < distance("full") / 3


def test_a_flows_density_is_that_of_its_draws_after_an_update_and_a_reload():
    posterior = fitted(design_of(Classes(2)), "flow", 60).posterior
    guide, noise = (
        Guide(posterior),
        mirrored_noise(np.random.default_rng(0), 8, posterior.gaussian.mean),
    )
    with torch.no_grad():
        weights, density = guide.draw(noise)
        reloaded = Posterior.from_state(copy.deepcopy(posterior.state()), CPU)
        rewritten = guide.posterior(random_gaussian(0))
        for each in (guide, Guide(reloaded, seed=5), Guide(rewritten)):
            assert each.log_prob(weights) == pytest.approx(density, abs=1e-8)
        guide.bends[1].nn.layers[-1].bias += 0.5
        assert guide.log_prob(weights) == pytest.approx(Guide(guide.snapshot()).log_prob(weights))
        assert (guide.log_prob(weights) - density).abs().max() > 0.1


def test_no_fit_touches_pyros_global_store():
    fitted(design_of(Classes(2), basis=kernel(real([[0, 0], [1, 1]]))), "flow", 30)
    assert not list(pyro.get_param_store())


def test_inducing_points_may_coincide():
    assert fitted(
        design_of(Classes(2), basis=kernel(real([[0, 0], [0, 0], [0, 1e-9]])))
    ).has_converged


@given(st.integers(0, 10**6), st.integers(1, 35), st.sampled_from(["diagonal", "full"]))
def test_subtraction_is_a_refit(seed, count, family):
    design = design_of(Noise(real(0.5)), seed=seed, basis=kernel(real([[-1, 0], [1, 0], [0, 1]])))
    full, refit = fitted(design, family), fitted(design.take(slice(count, None)), family)
    gaussian, value = subtract(full.posterior.gaussian, full.elbo, design.take(slice(count)))
    assert divergence(gaussian, refit.posterior.gaussian) < 1e-20
    assert value == pytest.approx(refit.elbo)
    assert divergence(full.posterior.gaussian, refit.posterior.gaussian) > 1e-12


def test_subtraction_refuses_what_rounding_would_swamp():
    design = design_of(Noise(real(0.5)))
    design.inputs[0] = 1e7
    full = fitted(design)
    with pytest.raises(CollapseError, match="rounding"):
        subtract(full.posterior.gaussian, full.elbo, design.take(slice(1)))


def test_caution_keeps_site_removal_better_than_nothing_where_the_plain_step_is_worse():
    worst = {"plain": 0, "cautious": 0}
    for seed in range(12):
        design = design_of(Classes(2), 200, seed, LinearBasis(2, real(100.0)), strength=12)
        order = (design.inputs - real([0, 1])).norm(dim=1).argsort()
        erased, full = design.take(order[:60]), fitted(design).posterior.gaussian
        aim = predict(erased, fitted(design.take(order[60:])).posterior)

        def distance(gaussian, aim=aim, erased=erased):
            return float(aim.divergences(predict(erased, Posterior(gaussian, {}))).mean())

        steps = {
            "plain": without_sites(full, sites_of(erased, full)),
            "cautious": remove_sites(full, erased),
        }
        worst = {
            name: max(worst[name], distance(each) / distance(full)) for name, each in steps.items()
        }
    assert worst["cautious"] < 1 < 1.1 < worst["plain"]


@pytest.mark.parametrize("layers", [0, 1])
@pytest.mark.parametrize("method", ["eubo", "reverse_kl"])
@pytest.mark.slow
def test_each_objective_finds_the_exact_posterior_at_lambda_0_and_stays_put_near_1(method, layers):
    design = design_of(Noise(real(2.0)), rows=60)
    erased, full = design.take(design.targets.argsort()[:4]), fitted(design).posterior
    exact, _ = subtract(full.gaussian, 0, erased)
    old = Guide(replace(full, layers=layers)).snapshot() if layers else full
    objectives = Objectives(old, full.gaussian, np.random.default_rng(0))

    def distances(log_lambda):
        if method == "eubo":
            new, _ = objectives.eubo(lambda weights: log_likelihood(erased, weights), log_lambda)
        else:
            new, _ = objectives.reverse_kl(log_likelihood(erased, objectives.pool), log_lambda)
        with torch.no_grad():
            weights, density = Guide(new).draw(
                mirrored_noise(np.random.default_rng(1), 4000, exact.mean)
            )
        return [
            float((density - as_torch(each).log_prob(weights)).mean())
            for each in (exact, full.gaussian)
        ]

    nothing = divergence(full.gaussian, exact)
    assert distances(-math.inf)[0] < nothing / 10
    assert distances(0.0)[1] < nothing / 10
