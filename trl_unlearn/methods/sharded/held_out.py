"""Chooses the people of a log whom no shard learns from, and estimates the return on them."""

import numpy as np

from trl_unlearn.configs.common import RunConfig
from trl_unlearn.core.errors import UserError
from trl_unlearn.core.interfaces import Array, Metrics, Policy
from trl_unlearn.core.log import JOINS, NEVER_JOINS, Log
from trl_unlearn.core.people import deal
from trl_unlearn.data.action_columns import with_settled_actions
from trl_unlearn.data.named_log import NamedLog
from trl_unlearn.estimation.estimator import ReturnEstimator

PILES = 10**6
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
    """Mark the rows of everyone in a test file, and of a `share` of the people.

    The hash takes no seed, so that all runs on one log are measured on the same people.
    """
    is_out = np.zeros(len(log.users), bool)
    if share:
        is_out[:] = [deal(0, "held out", user, PILES) < share * PILES for user in log.users]
    if JOINS in log.steps:
        is_out[log.steps["user"][log.steps[JOINS] == NEVER_JOINS]] = True
    marked: Array = is_out[log.steps["user"]]
    return marked


def split_log(log: Log, config: RunConfig) -> tuple[Log, Log | None]:
    """Return the rows to train on, and any that are held out. Their actions are of one kind."""
    log = log if isinstance(log, NamedLog) else with_settled_actions(log)
    if not config.value_of("holds_out"):
        return log, None
    if (is_out := held_out_rows(log, config.value_of("data.test_share"))).all():
        raise UserError(
            "everyone who is left in the log is held out, so no one is left to train on"
        )
    return log.part(~is_out), log.part(is_out) if is_out.any() else None


def estimated_metrics(estimator: ReturnEstimator, policy: Policy) -> Metrics:
    """Return the curves' points. A figure that the log no longer supports is withdrawn."""
    found = estimator.estimate(policy)
    found |= {name: own["estimate"] for name, own in found["estimators"].items()}
    given = {tag: found[name] for name, tag in FIGURES.items() if found[name] is not None}
    return Metrics(given, withdrawn={*FIGURES.values()} - given.keys())
