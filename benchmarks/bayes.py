"""How close each way of forgetting brings a Bayesian model to retraining.

python benchmarks/bayes.py DATA [paper | two_modes | repair | alone | sequence]...

DATA has banknote, nyc_flight_delays and ukpconvarg1. A ratio is a mean predictive KL from the
retrained model over that of doing nothing, so 1 is no gain.
"""

import functools
import math
import sys
from dataclasses import replace

import numpy as np
import torch
from bayes_cases import KINDS, SEEDS, case, divergences
from common import kept, print_table, run_parts

from trl_unlearn.bayes.guides import Guide, Posterior, mirrored_noise
from trl_unlearn.bayes.objectives import Objectives
from trl_unlearn.bayes.removal import CollapseError
from trl_unlearn.bayes.thresholds import TOLERATED, Search
from trl_unlearn.ops.gaussians import Gaussian
from trl_unlearn.ops.schedules import cosine

POSTERIORS = ("diagonal", "full", "flow")
OBJECTIVES = ("eubo", "reverse_kl")
LAMBDAS = (0.1, 1e-3, 1e-5, 1e-9, 0)
# Flows are slow, so they get fewer lambdas, and fewer sequences of requests.
FLOW_LAMBDAS, FLOW_SEQUENCES = (1e-3, 1e-9, 0), 1
OTHERS = (
    "moons, bayes_gp",
    "moons, last layer",
    "banknote, bayes_logistic",
    "banknote, bayes_gp",
    "flights, softmax",
    "flights, bayes_gp",
    "votes, reward head",
)


def spread(values):
    return f"{np.median(values):.2g} ({np.max(values):.2g})"


def each_set(measure, name, data, posterior, seeds=SEEDS):
    def one(kind, seed):
        key = f"bayes-{measure.__name__}-{name}-{posterior}-{kind}-{seed}"
        return kept(key, lambda: measure(case(name, data, posterior), kind, seed))

    return {kind: [one(kind, seed) for seed in seeds] for kind in KINDS}


def objectives(own, kind, seed):
    """Measure each lambda without the guard, whether the guard passes it, and the chosen one."""
    erased, remaining = own.split(kind, seed)
    full, retrained = own.full.model, own.unlearner.train(remaining).model

    def ratio(model):
        return model.divergence_from(retrained, erased) / full.divergence_from(retrained, erased)

    estimate = own.unlearner.without(own.full, erased, None).fitted.model
    rng, design = np.random.default_rng(seed), full.frame.design(erased)
    search = Search(full.posterior, estimate.posterior, design, rng)
    found = {"nothing": full.divergence_from(retrained, erased), "sites": ratio(estimate)}
    for method in OBJECTIVES:
        for threshold in FLOW_LAMBDAS if full.posterior.flow else LAMBDAS:
            distance, outcome = search.attempt(
                method, math.log(threshold) if threshold else -math.inf
            )
            value = ratio(replace(full, posterior=outcome.posterior)) if outcome else math.inf
            found[f"{method} {threshold}"] = value
            found[f"{method} {threshold} passed"] = distance <= TOLERATED * search.nothing
        if full.posterior.flow:
            continue
        try:
            chosen = ratio(own.unlearner.without(own.full, erased, None, method).fitted.model)
        except CollapseError:
            chosen = 1.0
        found[f"{method} chosen"] = chosen
    return found


def paper(data):
    """Print the median ratios on erased rows, with the worst in brackets."""
    guarded = []
    for name in ("moons", "banknote"):
        results = [each_set(objectives, name, data, posterior) for posterior in POSTERIORS]
        columns = [each[kind] for each in results for kind in KINDS]
        header = [f"{posterior}, {kind}" for posterior in POSTERIORS for kind in KINDS]
        if name == "moons":
            header.append("full, the 20 rightmost")
            columns.append([objectives(case(name, data), "rightmost", SEEDS[0])])
        runs = [f"{method} {each}" for method in OBJECTIVES for each in (*LAMBDAS, "chosen")]
        rows = []
        for row in ("nothing", *runs, "sites"):
            found = ([each[row] for each in column if row in each] for column in columns)
            rows.append([row, *(spread(values) if values else "" for values in found)])
        print_table([name, *header], rows)
        guarded += [
            (each[run], each[f"{run} passed"])
            for column in columns
            for each in column
            for run in runs
            if f"{run} passed" in each
        ]
    ratios, passed = np.array(guarded).T
    for title, among in (
        ("over 1.1", ratios > 1.1),
        ("over 2", ratios > 2),
        ("under 0.9", ratios < 0.9),
    ):
        print(f"Of {among.sum()} ratios {title}, the guard passes {passed[among].sum():.0f}.")
    print(f"The worst that it passes is {ratios[passed > 0].max():.3g}.\n")


def _two_modes(layers, seed):
    """Unlearn where the remaining rows give equal modes at ±1.5, and the erased favour one."""
    rng, grid = np.random.default_rng(seed), torch.linspace(-6, 6, 2001).double()[:, None]

    def remaining(weights):
        return torch.logaddexp(*(-((weights[:, 0] - at) ** 2) / 0.72 for at in (-1.5, 1.5)))

    def erased(weights):
        return weights[:, 0] / 2

    wide = Gaussian(torch.zeros(1).double(), torch.full((1, 1), 0.4).double())
    guide = Guide(Posterior(wide, {}, layers), seed)
    adam = torch.optim.Adam(guide.parameters())
    for step in range(1000):
        weights, density = guide.draw(mirrored_noise(rng, 256, wide.mean))
        adam.param_groups[0]["lr"] = 0.03 * cosine(step, 1000)
        adam.zero_grad()
        (density - remaining(weights) - erased(weights)).mean().backward()
        adam.step()

    def divergence(posterior):
        truth, own = remaining(grid).log_softmax(0), Guide(posterior).log_prob(grid).log_softmax(0)
        return float((truth.exp() @ (truth - own)).detach())

    full = guide.posterior(wide)
    with torch.no_grad():
        both = Objectives(full, wide, rng)
        outcomes = both.eubo(erased, -math.inf), both.reverse_kl(erased(both.pool), -math.inf)
    return [divergence(each) for each in (full, *(outcome.posterior for outcome in outcomes))]


def two_modes(_data):
    """Print the KL from the remaining rows' true posterior, at lambda 0."""
    rows = []
    for name, layers in (("Gaussian", 0), ("flow", 1)):
        measure = functools.partial(_two_modes, layers)
        found = [
            kept(f"bayes-modes-{name}-{seed}", functools.partial(measure, seed)) for seed in SEEDS
        ]
        rows.append([name, *map(spread, np.transpose(found))])
    print_table(["posterior", "nothing", *OBJECTIVES], rows)


def with_rows(own, kind, seed):
    erased, remaining = own.split(kind, seed)
    new = own.unlearner.without(own.full, erased, remaining).fitted
    retrained, again = own.unlearner.train(remaining), own.unlearner.with_seed(1).train(remaining)
    return [each.model.divergence_from(retrained.model, erased) for each in (own.full, new, again)]


def repair(data):
    """Print repair's ratios. An erased set is met if under 0.01, or within the noise floor."""
    rows = []
    for name in ("moons", "banknote"):
        for posterior in POSTERIORS:
            for kind, found in each_set(with_rows, name, data, posterior).items():
                nothing, ours, floor = np.transpose(found)
                is_met = (ours <= nothing / 100) | (ours <= floor)
                cells = spread(ours / nothing), spread(floor / nothing), is_met.sum()
                rows.append([f"{name}, {posterior}, {kind}", *cells])
    print_table(["", "repair", "noise floor", "sets met"], rows)


def without_rows(own, kind, seed):
    erased, remaining = own.split(kind, seed)
    new = own.unlearner.without(own.full, erased, None).fitted.model
    retrained = own.unlearner.train(remaining).model
    ours, nothing = (
        divergences(each, retrained, erased, remaining) for each in (new, own.full.model)
    )
    return np.divide(ours, nothing).tolist()


def alone(data):
    cases = [(name, posterior) for name in ("moons", "banknote") for posterior in POSTERIORS]
    rows = []
    for name, posterior in cases + [(name, "full") for name in OTHERS]:
        found = each_set(without_rows, name, data, posterior)
        cells = (spread(each) for kind in KINDS for each in np.transpose(found[kind]))
        rows.append([name if name in OTHERS else f"{name}, {posterior}", *cells])
    print_table(
        ["", *(f"{kind}, {rows}" for kind in KINDS for rows in ("erased", "remaining"))], rows
    )


def in_a_row(own, kind, seed):
    """Erase twice the usual rows in 20 requests. Return the last ratios with and without rows."""
    fitted, gone = [own.full, own.full], np.zeros(len(own.table), bool)
    for request in range(1, 21):
        marks = own.marks(kind, seed, 2 * own.erased_rows * request // 20)
        erased, remaining, gone = own.table.take(marks & ~gone), own.table.take(~marks), marks
        fitted = [
            own.unlearner.without(old, erased, rows).fitted
            for old, rows in zip(fitted, (remaining, None), strict=True)
        ]
    retrained, erased = own.unlearner.train(remaining).model, own.table.take(gone)
    nothing = own.full.model.divergence_from(retrained, erased)
    return [each.model.divergence_from(retrained, erased) / nothing for each in fitted]


def sequence(data):
    cases = [(name, each) for name in ("moons", "banknote") for each in POSTERIORS]
    rows = []
    for name, posterior in [*cases, ("banknote, bayes_logistic", "full")]:
        seeds = SEEDS[:FLOW_SEQUENCES] if posterior == "flow" else SEEDS
        found = each_set(in_a_row, name, data, posterior, seeds)
        rows.append([f"{name}, {posterior}", *map(spread, np.concatenate(list(found.values())).T)])
    print_table(["", "with the rows", "without"], rows)


if __name__ == "__main__":
    torch.set_num_threads(1)
    run_parts([paper, two_modes, repair, alone, sequence], sys.argv[2:], sys.argv[1])
