"""The data sets of the Bayesian benchmarks, and the rows that are erased from them."""

import functools
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from common import config_of

from trl_unlearn.bayes.unlearning import Unlearner
from trl_unlearn.configs.bayes import BayesConfig
from trl_unlearn.core.table import Table, plain_table, sample_of
from trl_unlearn.methods.bayes.data import RowReader
from trl_unlearn.methods.bayes.specs import plan
from trl_unlearn.methods.user_objects import UserObjects

CPU = torch.device("cpu")
# Site removal's caution was set on the erased sets 0 to 199.
SEEDS = range(1000, 1010)
KINDS = ("random", "clustered")
BANKNOTE, FLIGHTS = "banknote/banknote.csv", "nyc_flight_delays/flights.csv.gz"

PAPER_MOONS = {
    "data": {"standardise": False, "generate": {"rows": 100}},
    "kernel": {"variance": 4.7432, "lengthscale": [2.4232**-0.5, 1.8230**-0.5]},
    "kernel.points": [[x, y] for x in np.linspace(-1, 2, 5).tolist() for y in (-0.6, 0, 0.5, 1.1)],
}
PAPER_BANKNOTE = {"data.standardise": False, "model.prior_scale": 100}


@dataclass(frozen=True)
class Case:
    unlearner: Unlearner
    table: Table
    erased_rows: int

    @functools.cached_property
    def full(self):
        return self.unlearner.train(self.table)

    def marks(self, kind, seed, count=None):
        """Mark the rows to erase, by whole voters if any. A cluster is the rows nearest to one."""
        rng, table, count = np.random.default_rng(seed), self.table, count or self.erased_rows
        inputs = np.stack(list(table.columns.values()), 1)
        scaled = (inputs - inputs.mean(0)) / inputs.std(0)
        if kind == "random":
            distance = rng.random(len(table))
        elif kind == "rightmost":
            distance = -scaled[:, 0]
        else:
            apart = np.linalg.norm(scaled - scaled[rng.integers(len(scaled))], axis=1)
            distance = apart[table.index].min(1)
        if table.is_named:
            _, owners = np.unique(table.users, return_inverse=True)
            own = np.bincount(owners, distance) / np.bincount(owners)
            distance = (rng.random(len(own)) if kind == "random" else own)[owners]
            return distance <= np.sort(distance)[count - 1]
        return np.argsort(np.argsort(distance, kind="stable")) < count

    def split(self, kind, seed, count=None):
        marks = self.marks(kind, seed, count)
        return self.table.take(marks), self.table.take(~marks)


def _case(erased_rows, config, *overrides, change=lambda table: table):
    settings = config_of(BayesConfig, config, *overrides)
    source = RowReader(settings, CPU, None)
    table = source.ready(change(source.split("train")))
    return Case(plan(settings, UserObjects(), CPU), table, erased_rows)


def _some_flights(table):
    return sample_of(table, 3000, 0)


def _early_on_time_or_late(table):
    table = _some_flights(table)
    return plain_table(table.columns, np.digitize(table.target, [-10, 15]).astype(float))


@functools.cache
def case(name, data, posterior="full"):
    def file(path, target):
        return {"data.path": str(Path(data, path)), "data.target": target}

    notes, flights = file(BANKNOTE, "class"), file(FLIGHTS, "arr_delay")
    votes = {
        "data.path": str(next(Path(data, "ukpconvarg1").glob("train*"))),
        "data.user_column": "annotator_id",
        "reward.backbone": "sentence-transformers/all-MiniLM-L6-v2",
    }

    def make(*arguments, **options):
        return functools.partial(_case, *arguments, **options)

    cases = {
        "moons": make(20, "bayes_gp", PAPER_MOONS),
        "banknote": make(412, "bayes_logistic", notes, PAPER_BANKNOTE),
        "moons, bayes_gp": make(80, "bayes_gp"),
        "moons, last layer": make(
            80, "bayes_logistic", "data.generate.shape=moons", "network.hidden=[32,16]"
        ),
        "banknote, bayes_logistic": make(412, "bayes_logistic", notes),
        "banknote, bayes_gp": make(412, "bayes_gp", notes),
        "flights, softmax": make(600, "bayes_logistic", flights, change=_early_on_time_or_late),
        "flights, bayes_gp": make(600, "bayes_gp", flights, change=_some_flights),
        "votes, reward head": make(4800, "bayes_reward", votes),
    }
    return cases[name]({"model.posterior": posterior})


def divergences(model, retrained, *tables):
    return [model.divergence_from(retrained, rows) for rows in tables]
