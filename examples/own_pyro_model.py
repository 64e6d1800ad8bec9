"""Erases rows from your own Pyro model, without the other rows, and compares with retraining.

The model is a Poisson regression of visits on age. One clinic, whose counts run high, withdraws.
"""

import pyro
import torch
from pyro import distributions
from pyro.infer import Trace_ELBO
from pyro.infer.autoguide import AutoMultivariateNormal

from trl_unlearn.nn import EUBOLoss, ReverseKLLoss

pyro.settings.set(module_local_params=True)  # Or two guides would share their parameters.
pyro.set_rng_seed(0)


def model(age, visits=None):
    base = pyro.sample("base", distributions.LogNormal(0.0, 1.0))
    slope = pyro.sample("slope", distributions.Normal(0.0, 1.0))
    with pyro.plate("rows", len(age)):
        pyro.sample("visits", distributions.Poisson(base * (slope * age).exp()), obs=visits)


def minimise(loss, parameters, lr, steps=120):
    optimiser = torch.optim.Adam(parameters, lr)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
    for _ in range(steps):
        optimiser.zero_grad()
        loss().backward()
        optimiser.step()
        schedule.step()


def fit(*rows):
    guide = AutoMultivariateNormal(model)
    elbo = Trace_ELBO(256, max_plate_nesting=1, vectorize_particles=True)(model, guide)
    elbo(*rows)  # The first call makes the guide's parameters.
    minimise(lambda: elbo(*rows), guide.parameters(), lr=0.1)
    return guide


age = torch.randn(200)
withdraws = torch.arange(200) < 15
visits = torch.poisson(2 * (0.5 * age).exp() * (1 + 0.75 * withdraws))
erased = age[withdraws], visits[withdraws]
retrained = fit(age[~withdraws], visits[~withdraws])


def report(name, guide):
    divergence = torch.distributions.kl_divergence(retrained.get_posterior(), guide.get_posterior())
    print(f"{name:14} KL from the retrained posterior: {divergence:.3f}")


guide = fit(age, visits)
report("doing nothing", guide)
before = {name: each.clone() for name, each in guide.state_dict().items()}
for objective in (EUBOLoss, ReverseKLLoss):
    guide.load_state_dict(before)
    loss = objective(model, guide, erased, threshold=1e-4)
    minimise(loss, loss.parameters(), lr=0.02)  # This updates `guide`.
    report(objective.__name__, guide)
