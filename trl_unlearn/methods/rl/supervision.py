"""Puts any policy under a mentor, its demonstrations and a gate."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from trl_unlearn.agents.mentor import distances
from trl_unlearn.agents.mentor.gate import FitMetrics, Gate, GatedPolicy, GateKeeper
from trl_unlearn.configs.agents import ActingConfig
from trl_unlearn.configs.mentor import ACTION_RADIUS, GateSection
from trl_unlearn.configs.mentored import HedgeConfig
from trl_unlearn.core.answers import BEFORE_THE_RUN, Answers
from trl_unlearn.core.codecs import ActionCodec, BoxCodec, Codecs, ObservationCodec
from trl_unlearn.core.errors import UserError
from trl_unlearn.core.interfaces import Array, Listener, Mentor, Metrics, Policy, Weights
from trl_unlearn.core.log import Log
from trl_unlearn.core.memory import require_memory
from trl_unlearn.core.people import NOBODY, Queue, Roster
from trl_unlearn.core.seeding import UniformStream
from trl_unlearn.core.state import State
from trl_unlearn.data.demonstrations import read_demonstrations
from trl_unlearn.data.ids import settle_ids
from trl_unlearn.data.stored import load_log
from trl_unlearn.methods.base import Context
from trl_unlearn.methods.rl.environments import EnvFactory, Targets
from trl_unlearn.methods.rl.evaluators import make_evaluators
from trl_unlearn.methods.rl.mentors import open_mentor
from trl_unlearn.methods.rl.sources import keep_log
from trl_unlearn.ops.asking import Rates
from trl_unlearn.rollout.env_runner import EnvRunner
from trl_unlearn.rollout.supervisor import MentorBaseline, Supervisor
from trl_unlearn.store.run_folder import RunFolder
from trl_unlearn.training.best_model import ModelSelection

MAX_ENTRIES = 1024
# A bound this large is a float's own limit, which some spaces give in place of an infinity.
NO_BOUND = 1e37
NEEDS_A_BOX = "the cover needs a finite box: set hedge.low, and hedge.high above it"


class Supervised(NamedTuple):
    """A `policy` under any gate, and the `supervisor` that asks the `mentor` during training.

    `extras` returns what a member's model file holds of the gate.
    """

    policy: Policy
    supervisor: Supervisor | None = None
    mentor: Mentor | None = None
    extras: Callable[[int], State] = lambda _member: {}

    def selection(
        self,
        context: Context[Any],
        env_factory: EnvFactory,
        learner: Weights,
        description: State,
        favours_start: bool = False,
    ) -> ModelSelection:
        """Return what evaluates this policy, and chooses which of the learner's weights to save."""
        config, seeds = context.config, context.seeds
        evaluators = make_evaluators(config, seeds, env_factory, self.policy, self.mentor)
        if evaluators and (supervisor := self.supervisor):

            def learn_from_demonstrations() -> list[Metrics]:
                supervisor.begin()  # An evaluation at step 0 may come before any collecting.
                return [Metrics() for _ in seeds]

            evaluators = [learn_from_demonstrations, *evaluators]
        return ModelSelection(
            *(learner, description, len(seeds), evaluators, config.eval.keep_best, self.extras),
            favours_start=favours_start,
        )


class Supervision:
    """A mentor, and its answers to each of the context's members, which are seeds or shards.

    Each member takes `steps` steps with its own `people`: a roster, and the seed of its resets.
    """

    def __init__(
        self,
        context: Context[Any],
        people: Sequence[tuple[Roster, int]],
        steps: int,
        targets: Targets,
    ) -> None:
        config: ActingConfig = context.config
        self._config, self._seeds, self._people = config, context.seeds, people
        self._targets, keys, codecs = targets.training, config.mentor, targets.own.codecs
        _require_fitting(config, codecs, len(people))
        self._of_actions = _of_actions(config.gate, codecs.actions)
        self._shown, codec = _find_demonstrations(context, codecs), codecs.observations
        self.mentor = open_mentor(keys, context.user_objects, targets.own)
        self.rates = Rates(steps, codec.size, keys.doubling, keys.checks, config.gate.radius)
        self.answers = [Answers(codecs) for _ in people]
        if self._shown is not None:
            for answers in self.answers:
                answers.add(
                    len(self._shown),
                    observation=self._shown.steps["observation"],
                    action=self._shown.steps["action"],
                    step=BEFORE_THE_RUN,
                    user=NOBODY,
                    is_check=True,
                    is_unfamiliar=True,
                )

    def save_demonstrations(self, folder: RunFolder) -> None:
        if self._shown is not None:
            keep_log(self._shown, folder, folder.demonstrations)

    def pooled_gate(self, answers: Sequence[State], step: int) -> State:
        """Return the arguments of a `Gate` that remembers all of these saved `Answers`."""
        observations, actions = (
            np.concatenate([self.answers[0][name][:0], *(own[name].numpy() for own in answers)])
            for name in ("observation", "action")
        )
        (metric,) = self._metrics(None)([observations])
        radius = np.array(self.rates.radius(step), float)
        known = State(observations=observations, actions=actions, metric=metric, radius=radius)
        return known | self._of_actions

    def gated(self, policy: Policy, gates: Sequence[Gate]) -> GatedPolicy:
        return GatedPolicy(policy, gates, self._config.gate.substitute)

    def over(
        self,
        policy: Policy,
        learners: Mapping[str, Listener] = {},
        input_gradients: Callable[[], Array] | None = None,
    ) -> Supervised:
        """Put a policy under the mentor and any gate.

        `learners` learn from the answers, and a learned distance follows one's `input_gradients`.
        """
        config = self._config
        if not config.gate.enabled:
            supervisor = self._supervisor(lambda _seen, proposed: proposed, learners)
            return Supervised(policy, supervisor, self.mentor)
        remembers_checks = not isinstance(config, HedgeConfig)
        metrics = self._metrics(input_gradients)
        keeper = GateKeeper(self.answers, metrics, self.rates, remembers_checks, self._of_actions)
        gated = self.gated(policy, keeper.gates)
        return Supervised(
            gated,
            self._supervisor(gated.screen, {**learners, "gate": keeper}),
            self.mentor,
            lambda member: {"gate": keeper.model(member), "substitutes": gated.substitutes},
        )

    def _supervisor(
        self, screen: Callable[[Array, Array], Array], listeners: Mapping[str, Listener]
    ) -> Supervisor:
        keys, targets = self._config.mentor, self._targets
        runners = [
            EnvRunner(targets.make(), targets.codecs, Queue(*own), "the mentor's copy", True)
            for own in (self._people if keys.regret else ())
        ]
        uniforms = UniformStream(self._seeds, "checks", 1)
        baseline = MentorBaseline(runners) if runners else None
        return Supervisor(
            self.mentor, self.answers, screen, listeners, self.rates, uniforms, baseline, keys.map
        )

    def _metrics(self, input_gradients: Callable[[], Array] | None) -> FitMetrics:
        config, codec = self._config, self._targets.codecs.observations
        gate, is_category = config.gate, codec.is_category
        standardise = config.value_of("standardise") is not False
        if gate.distance == "plain":
            return distances.plain(_plain_units(config, codec), is_category, standardise)
        if gate.distance == "scaled":
            return distances.scaled(is_category, standardise)
        if input_gradients is None or is_category.any():
            raise UserError(
                "gate.distance learned needs a config with `method: mentored`, such as "
                "ask_for_help_track, and no categories"
            )
        return distances.learned(input_gradients, standardise)


def _of_actions(gate: GateSection, codec: ActionCodec) -> State:
    """Return the arguments by which a `Gate` compares continuous actions. Others need none."""
    if not isinstance(codec, BoxCodec):
        if gate.action_radius != ACTION_RADIUS:
            raise UserError("gate.action_radius is for continuous actions, and env's are discrete")
        return {}
    if gate.enabled and not (np.abs([codec.low, codec.high]) < NO_BOUND).all():
        raise UserError(
            "gate.action_radius is a share of each action's range, and env's actions have no "
            "finite bounds: give its action space some"
        )
    share = np.array(gate.action_radius, float)
    return {"near_actions": {"share": share, "ranges": codec.high - codec.low}}


def _plain_units(config: ActingConfig, codec: ObservationCodec) -> Array:
    """Return what a plain distance divides by. The paper's radius is for a box of unit sides."""
    if config.gate.units is not None or config.gate.radius is not None:
        return np.asarray(config.gate.units or 1.0)
    assert isinstance(config, HedgeConfig)
    low, high = cover_box(config, codec)
    if (high - low > NO_BOUND).any():
        raise UserError(NEEDS_A_BOX)
    return high - low


def cover_box(config: HedgeConfig, codec: ObservationCodec) -> tuple[Array, Array]:
    """Return the low and the high corner of the box in which Hedge's slabs lie."""
    bounds = []
    for name, default in zip(("low", "high"), codec.bounds, strict=True):
        given = getattr(config.hedge, name)
        if isinstance(given, list) and len(given) != codec.size:
            raise UserError(
                f"hedge.{name} has {len(given)} entries, and an observation {codec.size}"
            )
        bounds.append(default if given is None else np.full(codec.size, given))
    low, high = bounds
    if not (np.isfinite(high - low) & (low < high)).all():
        raise UserError(NEEDS_A_BOX)
    return low, high


def _require_fitting(config: ActingConfig, codecs: Codecs, members: int) -> None:
    size, units = codecs.observations.size, config.gate.units
    if size > MAX_ENTRIES:
        raise UserError(
            f"an observation has {size:,} entries, and a gate takes up to {MAX_ENTRIES:,}: "
            "encode it in a wrapper"
        )
    if isinstance(units, list) and len(units) != size:
        raise UserError(f"gate.units has {len(units)} entries, and an observation {size}")
    if units not in (1, None) and config.gate.distance != "plain":
        raise UserError("gate.units is for gate.distance=plain")
    if not all(-size <= at < size for at in config.mentor.map):
        raise UserError(f"mentor.map names an entry that an observation of {size} lacks")
    require_memory(8 * members * size**2, torch.device("cpu"), "the gates (see seeds)")


def _find_demonstrations(context: Context[Any], codecs: Codecs) -> Log | None:
    """Read the run's copy or the user's file, unless a checkpoint has them among the answers."""
    config, user_filter, folder = context.config, context.user_filter, context.folder
    keys = config.mentor
    if keys.demonstrations is None or (folder and folder.checkpoint.exists()):
        return None
    if folder and folder.demonstrations.exists():
        return load_log(folder.demonstrations)
    path = keys.table(keys.demonstrations, "mentor")
    needs_users = keys.user_column is not None and bool(config.exclude_users)
    shown = read_demonstrations(
        path,
        codecs,
        keys.user_column,
        needs_users,
        user_filter,
        folder is None,
        keys.log_keys("mentor"),
    )
    settle_ids({"roster": [*filter(None, config.roster or ())], str(path): shown.users})
    observations = shown.steps["observation"]
    low, high = codecs.observations.bounds.astype(np.result_type(observations, np.float32))
    if len(outside := np.argwhere((observations < low) | (observations > high))):
        row, entry = outside[0]
        raise UserError(
            f"{path} has {observations[row, entry]:g} for obs_{entry}, and the environment's "
            f"go from {low[entry]:g} to {high[entry]:g}"
        )
    return shown
