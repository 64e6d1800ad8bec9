"""Builds the job that a noisy config describes, and says what its noise will cost."""

import functools
import logging
import math
from collections.abc import Callable

import torch

from trl_unlearn.configs.noisy import NoisyConfig
from trl_unlearn.core.codecs import Codecs
from trl_unlearn.core.errors import UserError
from trl_unlearn.core.interfaces import Array, Metrics
from trl_unlearn.core.memory import require_memory
from trl_unlearn.core.people import Queue, Roster
from trl_unlearn.core.seeding import generator
from trl_unlearn.core.state import State
from trl_unlearn.envs.masks import TO_IGNORE
from trl_unlearn.envs.models import known_model
from trl_unlearn.methods.base import Context
from trl_unlearn.methods.noisy.bounds import find_reward_bound
from trl_unlearn.methods.noisy.encoder import build_codes, fit_encoder, play_at_random
from trl_unlearn.methods.rl.environments import EnvFactory, open_target
from trl_unlearn.methods.rl.evaluators import evaluation_seeds
from trl_unlearn.methods.rl.online import plain_schedule
from trl_unlearn.noisy_counts.codes import Codes, TablePolicy
from trl_unlearn.noisy_counts.counting import TransitionCounter, largest_norm
from trl_unlearn.noisy_counts.episodes import Episodes, Player
from trl_unlearn.noisy_counts.job import Member, NoisyJob
from trl_unlearn.noisy_counts.ucb import NoisyUcb, UcbSettings
from trl_unlearn.ops import coupling, planning
from trl_unlearn.rollout.evaluation import MAX_COPIES, EpisodeEvaluator
from trl_unlearn.training.runner import Setup, starting

logger = logging.getLogger(__name__)

# With fewer visits to a state and action than this many noise deviations, little is learnt.
VISITS_PER_NOISE = 20


class TrueModel:
    """Computes exact policy values from a task's known MDP, up to `horizon`."""

    def __init__(self, model: planning.Mdp, horizon: int) -> None:
        self._model, self._horizon = model, horizon
        self.optimal = planning.optimal_value(model, horizon)

    def value(self, actions: Array, exploration: float = 0.0) -> float:
        return planning.policy_value(self._model, actions[: self._horizon], exploration)


def build_noisy(context: Context[NoisyConfig]) -> Setup:
    config, seeds, user_objects = context.config, context.seeds, context.user_objects
    # A checkpoint will bring the encoder's weights, and the reward's bound.
    is_fitted = context.folder is not None and context.folder.checkpoint.exists()
    targets = open_target(context)
    if targets.codecs.observations.mask is not None:
        raise UserError(
            "env has an action mask, and method noisy cannot honour one, since its counts do not "
            f"record masks: use method sharded or tabular; {TO_IGNORE}"
        )
    codecs, horizon = targets.codecs, config.planner.horizon
    roster = Roster(config.roster, context.user_filter)
    description = {
        "method": config.method,
        "spaces": codecs.description,
        "codes": config.encoder.codes,
        "network": config.network.model_dump(),
    }
    if config.standardise and config.encoder.codes and config.network.module is None:
        description["units"] = {"inputs": True}  # The user's own encoder reads raw inputs.
    encoders = [build_codes(description, seed, user_objects, context.device) for seed in seeds]
    costs = _costs(config, _counter(config, codecs, encoders[0][0], 1.0), codecs)
    what = f"with {config.episodes_in(config.steps) // config.leaf:,} releases, the learner"
    advice = "(raise unlearning.leaf, or take fewer states or encoder.codes)"
    require_memory(len(seeds) * costs["memory"], torch.device("cpu"), f"{what} {advice}")
    if context.folder is None:
        _try_out(config, targets, roster, costs, encoders[0][0])

    truth = None
    if config.encoder.codes is None and (known := known_model(targets.first)):
        truth = TrueModel(known[0], min(known[1], horizon))
    planner, player = config.planner, Player(targets.make, codecs)
    settings = UcbSettings(
        config.leaf,
        config.unlearning.release == "tree",
        costs["sigma"],
        planner.threshold,
        planner.sampling_bonus,
        planner.noise_bonus,
        planner.exploration,
    )
    members = []
    for seed, (codes, weights) in zip(seeds, encoders, strict=True):
        bound = planner.reward_bound or 1.0
        if not is_fitted:
            bound = _calibrate(config, seed, targets, player, weights)
        learner = NoisyUcb(
            seed,
            settings,
            _counter(config, codecs, codes, bound),
            Episodes.empty(config.episodes_in(config.steps), horizon, codecs.observations),
            player,
            functools.partial(roster.visits, seed, skip_empty=False),
            truth.value if truth else None,
        )
        members.append(Member(learner, weights, _evaluator(config, seed, targets, truth)))

    optimal = truth.optimal if truth else None
    job = NoisyJob(
        members,
        horizon,
        optimal,
        description,
        {"unlearning": costs},
        checks_bound=planner.reward_bound is None,
    )
    schedule = plain_schedule(config, math.ceil(config.planned_steps / 100))
    label = "noisy UCB-VI" if settings.sigma else "UCB-VI"
    return Setup(starting(job), schedule, label, notice=_notice(costs))


def _calibrate(
    config: NoisyConfig, seed: int, targets: EnvFactory, player: Player, weights: State
) -> float:
    """Fit any built-in encoder's `weights`, and return the reward's bound. Neither sees a user."""
    rng, needs_encoder = generator(seed, "encoder"), weights and config.network.module is None
    what = (
        "the encoder's episodes"
        if needs_encoder
        else "the episodes that stand in for planner.reward_bound"
    )

    @functools.cache
    def random_play() -> Episodes:
        with targets.first_use(f"in {what}, which are reset without options"):
            return play_at_random(config, seed, targets.codecs, player, rng)

    if needs_encoder:
        fit_encoder(config, targets.codecs, random_play(), rng, weights)
    return config.planner.reward_bound or find_reward_bound(targets.first, random_play)


def _counter(config: NoisyConfig, codecs: Codecs, codes: Codes, bound: float) -> TransitionCounter:
    planner = config.planner
    norm = min(config.unlearning.clip or math.inf, largest_norm(planner.horizon, planner.by_step))
    actions = codecs.actions.count
    return TransitionCounter(codes, actions, planner.horizon, planner.by_step, bound, norm)


def _costs(config: NoisyConfig, counter: TransitionCounter, codecs: Codecs) -> State:
    def nodes_on_a_path(steps: int) -> int:
        leaves = config.episodes_in(steps) // config.leaf
        return leaves.bit_length() if config.unlearning.release == "tree" else 1

    rho = config.unlearning.rho or 1.0
    sigma = coupling.noise_scale(counter.norm, nodes_on_a_path(config.planned_steps), rho)
    episodes, nodes = config.episodes_in(config.steps), nodes_on_a_path(config.steps)
    leaves = episodes // config.leaf
    one = Episodes.empty(1, counter.horizon, codecs.observations)
    # Each release is held clean and noisy, and copied to be saved. Planning takes a few tables.
    tables = (3 * leaves + 6) * math.prod(counter.shape) * 8
    terms = nodes if config.unlearning.release == "tree" else leaves
    return {
        "rho": rho,
        "sigma": sigma,
        "episode_norm": counter.norm,
        "releases": leaves,
        "count_noise": sigma * math.sqrt(terms),
        "replay_probability": coupling.replay_bound([counter.norm] * nodes, sigma),
        "memory": tables + 2 * episodes * sum(column.nbytes for column in one),
    }


def _notice(costs: State) -> str:
    return (
        f"At rho {costs['rho']:g}, a count has noise of up to ±{costs['count_noise']:,.0f}, the "
        f"learner needs up to {costs['memory'] / 1e6:,.0f} MB, and deleting an episode replays "
        f"the later ones with a chance of up to {costs['replay_probability']:.2f}."
    )


def _try_out(
    config: NoisyConfig, targets: EnvFactory, roster: Roster, costs: State, codes: Codes
) -> None:
    if not roster.is_empty:
        targets.try_a_visit(Queue(roster, config.seed)(0))
    if config.eval.every:
        targets.try_an_evaluation()
    targets.warn_of_running_statistics()
    blocks = config.planner.horizon if config.planner.by_step else 1
    visits = config.steps / (blocks * codes.count * targets.codecs.actions.count)
    if visits < VISITS_PER_NOISE * costs["count_noise"]:
        logger.warning(
            "a state and action get %.3g visits at most on average, against noise of ±%.3g: "
            "expect to learn little without more steps, fewer states or a larger unlearning.rho",
            visits,
            costs["count_noise"],
        )


def _evaluator(
    config: NoisyConfig, seed: int, targets: EnvFactory, truth: TrueModel | None
) -> Callable[[TablePolicy], Metrics]:
    seeds = evaluation_seeds(seed, config.eval.episodes if config.eval.every else 0)
    envs, horizon = [targets.make() for _ in seeds[:MAX_COPIES]], config.planner.horizon

    def evaluate(policy: TablePolicy) -> Metrics:
        (metrics,) = EpisodeEvaluator([envs], [seeds], targets.codecs, policy, horizon, True)()
        if truth:
            metrics.scalars["eval/value"] = value = truth.value(policy.q.argmax(1))
            if truth.optimal > 0:
                metrics.scalars["eval/value_share"] = value / truth.optimal
        return metrics

    return evaluate
