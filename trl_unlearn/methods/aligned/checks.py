"""Checks that a log and a simulator belong together, before an agent is trained on them."""

import logging
from dataclasses import replace

import numpy as np

from trl_unlearn.alignment.private import SURE
from trl_unlearn.alignment.verdict import USELESS, misfit_of, misfit_of_endings
from trl_unlearn.core.errors import UserError
from trl_unlearn.envs.settable import HOOK
from trl_unlearn.methods.aligned.calibration import Calibration, fit_people
from trl_unlearn.methods.aligned.task import AlignedTask
from trl_unlearn.methods.rl.experience import check_logged_actions
from trl_unlearn.privacy.plan import Plan

logger = logging.getLogger(__name__)

# Past this misfit, a run says that its simulator is still far from the log.
POOR = 0.2
# A private gap of more than this many usual steps looks like a mistake in the log.
SUSPECT = 1.5
ADVICE = "Check that the log has the simulator's inputs, in the same order and units"


def check_actions(task: AlignedTask) -> None:
    logged = replace(task.opened_source, key="the log", experience=task.steps)
    check_logged_actions([logged], task.codecs)


def require_a_fit(task: AlignedTask, calibration: Calibration) -> None:
    """Refuse a simulator that cannot be aligned, and say if the agent will owe the log nothing."""
    if calibration.plan:
        return _check_a_private_fit(calibration, calibration.plan)
    assert calibration.compared is not None
    role, gap, source = task.source.role, calibration.gap, calibration.source
    fit, _, real = fit_people(calibration.source, calibration.compared)
    if not real.reward.any() and np.median(np.abs(real.answered)) > POOR:
        raise UserError(f"every reward in the log is 0, and {role} pays: give the log its rewards")
    misfit = misfit_of(calibration.source, real, fit)
    remedy = "raise transfer.curved_features" if source.asks else f"give it a method {HOOK}"
    found = (
        f"once aligned, {role} still gets {misfit:.0%} of a logged step wrong, in one input or the "
        f"reward. {ADVICE}, or {remedy}"
    )
    if misfit > USELESS:
        raise UserError(f"{found}. To learn from the log alone, train `exact_logged`")
    if misfit > POOR:
        logger.warning(found)
    if misfit_of_endings(source, real) > USELESS:
        logger.warning(
            "the log's episodes end elsewhere than those of %s, whose endings the agent learns. If "
            "they are only cut off there, set data.last_row=truncated",
            role,
        )
    if not (gap.inputs.any() or gap.reward.any()):
        logger.warning("no fit brings %s nearer to the log, so it is trained in as it is", role)


def warn_of_a_poor_fit(task: AlignedTask, calibration: Calibration) -> None:
    """Say what would refuse a new run. A deletion, or a stopped run, has to go on."""
    try:
        require_a_fit(task, calibration)
    except UserError as error:
        logger.warning("on the rows that it now has: %s", error)


def _check_a_private_fit(calibration: Calibration, plan: Plan) -> None:
    """Say what the released gap and count show, which costs no more privacy."""
    gap, votes = calibration.gap, int(calibration.source.scales.is_movable.sum()) + 2
    needed = round(2 * SURE * plan.noise * votes**0.5)
    is_moved = gap.inputs.any() or gap.reward.any()
    if plan.units < needed:
        logger.warning(
            "at privacy.epsilon=%g, %s gap stands out from the noise. A private count finds "
            "about %d people, and it takes about %d",
            *(plan.budget, "little of the" if is_moved else "no", plan.units, needed),
        )
    elif calibration.misses:
        raise UserError(
            f"the log is too far from the simulator for a private fit. {ADVICE}. Rewards must be "
            "in its units too, or else wrap it in trl_unlearn.envs:RewardShift"
        )
    elif not is_moved or np.linalg.norm(gap.inputs, axis=0).max() > SUSPECT:
        found = "a gap larger than a step" if is_moved else "no gap"
        logger.warning("a private fit found %s. %s", found, ADVICE)
