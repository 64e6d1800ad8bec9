"""Opens a run's sources: environments, files of logged episodes, and earlier runs."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from trl_unlearn.agents.density_ratio import estimators
from trl_unlearn.alignment.scales import can_align
from trl_unlearn.configs.agents import AgentConfig
from trl_unlearn.configs.from_log import FromLogConfig
from trl_unlearn.configs.transfer import SourceSection
from trl_unlearn.core.codecs import Codecs
from trl_unlearn.core.errors import UserError
from trl_unlearn.core.log import Log
from trl_unlearn.core.people import UserFilter, source_visit
from trl_unlearn.core.seeding import derive_seed
from trl_unlearn.data.ids import require_none_passed_over, settle_ids
from trl_unlearn.data.log_schema import LogSchema, in_spaces, learn_schema, transitions
from trl_unlearn.data.logs import read_log
from trl_unlearn.data.mask_columns import with_masks
from trl_unlearn.data.named_log import NamedLog
from trl_unlearn.data.placeholders import PlaceholderCheck
from trl_unlearn.data.stored import load_log, save_log
from trl_unlearn.envs.masks import TO_IGNORE
from trl_unlearn.envs.models import known_dynamics
from trl_unlearn.methods.base import Context
from trl_unlearn.methods.rl.environments import (
    EnvFactory,
    fit_for,
    require_same_spaces,
    stored_codecs,
    with_any_mask,
)
from trl_unlearn.methods.rl.stored import steps_of_run
from trl_unlearn.ops.planning import Mdp
from trl_unlearn.store.run_folder import RunFolder


@dataclasses.dataclass(frozen=True)
class OpenSource:
    """One source: copies of an environment, or a log. `key` names it in messages.

    `estimator` is of its density ratio, unless that is 1 or comes from classifiers.
    """

    number: int
    key: str
    experience: EnvFactory | Log
    estimator: estimators.RatioEstimator | None

    @property
    def people(self) -> list[str]:
        return self.experience.users if isinstance(self.experience, Log) else []

    def only(self, user_filter: UserFilter) -> "OpenSource":
        if not isinstance(self.experience, Log):
            return self
        if not len(rest := self.experience.only(user_filter)):
            raise UserError(f"no one would be left in {self.key}: train again without it")
        return dataclasses.replace(self, experience=rest)

    def beside(self, target: Log | None) -> "OpenSource":
        """Return it with any named rows as text, or as numbers, where the target's are."""
        if isinstance(self.experience, NamedLog) and isinstance(target, NamedLog):
            return dataclasses.replace(self, experience=self.experience.beside(target))
        return self

    def encoded(self, config: AgentConfig, schema: LogSchema, codecs: Codecs) -> "OpenSource":
        """Return it with any named rows as transitions, under the schema of the run's own log."""
        if not isinstance(self.experience, NamedLog):
            return self
        log = transitions(self.key, self.experience, schema, codecs)
        return OpenSource(
            self.number, self.key, log, _estimator(config, self.key, log, None, codecs)
        )


def source_seed(seed: int, number: int) -> int:
    return derive_seed(seed, "source number", number) if number else seed


def sampled_sources(
    config: AgentConfig, sources: Sequence[OpenSource], codecs: Codecs
) -> Sequence[OpenSource]:
    """Return the sources that are still learned from after any pretraining."""
    mode = config.value_of("transfer.mode")
    return [] if mode == "finetune" or (mode == "align" and not can_align(codecs)) else sources


def source_environments(context: Context[Any], targets: EnvFactory | None) -> dict[str, EnvFactory]:
    """Open the sources that are environments, by key, and check that all spaces agree."""
    config, user_objects, cleanup = context.config, context.user_objects, context.cleanup
    user_objects.require_a_place_for_the_source(config)
    found: dict[str, EnvFactory] = {}
    leader, stored = targets, stored_codecs(context)
    for number, (key, source) in enumerate(config.transfer.used.items()):
        if source.is_logged:
            continue
        maker = user_objects.source_maker(config, number)
        opened = EnvFactory(maker, key, cleanup, like=stored, are_optional=True)
        if leader:
            require_same_spaces(opened.codecs, key, leader.codecs, leader.role)
        if stored is None:
            first_visit = source_visit(source_seed(context.seeds[0], number), 0, 0)
            opened = with_any_mask(fit_for(context.device, opened), [first_visit])
        leader = leader or opened
        _require_fitting_mask(opened, leader)
        found[key] = opened.like(leader.codecs)
    return found


def _require_fitting_mask(source: EnvFactory, leader: EnvFactory) -> None:
    """Refuse a source's mask for which the run's rows have no place."""
    own, theirs = (each.codecs.observations.mask for each in (source, leader))
    if own and not theirs:
        raise UserError(
            f"{source.role} has an action mask and {leader.role} has none: give {leader.role} an "
            f"action_masks() that allows every action; or, for the source, {TO_IGNORE}"
        )
    if own and own != theirs:
        raise UserError(
            f"of {source.role} and {leader.role}, one has its action mask in the observation and "
            "the other beside it: give both masks in the same way"
        )


def open_sources(
    context: Context[Any],
    environments: dict[str, EnvFactory],
    targets: EnvFactory | None,
    codecs: Codecs,
    log: Log | None = None,
    has_fixed_spaces: bool = True,
) -> list[OpenSource]:
    """Open each source. Once a run has its copy of a log, the original is never read again.

    `log` is the target's, if the run learns from one. Unless the run `has_fixed_spaces`, a source
    of a named log stays a `NamedLog`, since its encoding changes with the people in both.
    """
    config, user_filter, folder = context.config, context.user_filter, context.folder
    opened, fresh = [], {}
    for number, (key, source) in enumerate(config.transfer.used.items()):
        experience: EnvFactory | Log
        if key in environments:
            experience = environments[key]
        elif folder and folder.source_log(number).exists():
            experience = load_log(folder.source_log(number))
        elif folder and folder.model.exists():
            raise UserError(f"{folder.source_log(number)} is missing")
        else:
            # A rebuild reads its parent again, and must not fail on ids that were once accepted.
            is_new = folder is None or source.run is None
            check = None if folder else PlaceholderCheck(f"{key}.lost_rewards={{}}", user_filter)
            is_kept_named = isinstance(log, NamedLog) and not has_fixed_spaces
            if source.path is not None:
                fixed = None if is_kept_named else codecs
                experience = _read_file(config, key, source, fixed, log, user_filter, check)
            else:
                like = log if isinstance(log, NamedLog) and is_kept_named else None
                experience = _read_run(key, source, codecs, like, user_filter)
            fresh[key] = experience.users if is_new else []
            if is_new and source.run:
                require_none_passed_over(source.run, experience.users, user_filter)
        estimator = _estimator(config, key, experience, targets, codecs)
        opened.append(OpenSource(number, key, experience, estimator).beside(log))
    if any(fresh.values()):
        _settle_with_the_target(config, log, fresh)
    return opened


def _settle_with_the_target(
    config: AgentConfig, log: Log | None, sources: dict[str, list[str]]
) -> None:
    people = {"roster": [*filter(None, config.roster or ())]}
    if isinstance(config, FromLogConfig) and log is not None:
        if log.is_named is False and config.data.user_column is not None:
            raise UserError(
                f"{config.data.path} has no ids and a source has, so a deletion would miss a "
                "person's episodes in it: give it a column of ids, or set data.user_column=null "
                "if it holds none of the source's people"
            )
        people["data.path"] = log.users if log.is_named else []
    settle_ids(people | sources)


def save_sources(sources: Sequence[OpenSource], folder: RunFolder) -> None:
    for source in sources:
        if isinstance(source.experience, Log):
            keep_log(source.experience, folder, folder.source_log(source.number))


def keep_log(log: Log, folder: RunFolder, path: Path) -> None:
    """Save the run's own copy of a log under its private/, unless it has one."""
    if not path.exists():
        folder.make_private()
        save_log(path, log)


def _read_file(
    config: AgentConfig,
    key: str,
    source: SourceSection,
    codecs: Codecs | None,
    like: Log | None,
    user_filter: UserFilter,
    check: PlaceholderCheck | None,
) -> Log:
    """Read a source's file, as transitions if there are `codecs`."""
    target = config.data.keys if isinstance(config, FromLogConfig) else None
    history = target.history if target else 1
    log = read_log(
        path := source.table(source.path, key),
        user_column=source.user_column,
        user_filter=user_filter,
        codecs=codecs,
        keys=source.log_keys(key, last_row=source.last_row, history=history, target=target),
        like=like,
        lost_rewards=source.lost_rewards,
        check=check,
    )
    return in_spaces(path, log, codecs, history) if codecs else log


def _read_run(
    key: str, source: SourceSection, codecs: Codecs, like: NamedLog | None, user_filter: UserFilter
) -> Log:
    """Take an earlier run's steps. They stay named if both runs have the same named features."""
    assert source.run is not None
    try:
        log, theirs = steps_of_run(source.run)
    except UserError as error:
        raise UserError(f"{key}.run: {error}") from error
    if not len(log := log.only(user_filter)):
        raise UserError(f"{source.run} has no steps but those of excluded people")
    if isinstance(log, NamedLog):
        if like and (like.features, like.actions) == (log.features, log.actions):
            return log
        if like or not learn_schema([log], 1).suits_an_environment:
            raise UserError(
                f"{source.run} learned from named columns, and this run's features or actions are "
                f"not the same: give its log as {key}.path, with {key}.columns"
            )
        history = theirs.observations.size // max(len(log.features), 1)
        log = in_spaces(source.run, log, theirs, history)
    require_same_spaces(theirs, source.run, codecs, "this run")
    # Their rows may differ from this run's in dtype, and in whether masks are appended.
    codec, steps = codecs.observations, dict(log.steps)
    for name in ("observation", "next_observation"):
        rows = steps[name].astype(codec.dtype, copy=False)
        steps[name] = with_masks(rows[:, : codec.size], rows[:, codec.size :], codec)
    return dataclasses.replace(log, steps=steps, mask_size=codec.width - codec.size)


def _estimator(
    config: AgentConfig,
    key: str,
    experience: EnvFactory | Log,
    targets: EnvFactory | None,
    codecs: Codecs,
) -> estimators.RatioEstimator | None:
    codec, prior = codecs.observations, config.transfer.density_ratio.prior
    match config.transfer.ratio_method:
        case "known" | "counts" as method if not codecs.actions.is_discrete:
            raise UserError(
                f"transfer.density_ratio.method={method} needs discrete actions, and these are "
                "continuous: set it to kernel or classifier"
            )
        case "known":
            return estimators.Known(_dynamics(targets, "env"), _dynamics(experience, key), codec)
        case "counts" if not codec.is_category.all():
            raise UserError(
                "a density ratio from counts needs discrete observations: set "
                "transfer.density_ratio.method to kernel or classifier"
            )
        case "counts":
            return estimators.Counts(prior)
        case "kernel":
            return estimators.Kernel(codec, prior, config.value_of("standardise") is not False)
    return None


def _dynamics(env_factory: EnvFactory | Log | None, role: str) -> Mdp:
    model = known_dynamics(env_factory.first) if isinstance(env_factory, EnvFactory) else None
    if model is None:
        raise UserError(
            f"the dynamics of {role} are not known: set transfer.density_ratio.method to kernel "
            "or classifier, or to counts if the observations are discrete"
        )
    return model
