"""Puts any policy under a mentor and a gate."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from trl_unlearn.agents import metrics
from trl_unlearn.agents.gate import FitMetrics, GatedPolicy, GateKeeper
from trl_unlearn.api.demonstrations import find_demonstrations
from trl_unlearn.api.environments import Copies
from trl_unlearn.api.machine import require_memory, resolve_device
from trl_unlearn.api.mentors import open_mentor
from trl_unlearn.api.provided import Provided
from trl_unlearn.configs.agents import ActingConfig
from trl_unlearn.configs.mentored import HedgeConfig
from trl_unlearn.core.answers import BEFORE_THE_RUN, Answers
from trl_unlearn.core.errors import UserError
from trl_unlearn.core.interfaces import Array, Follower, Mentor, Policy
from trl_unlearn.core.log import Log
from trl_unlearn.core.people import NOBODY, Queue, Roster
from trl_unlearn.core.seeding import Dice
from trl_unlearn.core.spaces import ObservationCodec
from trl_unlearn.core.state import State
from trl_unlearn.ops.asking import Rates
from trl_unlearn.training.lane import Lane
from trl_unlearn.training.run_folder import RunFolder
from trl_unlearn.training.supervisor import Supervisor, Twins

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
    provided: Provided,
    targets: Copies,
    roster: Roster,
    resumed: RunFolder | None,
) -> "Supervision":
    shown = find_demonstrations(config, targets, roster.admits, resumed)
    people = [(roster, seed) for seed in seeds]
    return Supervision(config, seeds, people, config.steps, provided, targets, shown)


class Supervision:
    """Its members are seeds or shards, each of which takes `steps` steps with its own people."""

    def __init__(
        self,
        config: ActingConfig,
        seeds: Sequence[int],
        people: Sequence[tuple[Roster, int]],
        steps: int,
        provided: Provided,
        targets: Copies,
        demonstrations: Log | None = None,
    ) -> None:
        self._config, self._seeds, self._targets, self._people = config, seeds, targets, people
        keys, codec = config.mentor, targets.codecs.observations
        _require_fitting(config, codec, len(seeds))
        self.mentor, self.demonstrations = open_mentor(keys, provided, targets), demonstrations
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
        pupils: Mapping[str, Follower] = {},
        slopes: Callable[[], Array] | None = None,
    ) -> Supervised:
        """`pupils` learn from the answers. A learned distance follows the `slopes` of one."""
        config, substitute = self._config, self._config.gate.substitute
        if not config.gate.enabled:
            supervisor = self._supervisor(lambda _seen, proposed: proposed, pupils)
            return Supervised(supervisor, self.mentor, policy, lambda _member: {})
        remembers_checks = not isinstance(config, HedgeConfig)
        keeper = GateKeeper(self.answers, self._metrics(slopes), self.rates, remembers_checks)
        gated = GatedPolicy(policy, keeper.gates, substitute)
        return Supervised(
            self._supervisor(gated.screen, {**pupils, "gate": keeper}),
            self.mentor,
            gated,
            lambda member: {"gate": keeper.shipped(member), "substitutes": substitute},
        )

    def _supervisor(
        self, screen: Callable[[Array, Array], Array], followers: Mapping[str, Follower]
    ) -> Supervisor:
        keys, targets = self._config.mentor, self._targets.for_training
        lanes = [
            Lane(targets.make(), targets.codecs, Queue(*own), "the mentor's copy", True)
            for own in (self._people if keys.regret else ())
        ]
        dice, twins = Dice(self._seeds, "checks", 1), Twins(lanes) if lanes else None
        return Supervisor(
            self.mentor, self.answers, screen, followers, self.rates, dice, twins, keys.map
        )

    def _metrics(self, slopes: Callable[[], Array] | None) -> FitMetrics:
        gate, is_category = self._config.gate, self._targets.codecs.observations.is_category
        if gate.distance == "plain":
            return metrics.plain(np.asarray(gate.units), is_category)
        if gate.distance == "scaled":
            return metrics.scaled(is_category)
        if slopes is None or is_category.any():
            raise UserError("gate.distance learned needs method=mentored, and no categories")
        return metrics.learned(slopes)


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
