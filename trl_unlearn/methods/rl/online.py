"""Builds the job of an agent that learns while it acts, with a network or by planning."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from trl_unlearn.configs.agents import ActingConfig
from trl_unlearn.configs.dqn import DqnConfig
from trl_unlearn.configs.noisy import NoisyConfig
from trl_unlearn.configs.planners import PlannerConfig
from trl_unlearn.core.errors import UserError
from trl_unlearn.core.interfaces import Policy
from trl_unlearn.core.people import Queue, Roster, source_visit
from trl_unlearn.core.state import State
from trl_unlearn.methods.base import Context
from trl_unlearn.methods.off_policy.pretraining import SharedStart
from trl_unlearn.methods.rl.demonstrations import keep_demonstrations
from trl_unlearn.methods.rl.environments import EnvFactory
from trl_unlearn.methods.rl.evaluators import make_evaluators
from trl_unlearn.methods.rl.experience import ExperienceBuilder
from trl_unlearn.methods.rl.learned_reward import open_targets
from trl_unlearn.methods.rl.sources import (
    OpenSource,
    keep_sources,
    open_sources,
    source_environments,
)
from trl_unlearn.methods.rl.supervision import Supervised, Supervision, supervise_seeds
from trl_unlearn.methods.rl.users import check_roster
from trl_unlearn.ops.schedules import next_multiple
from trl_unlearn.store.run_folder import RunFolder
from trl_unlearn.training.best_model import ModelSelection
from trl_unlearn.training.online import OnlineJob
from trl_unlearn.training.regret import Regret
from trl_unlearn.training.runner import Setup, starting
from trl_unlearn.training.streams import Stream
from trl_unlearn.training.trainer import Schedule
from trl_unlearn.training.update_schedule import DataSources, UpdatePhase

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class AgentParts:
    """What either kind of agent is made from."""

    builder: ExperienceBuilder
    seeds: Sequence[int]
    roster: Roster
    targets: EnvFactory
    sources: Sequence[OpenSource]
    supervision: Supervision | None
    is_new: bool

    def supervise(self, greedy: Policy) -> Supervised | None:
        return self.supervision.over(greedy) if self.supervision else None

    def experience(
        self, policy: Policy, supervised: Supervised | None
    ) -> tuple[Stream, DataSources]:
        builder, seeds, names = self.builder, self.seeds, [f"seed {seed}" for seed in self.seeds]
        sampled = [] if builder.config.transfer.mode == "finetune" else self.sources
        builder.require_memory(len(seeds), 1 + builder.lanes(sampled))
        queues = [Queue(self.roster, seed) for seed in seeds]
        target = builder.target(
            self.targets,
            queues,
            seeds,
            names,
            policy,
            supervised.supervisor if supervised else None,
        )
        samplers = [builder.sampler(source, seeds, names, policy) for source in sampled]
        if self.is_new:
            # The reset is the one that training begins with, so no person gets an extra episode.
            opened = [self.targets, *(source.experience for source in sampled)]
            for env_factory, own in zip(
                opened, [target, *(f.experience for f in samplers)], strict=True
            ):
                if isinstance(env_factory, EnvFactory) and isinstance(own, Stream):
                    with env_factory.first_use("at its first reset"):
                        own.collector.begin()
            try_out(
                builder.config, self.targets, self.sources[len(sampled) :], builder.config.steps
            )
        return target, DataSources(names, target.memory, samplers, builder.guard(len(seeds)))

    def setup(
        self,
        label: str,
        description: State,
        update_phase: UpdatePhase,
        target: Stream,
        greedy: Policy,
        supervised: Supervised | None,
        start: SharedStart | None = None,
        pretraining_work: Iterable[None] = (),
        regret: Regret | None = None,
    ) -> Setup:
        config = self.builder.config
        selection = ModelSelection(update_phase.learner, description, config.eval.keep_best)
        mentor, evaluators = None, []
        if supervised:
            _, mentor, greedy, shipped = supervised
            selection = ModelSelection(
                update_phase.learner, description, config.eval.keep_best, shipped
            )
        if config.eval.every:
            evaluators = make_evaluators(config, self.seeds, self.targets, greedy, mentor)
        job = OnlineJob(
            update_phase,
            target,
            selection,
            evaluators,
            pretraining_work=pretraining_work,
            regret=regret,
        )

        def save_inputs(folder: RunFolder) -> None:
            keep_sources(self.sources, folder)
            if self.supervision:
                keep_demonstrations(self.supervision.demonstrations, folder)
            if start:
                start.keep_in(folder)

        has_bar = not config.mentor.is_a_person
        return Setup(starting(job, save_inputs), online_schedule(config), label, has_bar=has_bar)


def open_parts(context: Context[Any], capacity: int, device: torch.device) -> AgentParts:
    """Open an agent's environments, sources and mentor. Its replay holds `capacity` steps."""
    check_roster(context)
    config, user_objects, folder = context.config, context.user_objects, context.folder
    roster, seeds = require_people(Roster(config.roster, context.user_filter)), context.seeds
    targets = open_targets(config, user_objects, context.cleanup)
    environments = source_environments(config, user_objects, targets, context.cleanup)
    sources = open_sources(
        config, environments, targets, targets.codecs, roster.user_filter, folder
    )
    builder = ExperienceBuilder(config, targets.codecs, device, config.steps, capacity)
    supervision = None
    if config.mentor.is_given:
        supervision = supervise_seeds(config, seeds, user_objects, targets, roster, folder)
    return AgentParts(builder, seeds, roster, targets, sources, supervision, folder is None)


def plain_schedule(config: ActingConfig | NoisyConfig, usual_log_every: int) -> Schedule:
    return Schedule(
        steps=config.steps,
        log_every=config.log.every or usual_log_every,
        eval_every=config.eval.every,
        checkpoint_every=config.checkpoint.period,
        checkpoint_share=config.checkpoint.share,
        checkpoint_seconds=config.checkpoint.seconds,
    )


def online_schedule(config: ActingConfig) -> Schedule:
    return plain_schedule(config, min(1000, max(1, config.steps // 100)))


def require_people(roster: Roster) -> Roster:
    if roster.is_empty:
        raise UserError("no one would be left in the roster")
    return roster


def try_out(
    config: DqnConfig | PlannerConfig,
    targets: EnvFactory | None,
    sources: Sequence[OpenSource],
    member_steps: int,
) -> None:
    if targets and config.eval.every and not config.mentor.is_given:  # It takes a step ungated.
        targets.try_an_evaluation()
    if targets:
        targets.warn_of_running_statistics()
    for source in sources:
        if isinstance(source.experience, EnvFactory):
            source.experience.try_a_visit(source_visit(config.seed, 0, 0))
    if isinstance(config, PlannerConfig):
        if config.planner.every > member_steps:
            logger.warning("the run ends before any plan: see planner.every")
    elif next_multiple(config.dqn.warmup, config.dqn.train_every) > member_steps:
        logger.warning("the run ends before any update: see dqn.warmup and dqn.train_every")
    for note in config.transfer.unused():
        logger.warning(note)
