"""Compares an agent with one that is trained again from nothing, and words the result."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import numpy as np

from trl_unlearn.core.errors import UserError
from trl_unlearn.core.state import State, flattened
from trl_unlearn.methods.base import Context, Finding, StoredRun
from trl_unlearn.store.run_folder import RunFolder


def largest_difference(saved: State, retrained: State) -> float | None:
    """Return the largest gap between weights, or None if shapes differ or it is not finite."""
    first, second = flattened(saved), flattened(retrained)
    if first.keys() != second.keys() or any(first[key].shape != second[key].shape for key in first):
        return None
    pairs = ((first[key].cpu().double(), second[key].cpu().double()) for key in first)
    gaps = [float((ours - theirs).abs().max()) for ours, theirs in pairs]
    return max(gaps) if np.isfinite(gaps).all() else None


def audit_each_seed(
    run: StoredRun[Any], audit_seed: Callable[[Context[Any], RunFolder], State]
) -> tuple[State, Finding]:
    """Audit each finished seed under its lock, and return all the figures and the verdict."""
    runs = []
    for seed in run.seeds():
        own = seed.folder
        if not own.read_summary().get("finished") or not own.checkpoint.exists():
            raise UserError(f"{own.path} is unfinished, or has no private/ folder")
        with ExitStack() as cleanup:
            cleanup.enter_context(own.locked())
            (context,) = seed.contexts(cleanup)
            runs.append({"seed": seed.config.seed} | audit_seed(context, own))
    equal = all(each["equals_retraining"] for each in runs)
    refuted = any(each["refuted"] for each in runs)
    return {"equals_retraining": equal, "refuted": refuted, "runs": runs}, _finding(equal, refuted)


def _finding(equal: bool, refuted: bool) -> Finding:
    done = "The model was trained again from nothing, without these people"
    if equal:
        return Finding(True, f"Passed. {done}, and the two are equal bit for bit.")
    if refuted:
        return Finding(False, f"FAILED. {done}, and the two differ.")
    return Finding(
        None, f"Inconclusive. {done}. The two differ, as rounding alone could make them."
    )


def verdict(each: Mapping[str, Any]) -> str:
    """Return the line that the command line prints for one seed."""
    gap = each["largest_difference"]
    found = "DIFFERS from retraining" + (f", by up to {gap:.3g}" if gap else "")
    if each["equals_retraining"]:
        found = "equals retraining, bit for bit"
    elif not each["refuted"]:
        found = (
            "cannot be verified here: it differs from retraining, as another device, machine, "
            "version or number of threads would make it"
        )
    return f"seed {each['seed']}: the model {found}."
