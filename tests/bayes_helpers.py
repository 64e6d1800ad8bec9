"""Small tables about people, and short Bayesian runs on them."""

import numpy as np
import torch
from forgetting_helpers import write_csv
from helpers import contents
from torch import nn

import trl_unlearn

MARKED, HER_INCOME, HER_TOWN, HER_CLASS = "zelda@example.org", 71234.625, "Ulthar", "platinum"
FIXED_GP = {
    "model": {"kind": "gp", "noise": 0.5},
    "data.standardise": False,
    "kernel": {"variance": 2, "lengthscale": 1.5, "points": [[-1, 0], [0, 1], [1, 0], [0, -1]]},
}


def people(count=90, seed=0):
    """Three rows each. The marked person has a town and a tier that no one else has."""
    rng, rows = np.random.default_rng(seed), []
    for at in range(count):
        a, b = rng.standard_normal(2).round(4).tolist()
        is_marked = at // 3 == 4
        rows.append(
            {
                "user_id": MARKED if is_marked else f"p{at // 3}",
                "a": a,
                "b": b,
                "income": HER_INCOME if is_marked else round(rng.normal(5e4, 1e4), 2),
                "town": HER_TOWN if is_marked else ["Leeds", "York"][at % 2],
                "bought": "yes" if 2 * a - b + rng.logistic() > 0 else "no",
                "tier": HER_CLASS
                if is_marked
                else ["low", "mid", "top"][int(np.digitize(a, [-0.5, 0.5]))],
                "spent": round(np.sin(2 * a) + b + rng.normal(0, 0.3), 4),
            }
        )
    return rows


def table_config(folder, target="bought", features=("a", "b"), rows=None, name="people.csv"):
    rows = rows or people()
    ignored = [each for each in rows[0] if each not in (*features, target, "user_id")]
    data = {"path": write_csv(folder / name, rows), "target": target, "ignore": ignored}
    return {"method": "bayes", "device": "cpu", "data": data}


PROBES = np.random.default_rng(1).standard_normal((40, 2))


def gap(run, other, probes=PROBES, **user_objects):
    ours, theirs = (
        trl_unlearn.load(each, **user_objects).predict(probes, return_std=True)
        for each in (run, other)
    )
    return np.abs(np.subtract(ours, theirs)).max()


def traces(run):
    """Which of the marked person's id and values the folder holds, in any of their forms."""
    forms = np.float64(HER_INCOME).tobytes(), np.float32(HER_INCOME).tobytes(), b"71234.6"
    needles = {name: [name.lower().encode()] for name in (MARKED, HER_TOWN, HER_CLASS)}
    files = [form for held in contents(run).values() for form in (held, held.lower())]
    return {
        name
        for name, own in (needles | {"income": forms}).items()
        if any(needle in held for needle in own for held in files)
    }


class Frozen(nn.Module):
    def __init__(self, input_shape, outputs):
        super().__init__()
        self.layer, self.dropout = nn.Linear(input_shape[0], outputs), nn.Dropout()

    def forward(self, rows):
        return self.dropout(torch.tanh(self.layer(rows)))
