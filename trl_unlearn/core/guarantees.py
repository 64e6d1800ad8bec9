"""Differential privacy guarantees: reading them, composing them, and wording them for a card."""

import decimal
import math
from collections.abc import Sequence
from typing import Any, Literal

from pydantic import BaseModel, Field

State = dict[str, Any]  # Not from core.state, which would load torch before `--help`.

SECRETS = {
    "user": "whether one person's data was used",
    "pair": "whether one particular vote was used",
    "label": "which of its two responses one particular vote chose",
}


class Guarantee(BaseModel, allow_inf_nan=False):
    """One model's (epsilon, delta) guarantee. The totals include fits that deletions replaced.

    With `count_is_public`, it assumes that the number of units is public, and does not hide it.
    """

    unit: Literal["user", "pair", "label"]
    epsilon: float = Field(ge=0)
    delta: float = Field(ge=0)
    total_epsilon: float = Field(ge=0)
    total_delta: float = Field(ge=0)
    count_is_public: bool = False


def guarantee_of(stated: State | None, refits: State | None) -> Guarantee | None:
    """Build a guarantee from a privacy statement and its run's totals. None if not private."""
    if not stated or stated["epsilon"] is None:
        return None
    return Guarantee(
        unit=stated["unit"],
        epsilon=stated["epsilon"],
        delta=stated["delta"],
        total_epsilon=refits["total_epsilon"] if refits else stated["epsilon"],
        total_delta=refits["total_delta"] if refits else stated["delta"],
        count_is_public=stated.get("count_is_public", False),
    )


def composed(chain: Sequence[Guarantee | None]) -> Guarantee | None:
    """Sum the guarantees of a chain of models, each fine-tuned from the next.

    Return None if any is not private, or if they protect different units.
    """
    stated = [each for each in chain if each]
    if len(stated) < len(chain) or len({each.unit for each in stated}) != 1:
        return None
    return Guarantee(
        unit=stated[0].unit,
        epsilon=math.fsum(each.epsilon for each in stated),
        delta=math.fsum(each.delta for each in stated),
        total_epsilon=math.fsum(each.total_epsilon for each in stated),
        total_delta=math.fsum(each.total_delta for each in stated),
        count_is_public=any(each.count_is_public for each in stated),
    )


def for_each_person(chain: Sequence[Guarantee | None]) -> Guarantee | None:
    """Return a chain's guarantee if it hides who took part, and so certifies an erasure."""
    whole = composed(chain)
    return whole if whole and whole.unit == "user" and not whole.count_is_public else None


def with_backbones(stated: State, behind: Sequence[Guarantee | None]) -> State:
    """Add to a run's privacy statement its composition with the runs that trained its backbone."""
    if not behind:
        return stated
    whole = composed([guarantee_of(stated, None), *behind])
    if whole:
        scope = "with_backbones adds the runs behind its backbone"
        gap = "whatever the first backbone learned before any of these runs"
    else:
        scope = "it is only for those who are not in its backbone's data"
        gap = "anyone in its backbone's data, for whom no privacy is claimed"
    others = [each for each in stated["not_covered"] if "backbone" not in each]
    return {
        "scope": f"epsilon is this run's alone: {scope}",
        **stated,
        "backbones": [each and each.model_dump() for each in behind],
        "with_backbones": whole and whole.model_dump(include={"unit", "epsilon", "delta"}),
        "not_covered": [*others, gap],
    }


def best_guess(epsilon: float, delta: float) -> float:
    """Bound an attacker's chance of telling two neighbouring data sets apart, from even odds."""
    return min(1.0, (1 + delta * math.exp(-epsilon)) / (1 + math.exp(-epsilon)))


def _rounded_up(*numbers: float) -> list[float]:
    ceiling = decimal.Context(4, decimal.ROUND_CEILING)
    return [float(ceiling.create_decimal(f"{each:.12g}")) for each in numbers]


def budget(epsilon: float, delta: float) -> str:
    """Format epsilon and delta in Markdown, rounded up so that the claim stays true."""
    return "**ε = {:g}** and **δ = {:g}**".format(*_rounded_up(epsilon, delta))


def plain_budget(epsilon: float, delta: float) -> str:
    return "epsilon {:g} and delta {:g}".format(*_rounded_up(epsilon, delta))


def in_plain_words(guarantee: Guarantee) -> str:
    """Explain a guarantee to a reader who is not an engineer."""
    secret = SECRETS[guarantee.unit]
    if guarantee.count_is_public and guarantee.unit != "label":
        giver = "one person" if guarantee.unit == "user" else "one particular vote"
        secret = f"which of two things {giver} said"
        # Replacing a unit's data is a removal and an addition: group privacy of size 2.
        wider = 1 + math.exp(min(guarantee.epsilon, 50))
        chance = best_guess(2 * guarantee.epsilon, wider * guarantee.delta)
    else:
        chance = best_guess(guarantee.epsilon, guarantee.delta)
    text = f"In plain words: suppose that someone has this model and must guess {secret}. "
    if (right := math.ceil(100 * chance)) < 100:
        text += (
            f"Even if they know all the other data, they are right at most {right} times in 100, "
            "where tossing a coin is right 50 times."
        )
    else:
        text += "This ε is so large that they could be right almost every time."
    if guarantee.count_is_public and guarantee.unit != "label":
        text += " It is not proved to hide who took part."
    return text + warning_for(guarantee)


def warning_for(guarantee: Guarantee) -> str:
    """Return the warning that a per-vote guarantee does not protect people, if it applies."""
    if guarantee.unit == "user":
        return ""
    text = (
        " **People are not protected at this ε**, only single votes: the model may reveal the "
        "taste of someone who gave many."
    )
    return text + " Nor are the responses hidden." * (guarantee.unit == "label")
