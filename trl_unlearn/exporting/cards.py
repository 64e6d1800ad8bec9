"""The model card: what a model is, and what is promised of it."""

import decimal
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from trl_unlearn.core.state import State
from trl_unlearn.core.version import VERSION
from trl_unlearn.exporting.markdown import code

KINDS = {
    "dqn": "DQN agent",
    "sharded": "Sharded DQN agent",
    "logged": "Sharded DQN agent, trained on logged episodes",
    "tabular": "Tabular agent",
    "kernel": "Kernel agent",
    "noisy": "Noisy UCB-VI agent",
    "mentored": "Agent that imitates a mentor",
    "hedge": "Agent that learned from a mentor by exponential weights",
    "reward": "Reward model",
    "bayes": "Bayesian model",
}
BY_SHARD = "exactly, by training their shard again without them"
IF_REPEATABLE = ". That needs an environment that plays an episode the same way again"
WAYS_TO_FORGET = {
    "sharded": BY_SHARD + IF_REPEATABLE,
    "logged": BY_SHARD,
    "noisy": "exactly in distribution, by mending its noisy counts" + IF_REPEATABLE,
    "bayes": "by taking their rows out of the posterior, exactly where the model allows it",
}
BY_RETRAINING = "only by training again without them (`--retrain`)"


@dataclass(frozen=True)
class History:
    """`built_from` has the config's keys that name other runs, and the two after it some of those.

    `is_exact` may hold despite an approximate deletion, if the run was trained again after it.
    `refits` is the privacy total over its own fits, and `paid_by` its reward model's statement.
    """

    summary: State
    receipts: Sequence[dict[str, Any]]
    refits: State | None = None
    paid_by: State | None = None
    backbone: str | None = None
    is_exact: bool = True
    env: str | None = None
    built_from: Sequence[str] = ()
    outdated: Sequence[str] = ()
    not_found: Sequence[str] = ()

    @property
    def warnings(self) -> list[str]:
        return [
            *(
                f"This model is out of date: through its {code(key)}, it still reflects someone "
                "who has been forgotten since. Rebuild it, and export it again."
                for key in self.outdated
            ),
            *(
                f"This model may be out of date: its {code(key)} was not found, and may have "
                "forgotten someone."
                for key in self.not_found
            ),
        ]


def model_card(model: State, history: History, usage: str) -> str:
    sections = {
        "Use": usage,
        "Privacy": _privacy(model.get("privacy"), history),
        "Training data in these files": _held(model),
        "Forgetting": _forgetting(model["method"], history),
        "The mentor's gate": _gate(model),
    }
    parts = [f"# {KINDS[model['method']]}", _origin(model, history)]
    parts += [f"**{warning}**" for warning in history.warnings]
    parts += [f"## {title}\n\n{text}" for title, text in sections.items() if text]
    return "\n\n".join(parts) + "\n"


def _origin(model: State, history: History) -> str:
    text = f"Its weights are from step {model['step']:,}"
    text += f" in {code(history.env)}." if history.env else "."
    if history.summary.get("finished") is False:
        text += " **Training had not finished.**"
    if model.get("correction") or "correction" in model.get("bases", ()):
        text += " It adds a correction to what it learned in a source task (RWT)."
    if history.backbone:
        text += f" It builds on {code(history.backbone)}, whose licence applies."
    if history.built_from:
        keys = ", ".join(map(code, history.built_from))
        text += f" It was built from other runs ({keys}), which have guarantees of their own."
    return f"{text} Exported by trl_unlearn {VERSION} with torch {torch.__version__}."


def _privacy(stated: State | None, history: History) -> str:
    if not stated or stated["epsilon"] is None:
        text = "This model is not differentially private. It may reveal what it was trained on."
        if (votes := history.paid_by) and votes["epsilon"] is not None:
            text += (
                " It saw the votes behind its reward model only through that model, which has "
                f"{_budget(votes['epsilon'], votes['delta'])} for each {votes['unit']}."
            )
            if last := votes["refits"]:
                total = _budget(last["total_epsilon"], last["total_delta"])
                text += f" Over all {last['fits']} fits of that model, the total is {total}."
        return text
    parts = [
        f"Differentially private for each **{stated['unit']}**, with "
        f"{_budget(stated['epsilon'], stated['delta'])}. Two data sets are neighbours if "
        f"{stated['neighbours']}. `privacy.json` has the account."
    ]
    if last := history.refits:
        parts.append(
            f"The run has been fitted {last['fits']} times: each deletion fits it again. If the "
            "earlier fits were released too, what holds for those who remain is the total: "
            f"{_budget(last['total_epsilon'], last['total_delta'])}."
        )
    listed = "\n".join(f"- {each}" for each in stated["not_covered"])
    return "\n\n".join([*parts, "Not covered:", listed])


def _budget(epsilon: float, delta: float) -> str:
    """Rounded up, since less would not be true."""
    ceiling = decimal.Context(4, decimal.ROUND_CEILING)
    shown = (float(ceiling.create_decimal(f"{each:.12g}")) for each in (epsilon, delta))
    return "**ε = {:g}** and **δ = {:g}**".format(*shown)


def _held(model: State) -> str:
    held = []
    if "gate" in model:
        held.append("every state that the gate remembers, with the mentor's action there")
    kinds = {shape["kind"] for shape in model.get("bases", {}).values()}
    if "cells" in kinds:
        held.append("the states that were visited, as the rows of a table")
    if "kernel" in kinds:
        held.append("the kernel's landmarks, which are states that were visited")
    if model["method"] == "hedge":
        held.append("votes, which show where the mentor took each action")
    if model["method"] == "noisy":
        held.append("values worked out from the counts of each state and action")
    if model.get("standardised"):
        held.append("the mean and spread of each entry of the observations")
    if frame := model.get("frame"):
        encoder = frame["encoder"]
        codes = [*encoder["columns"].values(), encoder["target"]]
        listed = [name for name, each in encoder["columns"].items() if "values" in each]
        if listed:
            held.append(f"every value in the columns {', '.join(map(code, listed))}")
        found = {
            "the inducing points, which come from training rows and may equal them": (
                "the inducing points" in frame["tuned"]
            ),
            "the names of the classes": "values" in encoder["target"],
            "each column's mean and spread": any(each.get("is_scaled") for each in codes),
        }
        held += [what for what, is_so in found.items() if is_so]
    if not held:
        return "They hold weights, and no training rows."
    items = "\n".join(f"- {each}" for each in held)
    return (
        f"**Share them only as you would share the data.** Besides weights, they hold:\n\n{items}"
    )


def _forgetting(method: str, history: History) -> str:
    count = len(history.receipts)
    inexact = sum(each["guarantee"] != "exact" for each in history.receipts)
    record = f"Deletions so far: {count}"
    if count:
        record += f", of which **{inexact} approximate**" if inexact else ", all exact"
    if inexact and history.is_exact:
        record += ". After those, it was trained again from the start"
    way = WAYS_TO_FORGET.get(method, BY_RETRAINING)
    text = f"With `trl-unlearn forget`, the run can forget a person {way}. {record}."
    if kept := history.summary.get("unlearning", {}).get("kept"):
        text += f" Learned with the erased rows, and kept: {', '.join(kept)}."
    return (
        f"{text}\n\n**Later deletions do not reach this export.** After each one, export again "
        "and replace every copy."
    )


def _gate(model: State) -> str:
    if "gate" not in model:
        return ""
    gate = model["gate"]
    substitute = " An unfamiliar action gives way to the best familiar one." * model["substitutes"]
    return (
        "Where `ask` is false, the action is one that the mentor took within a distance of "
        f"{float(gate['radius']):.4g} of the state, in the gate's own scale. It remembers "
        f"{len(gate['actions']):,} answers, and learns no more here.{substitute}\n\n"
        "That keeps the agent from harm only if you heed `ask`, the mentor is safe, an action "
        "that is safe in one state is safe within that distance, the observation shows all that "
        "matters, and the task has not changed. None of this is checked."
    )
