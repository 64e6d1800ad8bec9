"""Chooses the people of a log whom no shard learns from, and estimates the return on them."""

from dataclasses import replace

import numpy as np

from trl_unlearn.configs.common import RunConfig
from trl_unlearn.configs.sharded import ShardedConfig
from trl_unlearn.core.errors import UserError
from trl_unlearn.core.interfaces import Array, Metrics, Policy
from trl_unlearn.core.log import JOINS, NEVER_JOINS, Log, are_codes
from trl_unlearn.core.people import is_held_out
from trl_unlearn.data.action_columns import with_action_vectors
from trl_unlearn.data.named_log import NamedLog
from trl_unlearn.estimation.estimator import ReturnEstimator

# An estimate may take as long as all the training, and a deletion makes each one again.
ESTIMATES = 4
# The tag of each figure of an estimate, and of each estimator's own value.
FIGURES = {
    "estimate": "eval/estimated_return",
    "low": "eval/estimated_return_low",
    "high": "eval/estimated_return_high",
    **{name: f"eval/{name}" for name in ("logged_return", "overlap", "agreement")},
    "effective_people": "eval/effective_people",
    **{name: f"eval/{name}" for name in ("fitted_q", "importance_sampling", "doubly_robust")},
}


def held_out_rows(log: Log, share: float) -> Array:
    """Mark the rows of everyone in a test file, and of a `share` of the people."""
    is_out = np.array([bool(share) and is_held_out(share, user) for user in log.users])
    if JOINS in log.steps:
        is_out[log.steps["user"][log.steps[JOINS] == NEVER_JOINS]] = True
    marked: Array = is_out[log.steps["user"]]
    return marked


def split_log(log: Log, config: RunConfig) -> tuple[Log, Log | None]:
    """Return the rows to train on, read as if they were all, and any that are held out."""
    is_out = (
        held_out_rows(log, config.value_of("data.test_share"))
        if config.value_of("holds_out")
        else None
    )
    if is_out is None or not is_out.any():
        return with_action_vectors(log), None
    if is_out.all():
        raise UserError(
            "everyone who is left in the log is held out, so no one is left to train on"
        )
    training, held_out = with_action_vectors(log.take(~is_out)), log.part(is_out)
    if isinstance(log, NamedLog):
        return training, held_out
    known, taken = training.steps["action"], held_out.steps["action"]
    if known.ndim == 1:  # An amount among codes is an action that the agent never takes.
        taken = np.where(are_codes(taken), taken, known.max() + 1)
    taken = taken.astype(known.dtype).reshape(len(taken), *known.shape[1:])
    return training, replace(held_out, steps=held_out.steps | {"action": taken})


def is_estimate_due(config: ShardedConfig, step: int) -> bool:
    """Return whether the evaluation at this step is the last, or the first of a new quarter."""
    period = -(-config.planned_steps // ESTIMATES)
    has_crossed = step // period > max(step - config.eval_every, 0) // period
    return has_crossed or step == config.steps


def estimated_metrics(estimator: ReturnEstimator, policy: Policy) -> Metrics:
    """Return the curves' points. A figure that the log no longer supports is withdrawn."""
    found = estimator.estimate(policy)
    found |= {name: own["estimate"] for name, own in found["estimators"].items()}
    given = {tag: found[name] for name, tag in FIGURES.items() if found[name] is not None}
    return Metrics(given, withdrawn={*FIGURES.values()} - given.keys())
