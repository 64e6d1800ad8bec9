"""Makes a reward run's privacy plan from its config, and keeps it in the run's folder."""

import dataclasses
import logging
import math

from trl_unlearn.configs.common import RunConfig
from trl_unlearn.configs.loading import load_config
from trl_unlearn.configs.reward import RewardConfig
from trl_unlearn.core import seeding
from trl_unlearn.core.errors import UserError
from trl_unlearn.core.format_1 import privacy as format_1
from trl_unlearn.core.preferences import Preferences
from trl_unlearn.core.state import State, load_state
from trl_unlearn.core.stored import read_json, write_json
from trl_unlearn.privacy.mechanisms import noisy_count
from trl_unlearn.privacy.plan import COUNT_SHARE, DEFAULT_DELTA, Plan
from trl_unlearn.store.opening import MAY_CHANGE
from trl_unlearn.store.run_folder import RunFolder

logger = logging.getLogger(__name__)

# No plan rests on these, so they may be mended in a run that failed before its first checkpoint.
UNPLANNED: State = MAY_CHANGE | dict.fromkeys(("seed", "seeds", "lr"), True)
UNPLANNED["reward"] = {"micro_batch", "gradient_checkpointing"}
# By whether the reward is linear: how many units make up for the noise on a feature's scale.
UNITS_PER_NOISE = {True: 50, False: 120}


def protected_unit(config: RewardConfig, pairs: Preferences) -> str:
    """Resolve `auto` by whether the file has a column of ids, which no one's rows can change."""
    if config.privacy.unit != "auto":
        return config.privacy.unit
    return "user" if pairs.is_named else "pair"


def eval_period(config: RewardConfig) -> int:
    """Return `eval.every`. Only an earlier release's run has null, and it planned for a tenth."""
    return max(1, config.updates // 10) if config.eval.every is None else config.eval.every


def make_plan(
    config: RewardConfig, unit: str, count: int, width: int, held_out: str | None
) -> Plan:
    """Calibrate a new plan. `count` is the exact number of units, which a private one hides."""
    privacy, sparsity = config.privacy, config.reward.sparsity
    units, count_epsilon = _released_count(config, unit, count)
    is_gaussian = config.mechanism not in ("none", "randomised_response")
    return Plan(
        mechanism=config.mechanism,
        unit=unit,
        budget=privacy.epsilon,
        delta=(privacy.delta or DEFAULT_DELTA) if is_gaussian else 0.0,
        units=units,
        steps=config.updates,
        sample_rate=min(1.0, (config.batch_size or units) / units),
        clip=privacy.clip,
        sparsity=sparsity and min(sparsity, width),
        count_epsilon=count_epsilon,
        held_out=held_out,
        evaluations=math.ceil(config.updates / eval_period(config)) if held_out else 0,
    ).calibrated(_scaling_noise(config, unit, units, width))


def _scaling_noise(config: RewardConfig, unit: str, units: int, width: int) -> float:
    """Return the noise at which each feature's scale would stand out, or 0 if scaling is free."""
    if not config.scales_features or unit == "label":  # There the responses are public.
        return 0.0
    return units / (UNITS_PER_NOISE[config.is_linear] * math.sqrt(width))


def _released_count(config: RewardConfig, unit: str, count: int) -> tuple[int, float]:
    """Return the count that the run may use and show, and the epsilon that it costs."""
    if config.privacy.epsilon is None or unit == "label":  # A swapped label changes no count.
        return count, 0.0
    if config.data.path is None:  # The config says how many were made up, whoever is excluded.
        made = config.data.generate
        return min(made.users, made.pairs) if unit == "user" else made.pairs, 0.0
    epsilon = COUNT_SHARE * config.privacy.epsilon
    return noisy_count(count, epsilon, seeding.secret_generator()), epsilon


def stored_plan(folder: RunFolder) -> Plan | None:
    """Return the plan that a run began with, whatever this version would calibrate."""
    if folder.checkpoint.exists():
        return Plan(**format_1.plan(load_state(folder.checkpoint, tensors=False)["job"]["plan"]))
    if folder.plan.exists():
        return Plan(**read_json(folder.plan, plan=dict)["plan"])
    return None


def require_as_planned(folder: RunFolder, config: RewardConfig) -> None:
    """Refuse a config that the stored plan was not made for. A checkpoint has its own check."""
    if folder.checkpoint.exists() or not folder.plan.exists():
        return
    stored = read_json(folder.plan, settings=dict)["settings"]
    now, then = _settings(config), _settings(load_config(stored, stored=True))
    if changed := [key for key in now if now[key] != then.get(key)]:
        raise UserError(
            f"{', '.join(changed)} changed in the config since the privacy of {folder.path} was "
            "planned: undo that, or train a new run from it"
        )


def _settings(config: RunConfig) -> State:
    return config.model_dump(mode="json", exclude=UNPLANNED)


def keep_plan(plan: Plan, config: RewardConfig, exact_counts: State, folder: RunFolder) -> None:
    """Store a private run's plan before its first step, and the counts that it may not show."""
    if plan.count_is_public:
        format_1.drop_exact_metrics(folder.checkpoint)
    if not folder.plan.exists():
        write_json(folder.counts, exact_counts)
        stored = {"plan": dataclasses.asdict(plan), "settings": _settings(config)}
        write_json(folder.plan, stored)


def warn_of_the_plan(plan: Plan, config: RewardConfig, weights: int) -> None:
    """Say if the data is too small or too large for the plan, going by its noisy count alone."""
    units = "people" if plan.unit == "user" else "pairs"
    if plan.is_mostly_noise(weights) and plan.units >= plan.units_needed(weights):
        logger.warning(
            "batch_size=%d is too small for privacy.epsilon=%g, so the model will be mostly "
            "noise: there are enough %s, so raise it",
            *(config.batch_size, plan.budget, units),
        )
    elif plan.is_mostly_noise(weights):
        logger.warning(
            "there are too few %s for privacy.epsilon=%g, so the model will be mostly noise: a "
            "private count finds about %d, and it needs about %d%s. Add %s, raise epsilon, or "
            "train fewer weights (%s)",
            *(units, plan.budget, plan.units, plan.units_needed(weights)),
            *(" with batch_size=null" * bool(config.batch_size), units, _sets_the_size(config)),
        )
    if plan.delta * plan.units >= 1:
        logger.warning(
            "privacy.delta=%g is not below 1/%d, so it would allow one %s to be exposed outright",
            *(plan.delta, plan.units, plan.unit),
        )


def _sets_the_size(config: RewardConfig) -> str:
    if config.is_linear:
        return "reward.sparsity"
    return "network.hidden" if config.network.hidden else "reward.tune"
