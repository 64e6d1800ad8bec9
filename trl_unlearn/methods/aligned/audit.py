"""Checks an aligned run against training from nothing, which reuses nothing that it has stored."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from typing import Any

from trl_unlearn.configs.aligned import AlignedConfig
from trl_unlearn.core.errors import UserError
from trl_unlearn.core.state import State
from trl_unlearn.methods.aligned.calibration import Calibration, calibrate
from trl_unlearn.methods.aligned.unlearn import AlignedRevision
from trl_unlearn.methods.base import Finding, StoredRun
from trl_unlearn.methods.rl.retraining_audit import largest_difference, retraining_result, verdict
from trl_unlearn.store.opening import read_model


def audit_exactness(run: StoredRun[AlignedConfig]) -> tuple[State, Finding]:
    """Survey the simulator, fit the gap and train each seed again, and compare the results."""
    runs = []
    for seed in run.seeds():
        own = seed.folder
        if not own.read_summary().get("finished") or not own.checkpoint.exists():
            raise UserError(f"{own.path} is unfinished, or has no private/ folder")
        with ExitStack() as cleanup:
            cleanup.enter_context(own.locked())
            revision = AlignedRevision(*seed.contexts(cleanup))
            fresh = calibrate(task := revision.task, revision.seed)
            models = read_model(own), revision.train(task, fresh).model
            gap = largest_difference(*(each["weights"] for each in models))
            runs.append(
                {
                    "seed": revision.seed,
                    "same_gap": fresh.gap.equals(Calibration.load(task, own).gap),
                    "equals_retraining": gap == 0,
                    "largest_difference": gap,
                    "refuted": gap != 0 and revision.is_repeatable,
                }
            )
    return retraining_result(runs)


def report(result: Mapping[str, Any]) -> Iterator[str]:
    for each in result["runs"]:
        yield verdict(each)
        yield f"  The gap, fitted from nothing, is {'the same' if each['same_gap'] else 'another'}."
