"""Builds the job of an agent that learns while it acts, with a network or by planning."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import torch

from trl_unlearn.agents.planning.plans import PlanPolicy
from trl_unlearn.agents.policy import training_policy
from trl_unlearn.configs.dqn import DqnConfig
from trl_unlearn.configs.planners import PlannerConfig
from trl_unlearn.core.errors import UserError
from trl_unlearn.core.interfaces import Policy
from trl_unlearn.core.log import Log
from trl_unlearn.core.people import Queue, Roster, UserFilter, source_visit
from trl_unlearn.core.state import State
from trl_unlearn.envs.models import scorable_model
from trl_unlearn.methods.off_policy.dqn import build_learner, train_frequency
from trl_unlearn.methods.off_policy.pretraining import Pretraining, SharedStart
from trl_unlearn.methods.planner import model
from trl_unlearn.methods.rl.demonstrations import keep_demonstrations
from trl_unlearn.methods.rl.environments import EnvFactory
from trl_unlearn.methods.rl.evaluators import make_evaluators
from trl_unlearn.methods.rl.experience import ExperienceBuilder
from trl_unlearn.methods.rl.learned_reward import open_targets
from trl_unlearn.methods.rl.networks import build_network, describe_model
from trl_unlearn.methods.rl.sources import (
    OpenSource,
    keep_sources,
    open_sources,
    source_environments,
)
from trl_unlearn.methods.rl.supervision import Supervised, Supervision, supervise_seeds
from trl_unlearn.methods.user_objects import UserObjects
from trl_unlearn.ops.schedules import next_multiple
from trl_unlearn.store.run_folder import RunFolder
from trl_unlearn.training.best_model import ModelSelection
from trl_unlearn.training.devices import require_memory
from trl_unlearn.training.online import OnlineJob
from trl_unlearn.training.regret import Regret
from trl_unlearn.training.setup import Setup, online_schedule
from trl_unlearn.training.streams import Stream
from trl_unlearn.training.update_schedule import DataSources, GradientSteps, Replanning, UpdatePhase

logger = logging.getLogger(__name__)

LABELS = {
    "rwt": "RWT-DQN",
    "pool": "pooled DQN",
    "darc": "DARC",
    "finetune": "fine-tuned DQN",
    "none": "DQN",
}
PLANNER_LABELS = {"rwt": "RWT-Q", "pool": "pooled Q", "none": "Q"}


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
        return Setup(job, online_schedule(config), label, save_inputs, has_bar=has_bar)


def assemble_agents(
    config: DqnConfig | PlannerConfig,
    seeds: Sequence[int],
    user_objects: UserObjects,
    user_filter: UserFilter,
    device: torch.device,
    cleanup: ExitStack,
    resumed: RunFolder | None,
) -> Setup:
    """A mistake in the set-up shows here, before a file is written."""
    roster = require_people(Roster(config.roster, user_filter))
    targets = open_targets(config, user_objects, cleanup)
    environments = source_environments(config, user_objects, targets, cleanup)
    sources = open_sources(config, environments, targets, targets.codecs, user_filter, resumed)
    if isinstance(config, DqnConfig):
        capacity = min(config.dqn.buffer_size, config.steps)
    else:
        capacity, device = config.steps, torch.device("cpu")
    builder = ExperienceBuilder(config, targets.codecs, device, config.steps, capacity)
    supervision = None
    if config.mentor.is_given:
        supervision = supervise_seeds(config, seeds, user_objects, targets, roster, resumed)
    parts = AgentParts(builder, seeds, roster, targets, sources, supervision, resumed is None)
    if isinstance(config, DqnConfig):
        return _with_a_network(config, parts, user_objects, resumed)
    return _with_a_planner(config, parts)


def _with_a_network(
    config: DqnConfig, parts: AgentParts, user_objects: UserObjects, resumed: RunFolder | None
) -> Setup:
    codecs, device, start = parts.builder.codecs, parts.builder.device, None
    description = describe_model(config, codecs)
    network = build_network(description, parts.seeds, user_objects).to(device)
    learner, policy = build_learner(config, network), training_policy(network, codecs.observations)
    if config.has_start:
        pretraining = Pretraining(config, description, user_objects, device)
        start = SharedStart(config, pretraining, parts.sources, resumed)
        if config.exclude_users and config.transfer.start and start.has_people:
            raise UserError("exclude_users cannot reach what transfer.start learned from people")

    def pretraining_work() -> Iterator[None]:
        if start:
            yield from start.applied_to(network, len(parts.seeds))
            learner.sync_target_network()

    supervised = parts.supervise(policy)
    target, data_sources = parts.experience(policy, supervised)
    update_phase = GradientSteps(learner, data_sources, train_frequency(config, codecs))
    label = LABELS[config.transfer.mode]
    return parts.setup(
        label, description, update_phase, target, policy, supervised, start, pretraining_work()
    )


def _with_a_planner(config: PlannerConfig, parts: AgentParts) -> Setup:
    builder, members, every = parts.builder, len(parts.seeds), config.planner.every
    description = model.describe_planner(config, builder.codecs)
    logged = sum(len(s.experience) for s in parts.sources if isinstance(s.experience, Log))
    rows = logged + config.steps * (1 + builder.lanes(parts.sources))
    size = model.bytes_to_plan(description, rows, members)
    require_memory(size, builder.device, "a plan (see steps, transfer.ratio and kernel.landmarks)")

    blueprint = model.build_blueprint(description)
    planner = model.build_planner(config, blueprint, members)
    hopeful, greedy = (PlanPolicy(blueprint, planner.plans, each) for each in (True, False))
    supervised = parts.supervise(greedy)
    target, data_sources = parts.experience(hopeful, supervised)
    update_phase = Replanning(planner, data_sources, every, config.steps - config.steps % every)
    known = scorable_model(parts.targets.first)
    regret = known and Regret(*known, builder.codecs.observations, members)
    label = f"{config.method} {PLANNER_LABELS[config.transfer.mode]}"
    return parts.setup(label, description, update_phase, target, greedy, supervised, regret=regret)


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
