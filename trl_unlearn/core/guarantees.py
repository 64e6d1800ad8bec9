"""A model's privacy guarantee, how several add up, and what a card says of them."""

import decimal
import math
from collections.abc import Sequence
from typing import Literal

from pydantic import BaseModel, Field

from trl_unlearn.core.state import State

SECRETS = {
    "user": "whether one person's votes were used",
    "pair": "whether one particular vote was used",
    "label": "which of its two responses one particular vote chose",
}


class Guarantee(BaseModel, allow_inf_nan=False):
    """What holds for one model. The totals also count the earlier fits that deletions replaced.

    With `count_is_public`, it holds only against someone who knows how many units there are.
    """

    unit: Literal["user", "pair", "label"]
    epsilon: float = Field(ge=0)
    delta: float = Field(ge=0)
    total_epsilon: float = Field(ge=0)
    total_delta: float = Field(ge=0)
    count_is_public: bool = False


def guarantee_of(stated: State | None, refits: State | None) -> Guarantee | None:
    """Read a model's statement, with the total over its run's fits. None is not private."""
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
    """Add up the guarantees of models that were each trained on from the next.

    Nothing holds if one is not private, or if they protect different things.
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


def with_backbones(stated: State, behind: Sequence[Guarantee | None]) -> State:
    """Add to a run's statement what holds once the runs behind its backbone are counted."""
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
    """Bound the chance of telling two neighbouring data sets apart, from even odds."""
    return min(1.0, (1 + delta * math.exp(-epsilon)) / (1 + math.exp(-epsilon)))


def budget(epsilon: float, delta: float) -> str:
    """Write both numbers, rounded up, since less would not be true."""
    ceiling = decimal.Context(4, decimal.ROUND_CEILING)
    shown = (float(ceiling.create_decimal(f"{each:.12g}")) for each in (epsilon, delta))
    return "**ε = {:g}** and **δ = {:g}**".format(*shown)


def in_plain_words(held: Guarantee) -> str:
    """Say what a guarantee means, for a reader who is no engineer."""
    secret = SECRETS[held.unit]
    if held.count_is_public and held.unit != "label":
        giver = "one person" if held.unit == "user" else "one particular vote"
        secret = f"which of two things {giver} said"
        # To change what a unit gave is to empty its place and fill it again.
        wider = 1 + math.exp(min(held.epsilon, 50))
        chance = best_guess(2 * held.epsilon, wider * held.delta)
    else:
        chance = best_guess(held.epsilon, held.delta)
    text = f"In plain words: suppose that someone has this model and must guess {secret}. "
    if (right := math.ceil(100 * chance)) < 100:
        text += (
            f"Even if they know all the other votes, they are right at most {right} times in 100, "
            "where tossing a coin is right 50 times."
        )
    else:
        text += "This ε is so large that they could be right almost every time."
    if held.count_is_public and held.unit != "label":
        text += " It is not proved to hide who took part."
    return text + warning_for(held)


def warning_for(held: Guarantee) -> str:
    """Say that a guarantee for single votes is none for those who gave them."""
    if held.unit == "user":
        return ""
    text = (
        " **People are not protected at this ε**, only single votes: the model may reveal the "
        "taste of someone who gave many."
    )
    return text + " Nor are the responses hidden." * (held.unit == "label")
