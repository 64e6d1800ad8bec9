"""Puts any policy under a mentor and a gate."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from trl_unlearn.agents.mentor import distances
from trl_unlearn.agents.mentor.gate import FitMetrics, GatedPolicy, GateKeeper
from trl_unlearn.configs.agents import ActingConfig
from trl_unlearn.configs.mentored import HedgeConfig
from trl_unlearn.core.answers import BEFORE_THE_RUN, Answers
from trl_unlearn.core.errors import UserError
from trl_unlearn.core.interfaces import Array, Listener, Mentor, Policy
from trl_unlearn.core.log import Log
from trl_unlearn.core.memory import require_memory
from trl_unlearn.core.people import NOBODY, Queue, Roster
from trl_unlearn.core.seeding import UniformStream
from trl_unlearn.core.spaces import ObservationCodec
from trl_unlearn.core.state import State
from trl_unlearn.methods.rl.demonstrations import find_demonstrations
from trl_unlearn.methods.rl.environments import EnvFactory
from trl_unlearn.methods.rl.mentors import open_mentor
from trl_unlearn.methods.user_objects import UserObjects
from trl_unlearn.ops.asking import Rates
from trl_unlearn.rollout.env_runner import EnvRunner
from trl_unlearn.rollout.supervisor import Supervisor, Twins
from trl_unlearn.store.run_folder import RunFolder
from trl_unlearn.training.devices import resolve_device

MAX_ENTRIES = 1024


class Supervised(NamedTuple):
    """`gated` is the policy as it ships, and `shipped` what a member's model file gains."""

    supervisor: Supervisor
    mentor: Mentor
    gated: Policy
    shipped: Callable[[int], State]


def supervise_seeds(
    config: ActingConfig,
    seeds: Sequence[int],
    user_objects: UserObjects,
    targets: EnvFactory,
    roster: Roster,
    resumed: RunFolder | None,
) -> "Supervision":
    shown = find_demonstrations(config, targets, roster.user_filter, resumed)
    people = [(roster, seed) for seed in seeds]
    return Supervision(config, seeds, people, config.steps, user_objects, targets, shown)


class Supervision:
    """Its members are seeds or shards, each of which takes `steps` steps with its own people."""

    def __init__(
        self,
        config: ActingConfig,
        seeds: Sequence[int],
        people: Sequence[tuple[Roster, int]],
        steps: int,
        user_objects: UserObjects,
        targets: EnvFactory,
        demonstrations: Log | None = None,
    ) -> None:
        self._config, self._seeds, self._targets, self._people = config, seeds, targets, people
        keys, codec = config.mentor, targets.codecs.observations
        _require_fitting(config, codec, len(seeds))
        self.mentor, self.demonstrations = open_mentor(keys, user_objects, targets), demonstrations
        self.rates = Rates(steps, codec.size, keys.doubling, keys.checks, config.gate.radius)
        self.answers = [Answers(codec) for _ in seeds]
        if demonstrations is not None:
            self._demonstrate(demonstrations)

    def _demonstrate(self, shown: Log) -> None:
        for answers in self.answers:
            answers.add(
                len(shown),
                observation=shown.steps["observation"],
                action=shown.steps["action"],
                step=BEFORE_THE_RUN,
                user=NOBODY,
                is_check=True,
                is_unfamiliar=True,
            )

    def pooled_gate(self, answers: Sequence[State], step: int) -> State:
        """The arguments of the `Gate` that remembers all of these, as `Answers` saves them."""
        observations, actions = (
            np.concatenate([self.answers[0][name][:0], *(own[name].numpy() for own in answers)])
            for name in ("observation", "action")
        )
        (metric,) = self._metrics(None)([observations])
        radius = np.array(self.rates.radius(step), float)
        return {
            "observations": observations,
            "actions": actions,
            "metric": metric,
            "radius": radius,
        }

    def over(
        self,
        policy: Policy,
        learners: Mapping[str, Listener] = {},
        input_gradients: Callable[[], Array] | None = None,
    ) -> Supervised:
        """`pupils` learn from the answers. A learned distance follows the `slopes` of one."""
        config, substitute = self._config, self._config.gate.substitute
        if not config.gate.enabled:
            supervisor = self._supervisor(lambda _seen, proposed: proposed, learners)
            return Supervised(supervisor, self.mentor, policy, lambda _member: {})
        remembers_checks = not isinstance(config, HedgeConfig)
        keeper = GateKeeper(
            self.answers, self._metrics(input_gradients), self.rates, remembers_checks
        )
        gated = GatedPolicy(policy, keeper.gates, substitute)
        return Supervised(
            self._supervisor(gated.screen, {**learners, "gate": keeper}),
            self.mentor,
            gated,
            lambda member: {"gate": keeper.shipped(member), "substitutes": substitute},
        )

    def _supervisor(
        self, screen: Callable[[Array, Array], Array], listeners: Mapping[str, Listener]
    ) -> Supervisor:
        keys, targets = self._config.mentor, self._targets.for_training
        lanes = [
            EnvRunner(targets.make(), targets.codecs, Queue(*own), "the mentor's copy", True)
            for own in (self._people if keys.regret else ())
        ]
        uniforms, twins = UniformStream(self._seeds, "checks", 1), Twins(lanes) if lanes else None
        return Supervisor(
            self.mentor, self.answers, screen, listeners, self.rates, uniforms, twins, keys.map
        )

    def _metrics(self, input_gradients: Callable[[], Array] | None) -> FitMetrics:
        gate, is_category = self._config.gate, self._targets.codecs.observations.is_category
        if gate.distance == "plain":
            return distances.plain(np.asarray(gate.units), is_category)
        if gate.distance == "scaled":
            return distances.scaled(is_category)
        if input_gradients is None or is_category.any():
            raise UserError("gate.distance learned needs method=mentored, and no categories")
        return distances.learned(input_gradients)


def _require_fitting(config: ActingConfig, codec: ObservationCodec, members: int) -> None:
    size, units = codec.size, config.gate.units
    if size > MAX_ENTRIES:
        raise UserError(
            f"an observation has {size:,} entries, and a gate takes up to {MAX_ENTRIES:,}: "
            "encode it in a wrapper"
        )
    if isinstance(units, list) and len(units) != size:
        raise UserError(f"gate.units has {len(units)} entries, and an observation {size}")
    if units != 1 and config.gate.distance != "plain":
        raise UserError("gate.units is for gate.distance=plain")
    if not all(-size <= at < size for at in config.mentor.map):
        raise UserError(f"mentor.map names an entry that an observation of {size} lacks")
    require_memory(8 * members * size**2, resolve_device("cpu"), "the gates (see seeds)")
