"""Checks an aligned run against training from nothing, which reuses nothing that it has stored."""

from collections.abc import Iterator, Mapping
from typing import Any

from trl_unlearn.configs.aligned import AlignedConfig
from trl_unlearn.core.state import State
from trl_unlearn.methods.aligned.calibration import Calibration, calibrate
from trl_unlearn.methods.aligned.unlearn import AlignedRevision
from trl_unlearn.methods.base import Context, Finding, StoredRun
from trl_unlearn.methods.rl.retraining_audit import audit_each_seed, largest_difference, verdict
from trl_unlearn.store.opening import read_model
from trl_unlearn.store.run_folder import RunFolder


def audit_exactness(run: StoredRun[AlignedConfig]) -> tuple[State, Finding]:
    """Survey the simulator, fit the gap and train each seed again, and compare the results."""
    return audit_each_seed(run, _audit_seed)


def _audit_seed(context: Context[Any], folder: RunFolder) -> State:
    revision = AlignedRevision(context)
    fresh = calibrate(task := revision.task, revision.seed)
    models = read_model(folder), revision.train(task, fresh).model
    gap = largest_difference(*(each["weights"] for each in models))
    return {
        "same_gap": fresh.gap.equals(Calibration.load(task, folder).gap),
        "equals_retraining": gap == 0,
        "largest_difference": gap,
        "refuted": gap != 0 and revision.is_repeatable,
    }


def report(result: Mapping[str, Any]) -> Iterator[str]:
    for each in result["runs"]:
        yield verdict(each)
        yield f"  The gap, fitted from nothing, is {'the same' if each['same_gap'] else 'another'}."
