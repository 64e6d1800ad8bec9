"""Migrates private reward runs that used the exact unit count and showed exact held-out metrics.

Their weights cannot be repaired, so their guarantee keeps the condition that the count is public.
Anything exported or written from now on omits the count, and whatever was derived from it.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trl_unlearn.core.state import State, load_state, save_state

# The default delta was 0.1 / count, capped at this.
MOST_DELTA = 1e-5
NEIGHBOURS = {
    "pair": "they have the same number of places, and one pair's place is empty in one of them",
    "user": "they have the same number of places, and one user's place is empty in one of them",
}
NOT_COVERED = [
    "whether someone took part: training used the exact number of units, which this claim takes "
    "to be public. Train again to hide it",
    "the exact counts and held-out metrics that the run's folder and its earlier exports showed",
    "tuning, other seeds and other runs on the same data: each spends its own epsilon",
    "whatever a backbone learned before this run",
    "the private/ folder, what `eval` prints, and how long training took",
    "warnings and errors about the data, which may name ids",
]
NOT_PEOPLE = "people: someone who gave several votes is not protected at this epsilon"


def _used_the_count(stated: Mapping[str, Any] | None) -> bool:
    if not stated or stated.get("budget") is None:
        return False
    return bool(stated.get("count_is_public", True))


def plan(fields: State) -> State:
    """Return a stored plan's fields, marked if it used the exact count."""
    return fields | {"count_is_public": _used_the_count(fields)}


def _has_delta_from_count(stated: State) -> bool:
    return bool(stated["delta"] == 0.1 / stated["units"])


def noise_tells_count(stated: State) -> bool:
    """Return whether the noise, and so the epsilon of a partial run, was derived from the count."""
    return _used_the_count(stated) and (stated["sample_rate"] < 1 or _has_delta_from_count(stated))


def public_statement(stated: State) -> State:
    """Return a privacy statement that is still true, but does not reveal the count."""
    if not _used_the_count(stated) or "units" not in stated:
        return stated
    hidden = ["units", "sample_rate"] + ["noise"] * noise_tells_count(stated)
    return {key: value for key, value in stated.items() if key not in hidden} | {
        "epsilon": stated["budget" if "noise" in hidden else "epsilon"],
        "delta": MOST_DELTA if _has_delta_from_count(stated) else stated["delta"],
        "neighbours": NEIGHBOURS.get(stated["unit"], stated["neighbours"]),
        "held_out": None,
        "count_is_public": True,
        "not_covered": [NOT_PEOPLE] * (stated["unit"] != "user") + NOT_COVERED,
    }


def public_model(model: State) -> State:
    if not _used_the_count(model.get("privacy")):
        return model
    return model | {"privacy": public_statement(model["privacy"])}


def public_summary(summary: State) -> State:
    if not _used_the_count(summary.get("privacy")):
        return summary
    return public_model(summary) | {"data": {}, "metrics": {}}


def receipt(entries: Any) -> Any:
    """Round up the deltas in a receipt's total over fits, since each may reveal a count."""
    if not isinstance(entries, dict) or not (total := entries.get("privacy")):
        return entries
    delta = total["delta"] and max(total["delta"], MOST_DELTA)
    rounded = {"delta": delta, "total_delta": total["fits"] * delta, "count_is_public": True}
    return entries | {"privacy": total | rounded}


def drop_exact_metrics(checkpoint: Path) -> None:
    """Take the last metrics out of a checkpoint, or every later summary would show them again."""
    if load_state(checkpoint, tensors=False)["format_version"] == 1:
        save_state(checkpoint, load_state(checkpoint) | {"metrics": {}, "withheld": {}})
