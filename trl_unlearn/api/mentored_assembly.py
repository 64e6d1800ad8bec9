"""Builds the job of an agent that learns from a mentor's answers alone."""

import functools
from collections.abc import Sequence
from contextlib import ExitStack

import numpy as np
import torch

from trl_unlearn.agents.hedge import Hedger
from trl_unlearn.agents.imitation import Imitator, Practice
from trl_unlearn.agents.policy import GreedyPolicy
from trl_unlearn.api.assembly import require_people
from trl_unlearn.api.collectors import local_fleet, target_routes
from trl_unlearn.api.demonstrations import keep_demonstrations
from trl_unlearn.api.environments import Copies
from trl_unlearn.api.evaluators import make_evaluators
from trl_unlearn.api.machine import require_memory
from trl_unlearn.api.models import build_network
from trl_unlearn.api.provided import Provided
from trl_unlearn.api.setup import Setup, online_schedule
from trl_unlearn.api.supervision import Supervision, supervise_seeds
from trl_unlearn.configs.mentored import HedgeConfig, MentoredConfig, PupilConfig
from trl_unlearn.core.errors import UserError
from trl_unlearn.core.interfaces import Array, Policy
from trl_unlearn.core.people import Admits, Queue, Roster
from trl_unlearn.core.seeding import Dice, generator
from trl_unlearn.core.state import State
from trl_unlearn.ops.slabs import HALVING_RATE, Cover, learning_rate
from trl_unlearn.training.collector import Collector
from trl_unlearn.training.mentored import MentoredJob
from trl_unlearn.training.run_folder import RunFolder
from trl_unlearn.training.shipping import Shipping


def assemble_mentored(
    config: PupilConfig,
    seeds: Sequence[int],
    provided: Provided,
    admits: Admits,
    device: torch.device,
    cleanup: ExitStack,
    resumed: RunFolder | None,
) -> Setup:
    """A mistake in the set-up shows here, before a file is written."""
    roster = require_people(Roster(config.roster, admits))
    targets = Copies(provided.target_factory(config), "env", cleanup)
    names, codecs = [f"seed {seed}" for seed in seeds], targets.codecs
    routes = target_routes([Queue(roster, seed) for seed in seeds], names)
    fleet = local_fleet(targets, routes, careful=True)
    supervision = supervise_seeds(config, seeds, provided, targets, roster, resumed)
    description: State = {"method": config.method, "spaces": codecs.description}
    pupil: Imitator | Hedger
    acting: Policy
    if isinstance(config, MentoredConfig):
        description |= _describe_network(config, targets)
        network = build_network(description, seeds, provided).to(device)
        practice = Practice(**dict(config.imitation), batch_size=config.batch_size, lr=config.lr)
        generators = [generator(seed, "answers") for seed in seeds]
        pupil = Imitator(network, supervision.answers, generators, practice)
        acting = GreedyPolicy(network, device)
        supervised = supervision.over(acting, {"pupil": pupil}, pupil.slopes)
    else:
        assert isinstance(config, HedgeConfig)
        acting = pupil = _hedger(config, seeds, targets, supervision)
        supervised = supervision.over(pupil.voting, {"pupil": pupil})

    generators = [generator(seed, "target", "acting") for seed in seeds]
    collector = Collector(fleet, generators, acting, codecs, supervised.supervisor)
    if resumed is None:
        with targets.first_use("at its first reset"):
            collector.begin()
        targets.warn_of_running_statistics()
    evaluators = []
    if config.eval.every:
        evaluators = make_evaluators(config, seeds, targets, supervised.gated, supervised.mentor)
    shipping = Shipping(pupil, description, config.eval.keep_best, supervised.shipped)
    job = MentoredJob(collector, len(seeds), shipping, evaluators)
    furnish = functools.partial(keep_demonstrations, supervision.demonstrations)
    has_bar = not config.mentor.is_a_person
    return Setup(job, online_schedule(config), config.method, furnish, has_bar=has_bar)


def _describe_network(config: MentoredConfig, targets: Copies) -> State:
    if config.network.kwargs and config.network.module is None:
        raise UserError("network.kwargs needs network.module")
    return {
        "network": config.network.model_dump(),
        "correction": None,
        "standardised": targets.codecs.observations.is_numeric,
    }


def _hedger(
    config: HedgeConfig, seeds: Sequence[int], targets: Copies, supervision: Supervision
) -> Hedger:
    hedge, actions = config.hedge, targets.codecs.actions.count
    low, high = _bounds(config, targets)
    tables = 8 * actions * (len(low) + hedge.directions) * hedge.cuts * (2 * len(seeds) + 6)
    require_memory(tables, torch.device("cpu"), "the cover (see hedge.cuts and hedge.directions)")
    slanted = generator(0, "cover").standard_normal((len(low), hedge.directions))
    cover = Cover.of_box(low, high, hedge.cuts, slanted)
    if hedge.rule == "halving":
        return Hedger(cover, actions, supervision.answers, lambda _step: HALVING_RATE, None)
    size, checks = cover.size, supervision.rates.checks
    return Hedger(
        cover,
        actions,
        supervision.answers,
        lambda step: learning_rate(size, checks(step)),
        Dice(seeds, "slabs", actions),
    )


def _bounds(config: HedgeConfig, targets: Copies) -> tuple[Array, Array]:
    codec, bounds = targets.codecs.observations, []
    for name, default in zip(("low", "high"), targets.bounds(), strict=True):
        given = getattr(config.hedge, name)
        if isinstance(given, list) and len(given) != codec.size:
            raise UserError(
                f"hedge.{name} has {len(given)} entries, and an observation {codec.size}"
            )
        bounds.append(default if given is None else np.full(codec.size, given))
    low, high = bounds
    if not (np.isfinite(high - low) & (low < high)).all():
        raise UserError("the cover needs a finite box: set hedge.low, and hedge.high above it")
    return low, high
