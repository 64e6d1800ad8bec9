"""The public objectives, against conjugate answers and against the trainer's own."""

import copy
import math
import runpy
from contextlib import nullcontext

import numpy as np
import pyro
import pytest
import torch
from helpers import ROOT
from pyro import distributions as dist
from pyro.distributions import constraints
from pyro.infer import autoguide
from torch.distributions import kl_divergence

from trl_unlearn import UserError
from trl_unlearn.bayes import objectives
from trl_unlearn.bayes.guides import Posterior
from trl_unlearn.nn import EUBOLoss, ReverseKLLoss, pyro_programs
from trl_unlearn.ops.gaussians import Gaussian

both = pytest.mark.parametrize("objective", [EUBOLoss, ReverseKLLoss])
X = torch.randn(60, 2, generator=torch.Generator().manual_seed(0))
Y = X @ torch.tensor([1.0, -0.5]) + 1.5 * X[:, 0].sign() * (torch.arange(60) < 6)
ERASED = X[:6], Y[:6]


@pytest.fixture(autouse=True)
def _own_store_and_seed():
    with pyro.get_param_store().scope(), torch.random.fork_rng():
        torch.manual_seed(0)
        yield


def regression(x, y, **plate):
    """`x @ weights` does not broadcast over draws, as is usual in a user's model."""
    weights = pyro.sample("weights", dist.Normal(torch.zeros(2), 1).to_event(1))
    with pyro.plate("rows", **{"size": len(x)} | plate):
        pyro.sample("y", dist.Normal(pyro.deterministic("mean", x @ weights, 0), 1), obs=y)


def exact(x, y):
    precision = torch.eye(2) + x.T @ x
    return dist.MultivariateNormal(torch.linalg.solve(precision, x.T @ y), None, precision)


OLD, RETRAINED = exact(X, Y), exact(X[6:], Y[6:])


def auto_guide(model=regression):
    """A guide that is the exact posterior of all the rows, and a function that gives it now."""
    guide = autoguide.AutoMultivariateNormal(model)
    guide(X, Y)
    guide.loc.data, guide.scale = OLD.mean.clone(), OLD.scale_tril.diagonal()
    guide.scale_tril = OLD.scale_tril / OLD.scale_tril.diagonal()[:, None]
    return guide, guide.get_posterior


def stored_guide():
    def now():
        mean = pyro.param("mean", OLD.mean.clone())
        scale = pyro.param("scale", OLD.scale_tril, constraints.lower_cholesky)
        return dist.MultivariateNormal(mean, scale_tril=scale)

    now()
    return lambda *_, **__: pyro.sample("weights", now()), now


def loose_guide():
    """Its tensors are in no module and no store."""
    mean, scale = (each.clone().requires_grad_() for each in (OLD.mean, OLD.scale_tril))

    def now():
        return dist.MultivariateNormal(mean, scale_tril=scale.tril())

    return lambda *_, **__: pyro.sample("weights", now()), now


def minimise(loss, steps=50, lr=0.02):
    optimiser = torch.optim.Adam(loss.parameters(), betas=(0.7, 0.99))
    for step in range(steps):
        optimiser.param_groups[0]["lr"] = lr * (1 - step / steps)
        optimiser.zero_grad()
        loss().backward()
        optimiser.step()


def share_left(posterior):
    """Its KL from retraining, as a share of that of doing nothing."""
    return (kl_divergence(RETRAINED, posterior) / kl_divergence(RETRAINED, OLD)).item()


@both
@pytest.mark.parametrize("make", [auto_guide, stored_guide, loose_guide])
def test_without_a_threshold_the_answer_is_the_retrained_posterior(objective, make, caplog):
    guide, now = make()
    minimise(objective(regression, guide, ERASED, threshold=0))
    assert share_left(now()) < 0.03
    assert not caplog.records


def test_an_old_posterior_that_moved_with_the_new_would_be_noticed(monkeypatch):
    monkeypatch.setattr(pyro_programs, "_swapped", lambda *_: nullcontext())
    guide, now = auto_guide()
    minimise(EUBOLoss(regression, guide, ERASED, threshold=0))
    assert share_left(now()) > 1


@both
def test_a_positive_parameter_reaches_its_conjugate_answer(objective):
    counts = torch.tensor([4.0, 6.0, 3.0])

    def model(counts):
        rate = pyro.sample("rate", dist.Gamma(1.0, 1.0))
        with pyro.plate("rows", len(counts)):
            pyro.sample("counts", dist.Poisson(rate), obs=counts)

    log_mean, log_rate = (torch.tensor(math.log(each), requires_grad=True) for each in (2, 30))

    def now():
        return dist.Gamma((log_mean + log_rate).exp(), log_rate.exp())

    old, retrained = dist.Gamma(60.0, 30.0), dist.Gamma(60 - counts.sum(), 27.0)
    minimise(objective(model, lambda _: pyro.sample("rate", now()), (counts,), threshold=0))
    assert kl_divergence(retrained, now()) < 0.03 * kl_divergence(retrained, old)


def test_the_threshold_is_on_the_unconstrained_density_however_the_guide_is_written():
    def model(y):
        pyro.sample("y", dist.Normal(0, pyro.sample("noise", dist.HalfNormal(1.0))), obs=y)

    rows, mean = (torch.tensor(1.0),), torch.zeros((), requires_grad=True)
    automatic = autoguide.AutoNormal(model, init_scale=2.0)
    automatic(*rows)
    for guide in (automatic, lambda _: pyro.sample("noise", dist.LogNormal(mean, 2.0))):
        loss = EUBOLoss(model, guide, rows, threshold=math.exp(-1 / 2))  # One standard deviation.
        assert loss.mass == pytest.approx(0.683, abs=0.02)


def test_the_peak_is_found_where_no_draw_comes_near_it():
    def model(y):
        weights = pyro.sample("weights", dist.Normal(torch.zeros(100), 1).to_event(1))
        pyro.sample("y", dist.Normal(weights.sum(), 1), obs=y)

    guide, rows = autoguide.AutoDiagonalNormal(model), (torch.tensor(1.0),)
    guide(*rows)
    loss = EUBOLoss(model, guide, rows, threshold=math.exp(-99.33 / 2))  # The median of chi-square.
    assert loss.mass == pytest.approx(0.5, abs=0.03)


@both
def test_the_trainers_objectives_give_the_same_posterior(objective):
    threshold = 0.2

    def erased(weights):
        return dist.Normal(weights @ ERASED[0].double().T, 1).log_prob(ERASED[1]).sum(1)

    old = Gaussian(OLD.mean.double(), OLD.precision_matrix.double(), False)
    fast = objectives.Objectives(Posterior(old, {}), old, np.random.default_rng(0))
    if objective is EUBOLoss:
        new = fast.eubo(erased, math.log(threshold))[0].gaussian
    else:
        new = fast.reverse_kl(erased(fast.pool), math.log(threshold))[0].gaussian
    theirs = dist.MultivariateNormal(new.mean.float(), None, new.precision.float())

    guide, now = auto_guide()
    minimise(objective(regression, guide, ERASED, threshold=threshold), steps=80)
    unthresholded = min(kl_divergence(theirs, each) for each in (OLD, RETRAINED))
    assert kl_divergence(theirs, now()) < unthresholded / 5


def value_of(model, guide, erased=ERASED, **how):
    torch.manual_seed(0)
    return EUBOLoss(model, guide, erased, threshold=0, pool=8, **how)().item()


def test_each_row_counts_once_in_a_plate_that_stands_for_all_of_them(monkeypatch):
    guide, batch = loose_guide()[0], {"x": X[:6], "y": Y[:6], "size": 60, "subsample": range(6)}
    assert value_of(regression, guide, batch) == pytest.approx(value_of(regression, guide))
    monkeypatch.setattr(pyro_programs, "_own_scale", lambda site: site["scale"] * torch.ones(6))
    assert value_of(regression, guide, batch) == pytest.approx(10 * value_of(regression, guide))


def test_masks_and_row_weights_are_heeded():
    guide, is_erased = loose_guide()[0], torch.arange(60) < 6
    plain = value_of(regression, guide)

    def weighted(x, y, handler):
        weights = pyro.sample("weights", dist.Normal(torch.zeros(2), 1).to_event(1))
        with pyro.plate("rows", len(x)), handler:
            pyro.sample("y", dist.Normal(x @ weights, 1), obs=y)

    masked, doubled = pyro.poutine.mask(mask=is_erased), pyro.poutine.scale(scale=torch.ones(6) * 2)
    assert value_of(weighted, guide, (X, Y, masked)) == pytest.approx(plain)
    assert value_of(weighted, guide, (*ERASED, doubled)) == pytest.approx(2 * plain)
    with pytest.raises(UserError, match="scaled by 10"):
        value_of(weighted, guide, (*ERASED, pyro.poutine.scale(scale=10)))


def test_one_scalar_may_be_the_target_of_every_row_even_under_torchs_own_distribution():
    def votes(x, won):
        weights = pyro.sample("weights", dist.Normal(torch.zeros(2), 1).to_event(1))
        with pyro.plate("rows", len(x)):
            pyro.sample("won", torch.distributions.Bernoulli(logits=x @ weights), obs=won)

    guide = loose_guide()[0]
    scalar, column = (value_of(votes, guide, (X[:6], torch.ones(each))) for each in ((), 6))
    assert scalar == column


def test_a_factor_outside_a_plate_must_be_ruled_in_or_out():
    def penalised(x, y):
        regression(x, y)
        pyro.factor("penalty", torch.tensor(-5.0))

    guide = loose_guide()[0]
    with pytest.raises(UserError, match="may be a prior"):
        value_of(penalised, guide)
    assert value_of(penalised, guide, sites=["y"]) == value_of(regression, guide)
    with pytest.raises(UserError, match="observed sites"):
        value_of(penalised, guide, sites=["weights"])


def test_an_observation_apart_from_the_rows_must_be_ruled_in_or_out():
    def pinned(x, y):
        weights = pyro.sample("weights", dist.Normal(torch.zeros(2), 1).to_event(1))
        pyro.sample("sum_to_zero", dist.Normal(weights.sum(), 0.1), obs=torch.tensor(0.0))
        for row in pyro.plate("rows", len(x)):
            pyro.sample(f"y{row}", dist.Normal(x[row] @ weights, 1), obs=y[row])

    guide, rows = loose_guide()[0], [f"y{row}" for row in range(6)]
    with pytest.raises(UserError, match="may be a prior"):
        value_of(pinned, guide)
    plain = pytest.approx(value_of(regression, guide))
    assert value_of(pinned, guide, sites=rows) == plain
    assert value_of(pyro.poutine.block(pinned, hide=["sum_to_zero"]), guide) == plain


@both
def test_a_target_outside_the_support_is_refused_at_once(objective, caplog):
    def classifier(x, y):
        weights = pyro.sample("weights", dist.Normal(torch.zeros(2), 1).to_event(1))
        pyro.sample("y", dist.Bernoulli(logits=x @ weights).to_event(1), obs=y)

    with pyro.validation_enabled(), pytest.raises(ValueError, match="within the support"):
        objective(classifier, loose_guide()[0], (X[:2], torch.tensor([1.0, -1.0])), threshold=0)
    with pyro.validation_enabled(False), pytest.raises(UserError, match="not finite"):
        objective(regression, loose_guide()[0], (X[:2], Y[:2] * math.nan), threshold=0)
    assert not caplog.records


def test_a_threshold_that_would_erase_little_gets_a_warning_with_a_better_one(caplog):
    EUBOLoss(regression, loose_guide()[0], ERASED, threshold=0.9)
    advised = float(caplog.text.split("threshold=")[-1].split()[0])
    caplog.clear()
    loss = EUBOLoss(regression, loose_guide()[0], ERASED, threshold=advised)
    assert loss.mass == pytest.approx(0.9, abs=0.02)
    assert not caplog.records


def test_reverse_kl_warns_when_a_few_draws_carry_all_the_weight(caplog):
    ReverseKLLoss(regression, loose_guide()[0], (X[:6], Y[:6] + 30), threshold=0)()
    assert "draws still count" in caplog.text


def test_a_copy_of_a_guide_is_not_unlearned_through_the_original():
    guide, now = auto_guide()
    with pytest.raises(UserError, match="another fit's"):
        EUBOLoss(regression, copy.deepcopy(guide), ERASED, threshold=0)

    loss = EUBOLoss(regression, guide, ERASED, threshold=0)  # The way to try a second threshold.
    fitted = copy.deepcopy(loss.state_dict())
    minimise(loss, steps=5)
    loss.load_state_dict(fitted)
    assert share_left(now()) == pytest.approx(1, abs=1e-3)


def test_a_model_that_branches_is_run_one_draw_at_a_time(caplog):
    def branching(x, y):
        weights = pyro.sample("weights", dist.Normal(torch.zeros(2), 1).to_event(1))
        pyro.sample("y", dist.Normal(x @ weights if weights[0] > -9 else 0, 1).to_event(1), obs=y)

    guide, now = loose_guide()
    minimise(EUBOLoss(branching, guide, ERASED, threshold=0, draws=8, pool=8), steps=25)
    assert share_left(now()) < 0.2
    assert "one at a time" in caplog.text


def test_a_guide_that_mixes_its_draws_in_a_plate_is_not_run_in_one(caplog):
    def model(y):
        first, second = (pyro.sample(name, dist.Normal(0.0, 1.0)) for name in "ab")
        pyro.sample("y", dist.Normal(first + second, 1), obs=y)

    def guide(_):
        pyro.sample("b", dist.Normal(pyro.sample("a", dist.Normal(mean, 1)).sum(), 1))

    mean = torch.ones((), requires_grad=True)
    value_of(model, guide, (torch.tensor(1.0),), draws=2)
    assert "one at a time" in caplog.text


@both
@pytest.mark.parametrize(
    ("kind", "is_local"),
    [
        ("AutoNormal", True),
        ("AutoLowRankMultivariateNormal", True),
        ("AutoIAFNormal", False),
        ("AutoNormalMessenger", False),
    ],
)
def test_only_the_guide_gets_gradients_in_a_hierarchical_model(objective, kind, is_local):
    def model(group, y):
        shares = pyro.sample("shares", dist.Dirichlet(torch.ones(3)))
        with pyro.plate("groups", 3):
            means = pyro.sample("means", dist.Normal(0.0, 1.0))
        with pyro.plate("rows", len(y)):
            pyro.sample("group", dist.Categorical(shares), obs=group)
            pyro.sample("y", dist.Normal(means[group], noise), obs=y)

    noise, rows = torch.ones((), requires_grad=True), (torch.tensor([0, 2]), torch.ones(2))
    with pyro.settings.context(module_local_params=is_local):
        (guide := getattr(autoguide, kind)(model))(*rows)
        loss = objective(model, guide, rows, threshold=0, draws=8, pool=32)
        loss().backward()
        torch.optim.Adam(loss.parameters(), 0.1).step()
        torch.testing.assert_close(loss._programs.old_log_density(loss._pool), loss._pool_density)
        assert not loss._programs.log_density(loss._pool).allclose(loss._pool_density)
    assert set(loss.parameters()) == set(guide.parameters())
    assert all(each.grad.isfinite().all() and each.grad.any() for each in guide.parameters())
    assert noise.grad is None


def test_another_fit_in_the_global_store_neither_moves_nor_is_moved():
    guide, now = auto_guide()
    loss = EUBOLoss(regression, guide, ERASED, threshold=0)
    pyro.clear_param_store()
    autoguide.AutoMultivariateNormal(regression)(X, Y)
    theirs = {name: each.clone() for name, each in pyro.get_param_store().items()}
    minimise(loss)
    assert share_left(now()) < 0.03
    torch.testing.assert_close(dict(pyro.get_param_store().items()), theirs)
    with pytest.raises(UserError, match="another fit's"):
        EUBOLoss(regression, guide, ERASED, threshold=0)


def test_a_guide_whose_store_was_cleared_is_refused():
    guide, _ = stored_guide()
    pyro.clear_param_store()
    with pytest.raises(UserError, match="fit it first"):
        value_of(regression, guide)
    assert not len(pyro.get_param_store())


def as_a_factor(x, y):
    weights = pyro.sample("weights", OLD)
    with pyro.plate("rows", len(x)):
        pyro.factor("y", -((x * weights).sum(-1) - y).square())


def with_a_soft_prior(x, y):
    as_a_factor(x, y)
    with pyro.plate("features", 2):
        pyro.factor("soft", torch.zeros(2))


def with_local_latents(x, y):
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Normal(pyro.sample("own", dist.Normal(0.0, 1.0)), 1), obs=y)


def point_estimate():
    (guide := autoguide.AutoDelta(regression))(X, Y)
    return guide


def shifted_noise(*_):
    noise = pyro.sample("noise", dist.Normal(torch.zeros(2), 1).to_event(1))
    pyro.sample("weights", dist.Delta(noise + torch.ones(2, requires_grad=True), event_dim=1))


def coins(*_):
    pyro.sample("weights", dist.Bernoulli(torch.full([2], 0.5)).to_event(1))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda: {"threshold": 1}, "below 1"),
        (lambda: {"threshold": math.nan}, "below 1"),
        (lambda: {"draws": 0}, "whole number"),
        (lambda: {"erased": X}, "as a tuple"),
        (lambda: {"erased": (X, None)}, "observes nothing"),
        (lambda: {"erased": {"x": X[:6], "y": Y[:6], "size": 60, "subsample_size": 6}}, "random"),
        (lambda: {"erased": (X[:6], Y[:6, None])}, "count more than once"),
        (lambda: {"erased": {"x": X[:1], "y": Y[:1], "size": 60}}, "count more than once"),
        (lambda: {"model": as_a_factor, "erased": (X[:6], Y[:6, None])}, "count more than once"),
        (lambda: {"model": with_a_soft_prior}, "may be a prior"),
        (lambda: {"model": with_local_latents}, "for each row"),
        (lambda: {"guide": autoguide.AutoNormal(regression)}, "fit it first"),
        (lambda: {"guide": autoguide.AutoNormalMessenger(regression)}, "fit it first"),
        (lambda: {"guide": point_estimate()}, "point estimate"),
        (lambda: {"guide": shifted_noise}, "from its parameters"),
        (lambda: {"guide": coins}, "not continuous"),
        (lambda: {"guide": lambda *_: None}, "does not sample"),
        (lambda: {"guide": lambda *_: pyro.sample("weights", OLD)}, "no parameter"),
    ],
)
def test_what_would_give_a_wrong_answer_is_refused(change, message):
    sound = {"model": regression, "guide": loose_guide()[0], "erased": ERASED, "threshold": 0.1}
    with pytest.raises(UserError, match=message):
        EUBOLoss(**sound | change())


def test_the_example_comes_near_to_retraining(capsys):
    with pyro.settings.context(module_local_params=False):
        runpy.run_path(str(ROOT / "examples" / "own_pyro_model.py"))
    lines = capsys.readouterr().out.splitlines()
    nothing, eubo, reverse_kl = (float(line.split()[-1]) for line in lines)
    assert max(eubo, reverse_kl) < nothing / 10
