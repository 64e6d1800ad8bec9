"""The two methods that learn from a mentor's answers: a network, and exponential weights."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch

from trl_unlearn.agents.masking import masked
from trl_unlearn.agents.mentor.hedge import Hedger, VotingPolicy
from trl_unlearn.agents.mentor.imitation import ImitationSettings, Imitator
from trl_unlearn.agents.policy import GreedyPolicy
from trl_unlearn.configs.mentored import HedgeConfig, ImitationConfig, MentoredConfig
from trl_unlearn.core.codecs import Codecs
from trl_unlearn.core.errors import UserError
from trl_unlearn.core.interfaces import Policy
from trl_unlearn.core.memory import require_memory
from trl_unlearn.core.people import Queue
from trl_unlearn.core.personal import PersonalPart
from trl_unlearn.core.seeding import UniformStream, generator
from trl_unlearn.core.state import State, as_arrays, copy_into
from trl_unlearn.methods.base import Context
from trl_unlearn.methods.mentored.job import MentoredJob
from trl_unlearn.methods.rl.card import gate_parts
from trl_unlearn.methods.rl.collectors import sync_vector_env, target_slots
from trl_unlearn.methods.rl.environments import EnvFactory, Targets, open_target
from trl_unlearn.methods.rl.method import AgentMethod
from trl_unlearn.methods.rl.networks import build_network
from trl_unlearn.methods.rl.online import online_setup, open_roster, try_under_mentor
from trl_unlearn.methods.rl.placing import on_the_faster_device
from trl_unlearn.methods.rl.supervision import Supervision, cover_box
from trl_unlearn.methods.user_objects import UserObjects
from trl_unlearn.ops.slabs import HALVING_RATE, Cover, learning_rate
from trl_unlearn.rollout.collector import Collector
from trl_unlearn.rollout.exploration import EpsilonGreedy
from trl_unlearn.training.runner import Setup, starting

SLABS = "where the mentor's answers lie along each direction of its cover"


class ImitationMethod(AgentMethod[ImitationConfig]):
    """`method: mentored`: a network that predicts the mentor's action."""

    title = "Agent that imitates a mentor"

    def build(self, context: Context[ImitationConfig]) -> Setup:
        return _build(context)

    def policy(self, model: State, user_objects: UserObjects, device: torch.device) -> Policy:
        network = build_network(model, [0], user_objects)
        copy_into(network.member_weights(0), model["weights"])
        return GreedyPolicy(network.to(device))


class HedgeMethod(AgentMethod[ImitationConfig]):
    """`method: hedge`: exponential weights over a cover of slabs, as in Plaut et al."""

    title = "Agent that learned from a mentor by exponential weights"

    def build(self, context: Context[ImitationConfig]) -> Setup:
        return _build(context)

    def policy(self, model: State, user_objects: UserObjects, device: torch.device) -> Policy:
        arrays = as_arrays(model["weights"])
        return VotingPolicy(Cover(*map(arrays.pop, Cover._fields)), arrays["claims"][None])

    def personal_parts(self, model: State) -> Iterable[PersonalPart]:
        return [*gate_parts(model), (SLABS, ("weights", "claims"))]


def _build(context: Context[ImitationConfig]) -> Setup:
    config, seeds, notice = context.config, context.seeds, ""
    roster = open_roster(context)
    targets = open_target(context)
    names, codecs = [f"seed {seed}" for seed in seeds], targets.codecs
    if not codecs.actions.is_discrete:
        raise UserError(
            f"method {config.method} needs discrete actions, and env's are continuous (a Box): "
            "give sac a mentor.id, or use gymnasium.wrappers.DiscretizeAction"
        )
    slots = target_slots([Queue(roster, seed) for seed in seeds], names)
    vector_env = sync_vector_env(targets, slots, careful=True)
    people = [(roster, seed) for seed in seeds]
    supervision = Supervision(context, people, config.steps, Targets(targets, targets))
    description: State = {"method": config.method, "spaces": codecs.description}
    learner: Imitator | Hedger
    acting: Policy
    if isinstance(config, MentoredConfig):
        if config.network.kwargs and config.network.module is None:
            raise UserError("network.kwargs needs network.module")
        description |= {"network": config.network.model_dump(), "correction": None}
        if config.standardise:
            description["units"] = {"inputs": True}
        else:
            description["standardised"] = codecs.observations.is_numeric
        context, notice = _placed(context, description, codecs)
        network = build_network(description, seeds, context.user_objects).to(context.device)
        settings = ImitationSettings(
            **dict(config.imitation), batch_size=config.batch_size, lr=config.lr
        )
        generators = [generator(seed, "answers") for seed in seeds]
        learner = Imitator(network, supervision.answers, generators, settings)
        acting = masked(GreedyPolicy(network), codecs.observations)
        supervised = supervision.over(acting, {"pupil": learner}, learner.input_gradients)
    else:
        assert isinstance(config, HedgeConfig)
        learner = _hedger(config, seeds, targets, supervision)
        acting = masked(learner, codecs.observations)
        supervised = supervision.over(
            masked(learner.voting, codecs.observations), {"pupil": learner}
        )

    generators = [generator(seed, "target", "acting") for seed in seeds]
    never_random = EpsilonGreedy(acting, codecs.actions.count, np.zeros_like)
    collector = Collector(vector_env, generators, never_random, codecs, supervised.supervisor)
    if context.folder is None:
        with targets.first_use("at its first reset"):
            collector.begin()
        targets.warn_of_running_statistics()
        try_under_mentor(context, targets)
    selection = supervised.selection(context, targets, learner, description)
    job = MentoredJob(collector, selection, len(seeds))
    setup = online_setup(config, starting(job, supervision.save_demonstrations), config.method)
    return setup._replace(notice=notice, device=context.device)


def _placed(context: Context[Any], description: State, codecs: Codecs) -> tuple[Context[Any], str]:
    def forward() -> None:
        seen = np.zeros((1, 1, codecs.observations.width), codecs.observations.dtype)
        build_network(description, [0], context.user_objects).q_values(torch.from_numpy(seen))

    return on_the_faster_device(context, forward, context.config.batch_size, 1)


def _hedger(
    config: HedgeConfig, seeds: Sequence[int], targets: EnvFactory, supervision: Supervision
) -> Hedger:
    hedge, actions = config.hedge, targets.codecs.actions.count
    low, high = cover_box(config, targets.codecs.observations)
    tables = 8 * actions * (len(low) + hedge.directions) * hedge.cuts * (2 * len(seeds) + 6)
    require_memory(tables, torch.device("cpu"), "the cover (see hedge.cuts and hedge.directions)")
    slanted = generator(0, "cover").standard_normal((len(low), hedge.directions))
    cover = Cover.of_box(low, high, hedge.cuts, slanted)
    if hedge.rule == "halving":
        return Hedger(cover, actions, supervision.answers, lambda _step: HALVING_RATE, None)
    size, checks, answers = cover.size, supervision.rates.checks, supervision.answers
    uniforms = UniformStream(seeds, "slabs", actions)
    return Hedger(cover, actions, answers, lambda step: learning_rate(size, checks(step)), uniforms)
