"""Tests a reward run's privacy claim: its mechanism with canaries, and then its public files."""

import dataclasses

from trl_unlearn.configs.reward import RewardConfig
from trl_unlearn.core.errors import UserError
from trl_unlearn.core.format_1 import privacy as format_1
from trl_unlearn.core.seeding import generator
from trl_unlearn.core.state import State
from trl_unlearn.methods.base import AuditOptions, Finding, StoredRun
from trl_unlearn.methods.privacy_audit import enough_trials, privacy_finding
from trl_unlearn.methods.reward.building import tuning
from trl_unlearn.methods.reward.file_audit import audit_files
from trl_unlearn.methods.reward.plans import stored_plan
from trl_unlearn.ops.auditing import CONFIDENCE, epsilon_lower_bound
from trl_unlearn.privacy.plan import Plan
from trl_unlearn.rewards.canaries import canary_scores, scaling_scores
from trl_unlearn.store.opening import read_model
from trl_unlearn.store.run_folder import RunFolder
from trl_unlearn.training.devices import using_threads

# A sparse estimator is trained once for each canary, so it gets fewer.
DEFAULT_TRIALS = {"sparse": (400, 1000), "dense": (2048, 65_536)}


def audit_rewards(run: StoredRun[RewardConfig], options: AuditOptions) -> tuple[State, Finding]:
    """Return an empirical lower bound on a run's epsilon, beside the claim. Nothing is written.

    The same test without the noise shows whether it could have passed the claim. `files` has the
    attack on the public files, and `refuted` says whether any bound is above its claim.
    """
    options.require_no_data()
    config, plan = run.config, _plan(run.seeds()[0].folder)
    trials = options.trials or enough_trials(
        plan, DEFAULT_TRIALS["sparse" if plan.sparsity else "dense"]
    )
    present = generator(config.seed, "canaries").random(trials) < 0.5

    def lower_bound(tested: Plan) -> float:
        with using_threads(1):
            settings = tuning(config, config.seed)
            scores = canary_scores(tested, settings, not config.is_linear, present)
        return epsilon_lower_bound(scores, present, plan.delta)

    found = lower_bound(plan)
    # Today's files would say nothing of a model whose claim takes the count to be public.
    hides_count = plan.is_private and not plan.count_is_public
    files = audit_files(config, plan, options) if hides_count else None
    files_fail = files is not None and files["lower_bound"] > files["epsilon"]
    noiseless = lower_bound(dataclasses.replace(plan, noise=0.0)) if plan.noise else found
    scaling = None
    if plan.scaling_noise:
        scaling = epsilon_lower_bound(scaling_scores(plan, present), present, plan.delta)
    result = {
        "epsilon": plan.budget,
        "delta": plan.delta,
        "unit": plan.unit,
        "trials": len(present),
        "confidence": CONFIDENCE,
        "lower_bound": found,
        "lower_bound_without_noise": noiseless,
        "scaling_lower_bound": scaling,
        "files": files,
        "refuted": files_fail
        or (plan.budget is not None and max(found, scaling or 0) > plan.budget),
    }
    return result, privacy_finding(result)


def _plan(folder: RunFolder) -> Plan:
    """Return the plan as the model states it, or from private/ if the model may not show it all."""
    if "units" in (stated := read_model(folder, tensors=False)["privacy"]):
        return Plan.stated_in(format_1.plan(stated))
    if (plan := stored_plan(folder)) is None:
        raise UserError(f"{folder.checkpoint} is missing, and only it has this model's noise")
    return plan
