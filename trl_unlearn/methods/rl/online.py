"""Opens what an agent that learns while it acts needs: environments, sources and a mentor."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

from trl_unlearn.alignment.scales import TOO_WIDE, can_align
from trl_unlearn.configs.agents import ActingConfig, AgentConfig
from trl_unlearn.configs.noisy import NoisyConfig
from trl_unlearn.core.codecs import Codecs
from trl_unlearn.core.errors import UserError
from trl_unlearn.core.interfaces import Job, Policy, Weights
from trl_unlearn.core.people import Queue, Roster, source_visit
from trl_unlearn.core.state import State
from trl_unlearn.methods.base import Context
from trl_unlearn.methods.rl.environments import EnvFactory, open_targets
from trl_unlearn.methods.rl.experience import (
    ExperienceBuilder,
    check_logged_actions,
    require_replay_memory,
    source_copies,
)
from trl_unlearn.methods.rl.mentors import open_mentor
from trl_unlearn.methods.rl.sources import (
    OpenSource,
    open_sources,
    sampled_sources,
    save_sources,
    source_environments,
)
from trl_unlearn.methods.rl.supervision import Supervised, Supervision
from trl_unlearn.methods.rl.users import check_roster
from trl_unlearn.store.run_folder import RunFolder
from trl_unlearn.training.best_model import ModelSelection
from trl_unlearn.training.experience import OnlineExperience
from trl_unlearn.training.runner import Setup
from trl_unlearn.training.trainer import Schedule
from trl_unlearn.training.update_schedule import DataSources

logger = logging.getLogger(__name__)


class OnlineTask:
    """The target, sources and mentor of a run's seeds, whatever the agent learns with.

    `describe` maps the config and the codecs to the model's description, or refuses the spaces.
    """

    def __init__(self, context: Context[Any], describe: Callable[[Any, Codecs], State]) -> None:
        self._context, self.names = context, [f"seed {seed}" for seed in context.seeds]
        self._roster, self.targets = open_roster(context), open_targets(context)
        own, self.codecs = self.targets.own, self.targets.own.codecs
        self.description = describe(context.config, self.codecs)
        self.sources = open_sources(context, source_environments(context, own), own, self.codecs)
        if context.folder is None:
            check_logged_actions(self.sources, self.codecs)
        self._supervision = None
        if context.config.mentor.is_given:
            people = [(self._roster, seed) for seed in context.seeds]
            self._supervision = Supervision(context, people, context.config.steps, self.targets)

    def connect(
        self, builder: ExperienceBuilder, learner: Weights, policy: Policy, size_key: str
    ) -> tuple[DataSources, ModelSelection]:
        """Return the data that the learner trains on, and what evaluates and saves its policy.

        `size_key` is the config key that sets the size of replay.
        """
        context, config, own = self._context, builder.config, self.targets.own
        supervised = self._supervision.over(policy) if self._supervision else Supervised(policy)
        sampled = sampled_sources(config, self.sources, self.codecs)
        envs = len(context.seeds) * (1 + source_copies(config, sampled))
        require_replay_memory(envs * builder.capacity, self.codecs, builder.device, size_key)
        queues = [Queue(self._roster, seed) for seed in context.seeds]
        target = builder.target(self.targets.training, queues, supervised.supervisor)
        samplers = [builder.sampler(source) for source in sampled]
        if context.folder is None:
            # The reset is the one that training begins with, so no person gets an extra episode.
            opened = [own, *(source.experience for source in sampled)]
            made = [target, *(sampler.experience for sampler in samplers)]
            for env_factory, each in zip(opened, made, strict=True):
                if isinstance(env_factory, EnvFactory) and isinstance(each, OnlineExperience):
                    with env_factory.first_use("at its first reset"):
                        each.collector.begin()
            # Without evaluation, no episode is played beside those of training.
            try_out(
                config, own, self.sources if config.eval.every else self.sources[len(sampled) :]
            )
            try_under_mentor(context, own)
        data = builder.data_sources(learner, target, samplers)
        aligns = config.value_of("transfer.mode") == "align"
        return data, supervised.selection(context, own, learner, self.description, aligns)

    def save_inputs(self, folder: RunFolder) -> None:
        save_sources(self.sources, folder)
        if self._supervision:
            self._supervision.save_demonstrations(folder)


def plain_schedule(config: ActingConfig | NoisyConfig, usual_log_every: int) -> Schedule:
    return Schedule(
        steps=config.steps,
        log_every=config.log.every or usual_log_every,
        eval_every=config.eval.every,
        **config.checkpoint.for_schedule,
    )


def online_setup(
    config: ActingConfig, start: Callable[[Sequence[RunFolder]], Job], label: str
) -> Setup:
    schedule = plain_schedule(config, min(1000, max(1, config.steps // 100)))
    return Setup(start, schedule, label, has_bar=not config.mentor.is_a_person)


def open_roster(context: Context[Any]) -> Roster:
    check_roster(context)
    return require_people(Roster(context.config.roster, context.user_filter))


def require_people(roster: Roster) -> Roster:
    if roster.is_empty:
        raise UserError("no one would be left in the roster")
    return roster


def try_out(config: AgentConfig, targets: EnvFactory | None, sources: Sequence[OpenSource]) -> None:
    """Use a new run's environments once, so that a fault shows before any file is written."""
    if targets and config.eval.every and not config.mentor.is_given:  # It takes a step ungated.
        targets.try_an_evaluation()
    if targets:
        targets.warn_of_running_statistics()
    for source in sources:
        if isinstance(source.experience, EnvFactory):
            source.experience.try_a_visit(source_visit(config.seed, 0, 0))
    if config.value_of("transfer.mode") == "align" and targets and not can_align(targets.codecs):
        if not config.value_of("has_start"):
            raise UserError(
                f"{TOO_WIDE}, so the source would go unused: set transfer.mode to pool or rwt, or "
                "transfer.pretrain to a number of steps"
            )
        logger.warning("%s, so a source gives this agent its start and nothing more", TOO_WIDE)
    for note in config.transfer.unused():
        logger.warning(note)


def try_under_mentor(context: Context[Any], targets: EnvFactory) -> None:
    """Have any mentor choose one step of a new run's target, if it will in evaluations too."""
    keys = context.config.mentor
    if keys.is_given and context.config.eval.every and not keys.is_a_person:
        targets.try_a_step_under(open_mentor(keys, context.user_objects, targets))
