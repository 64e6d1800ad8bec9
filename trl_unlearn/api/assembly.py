"""Builds the job of an agent that learns while it acts, with a network or by planning."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import torch

from trl_unlearn.agents.plans import PlanPolicy
from trl_unlearn.agents.policy import training_policy
from trl_unlearn.api import planners
from trl_unlearn.api.demonstrations import keep_demonstrations
from trl_unlearn.api.environments import Copies
from trl_unlearn.api.evaluators import make_evaluators
from trl_unlearn.api.learners import build_learner, cadence_of
from trl_unlearn.api.machine import require_memory
from trl_unlearn.api.models import build_network, describe_model
from trl_unlearn.api.provided import Provided
from trl_unlearn.api.setup import Setup, online_schedule
from trl_unlearn.api.sources import OpenSource, keep_sources, open_sources, source_environments
from trl_unlearn.api.starts import Pretraining, SharedStart
from trl_unlearn.api.supervision import Supervised, Supervision, supervise_seeds
from trl_unlearn.api.targets import open_targets
from trl_unlearn.api.workshop import Workshop
from trl_unlearn.configs.dqn import DqnConfig
from trl_unlearn.configs.planners import PlannerConfig
from trl_unlearn.core.errors import UserError
from trl_unlearn.core.interfaces import Policy
from trl_unlearn.core.log import Log
from trl_unlearn.core.people import Admits, Queue, Roster, source_visit
from trl_unlearn.core.state import State
from trl_unlearn.envs.models import scorable_model
from trl_unlearn.ops.schedules import next_multiple
from trl_unlearn.training.lessons import Bursts, Lessons, Material, Replanning
from trl_unlearn.training.online import OnlineJob
from trl_unlearn.training.regret import Regret
from trl_unlearn.training.run_folder import RunFolder
from trl_unlearn.training.shipping import Shipping
from trl_unlearn.training.streams import Stream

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
class _Makings:
    """What either kind of agent is made from."""

    shop: Workshop
    seeds: Sequence[int]
    roster: Roster
    targets: Copies
    sources: Sequence[OpenSource]
    supervision: Supervision | None
    is_new: bool

    def supervise(self, greedy: Policy) -> Supervised | None:
        return self.supervision.over(greedy) if self.supervision else None

    def experience(self, policy: Policy, supervised: Supervised | None) -> tuple[Stream, Material]:
        shop, seeds, names = self.shop, self.seeds, [f"seed {seed}" for seed in self.seeds]
        fed = [] if shop.config.transfer.mode == "finetune" else self.sources
        shop.require_memory(len(seeds), 1 + shop.lanes(fed))
        queues = [Queue(self.roster, seed) for seed in seeds]
        target = shop.target(
            self.targets,
            queues,
            seeds,
            names,
            policy,
            supervised.supervisor if supervised else None,
        )
        feeds = [shop.feed(source, seeds, names, policy) for source in fed]
        if self.is_new:
            # The reset is the one that training begins with, so no person gets an extra episode.
            opened = [self.targets, *(source.experience for source in fed)]
            for copies, own in zip(opened, [target, *(f.experience for f in feeds)], strict=True):
                if isinstance(copies, Copies) and isinstance(own, Stream):
                    with copies.first_use("at its first reset"):
                        own.collector.begin()
            try_out(shop.config, self.targets, self.sources[len(fed) :], shop.config.steps)
        return target, Material(names, target.memory, feeds, shop.guard(len(seeds)))

    def setup(
        self,
        label: str,
        description: State,
        lessons: Lessons,
        target: Stream,
        greedy: Policy,
        supervised: Supervised | None,
        start: SharedStart | None = None,
        prelude: Iterable[None] = (),
        regret: Regret | None = None,
    ) -> Setup:
        config = self.shop.config
        shipping = Shipping(lessons.learner, description, config.eval.keep_best)
        mentor, evaluators = None, []
        if supervised:
            _, mentor, greedy, shipped = supervised
            shipping = Shipping(lessons.learner, description, config.eval.keep_best, shipped)
        if config.eval.every:
            evaluators = make_evaluators(config, self.seeds, self.targets, greedy, mentor)
        job = OnlineJob(lessons, target, shipping, evaluators, prelude=prelude, regret=regret)

        def furnish(folder: RunFolder) -> None:
            keep_sources(self.sources, folder)
            if self.supervision:
                keep_demonstrations(self.supervision.demonstrations, folder)
            if start:
                start.keep_in(folder)

        has_bar = not config.mentor.is_a_person
        return Setup(job, online_schedule(config), label, furnish, has_bar=has_bar)


def assemble_agents(
    config: DqnConfig | PlannerConfig,
    seeds: Sequence[int],
    provided: Provided,
    admits: Admits,
    device: torch.device,
    cleanup: ExitStack,
    resumed: RunFolder | None,
) -> Setup:
    """A mistake in the set-up shows here, before a file is written."""
    roster = require_people(Roster(config.roster, admits))
    targets = open_targets(config, provided, cleanup)
    environments = source_environments(config, provided, targets, cleanup)
    sources = open_sources(config, environments, targets, targets.codecs, admits, resumed)
    if isinstance(config, DqnConfig):
        capacity = min(config.dqn.buffer_size, config.steps)
    else:
        capacity, device = config.steps, torch.device("cpu")
    shop = Workshop(config, targets.codecs, device, config.steps, capacity)
    supervision = None
    if config.mentor.is_given:
        supervision = supervise_seeds(config, seeds, provided, targets, roster, resumed)
    makings = _Makings(shop, seeds, roster, targets, sources, supervision, resumed is None)
    if isinstance(config, DqnConfig):
        return _with_a_network(config, makings, provided, resumed)
    return _with_a_planner(config, makings)


def _with_a_network(
    config: DqnConfig, makings: _Makings, provided: Provided, resumed: RunFolder | None
) -> Setup:
    codecs, device, start = makings.shop.codecs, makings.shop.device, None
    description = describe_model(config, codecs)
    network = build_network(description, makings.seeds, provided).to(device)
    learner, policy = build_learner(config, network), training_policy(network, codecs.observations)
    if config.has_start:
        pretraining = Pretraining(config, description, provided, device)
        start = SharedStart(config, pretraining, makings.sources, resumed)
        if config.exclude_users and config.transfer.start and start.has_people:
            raise UserError("exclude_users cannot reach what transfer.start learned from people")

    def prelude() -> Iterator[None]:
        if start:
            yield from start.applied_to(network, len(makings.seeds))
            learner.sync_target_network()

    supervised = makings.supervise(policy)
    target, material = makings.experience(policy, supervised)
    lessons = Bursts(learner, material, cadence_of(config, codecs))
    label = LABELS[config.transfer.mode]
    return makings.setup(label, description, lessons, target, policy, supervised, start, prelude())


def _with_a_planner(config: PlannerConfig, makings: _Makings) -> Setup:
    shop, members, every = makings.shop, len(makings.seeds), config.planner.every
    description = planners.describe_planner(config, shop.codecs)
    logged = sum(len(s.experience) for s in makings.sources if isinstance(s.experience, Log))
    rows = logged + config.steps * (1 + shop.lanes(makings.sources))
    size = planners.bytes_to_plan(description, rows, members)
    require_memory(size, shop.device, "a plan (see steps, transfer.ratio and kernel.landmarks)")

    blueprint = planners.build_blueprint(description)
    planner = planners.build_planner(config, blueprint, members)
    hopeful, greedy = (PlanPolicy(blueprint, planner.plans, each) for each in (True, False))
    supervised = makings.supervise(greedy)
    target, material = makings.experience(hopeful, supervised)
    lessons = Replanning(planner, material, every, config.steps - config.steps % every)
    known = scorable_model(makings.targets.first)
    regret = known and Regret(*known, shop.codecs.observations, members)
    label = f"{config.method} {PLANNER_LABELS[config.transfer.mode]}"
    return makings.setup(label, description, lessons, target, greedy, supervised, regret=regret)


def require_people(roster: Roster) -> Roster:
    if roster.is_empty:
        raise UserError("no one would be left in the roster")
    return roster


def try_out(
    config: DqnConfig | PlannerConfig,
    targets: Copies | None,
    sources: Sequence[OpenSource],
    member_steps: int,
) -> None:
    if targets and config.eval.every and not config.mentor.is_given:  # It takes a step ungated.
        targets.try_an_evaluation()
    if targets:
        targets.warn_of_running_statistics()
    for source in sources:
        if isinstance(source.experience, Copies):
            source.experience.try_a_visit(source_visit(config.seed, 0, 0))
    if isinstance(config, PlannerConfig):
        if config.planner.every > member_steps:
            logger.warning("the run ends before any plan: see planner.every")
    elif next_multiple(config.dqn.warmup, config.dqn.train_every) > member_steps:
        logger.warning("the run ends before any update: see dqn.warmup and dqn.train_every")
    for note in config.transfer.unused():
        logger.warning(note)
