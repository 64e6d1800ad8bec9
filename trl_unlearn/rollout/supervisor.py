"""Stands between a policy and its environment, and asks the mentor."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from trl_unlearn.core.answers import Answers, is_ask
from trl_unlearn.core.errors import RunError, UserError
from trl_unlearn.core.interfaces import Array, Listener, Mentor, Metrics
from trl_unlearn.core.personal import PRIVATE
from trl_unlearn.core.seeding import UniformStream
from trl_unlearn.core.state import State
from trl_unlearn.ops.asking import Rates
from trl_unlearn.rollout.ask_map import draw_map
from trl_unlearn.rollout.averages import Averages
from trl_unlearn.rollout.env_runner import EnvRunner, Step

MAPS = 10


class MentorBaseline:
    """Measures regret: the mentor plays alone, in a copy of each member's environment and seeds."""

    def __init__(self, runners: Sequence[EnvRunner]) -> None:
        self.runners = runners
        self._rewards = np.zeros((len(runners), 2))

    def step(self, actions: Sequence[Any], records: Sequence[Step]) -> None:
        paired = zip(self.runners, actions, records, strict=True)
        self._rewards += [(own.reward, env.step(action)[0].reward) for env, action, own in paired]

    def scalars(self, member: int) -> dict[str, float]:
        own, mentors = self._rewards[member].tolist()
        share = {"mentor/reward_share": own / mentors} if mentors > 0 else {}
        return {"mentor/regret": mentors - own} | share

    def member_state(self, member: int) -> State:
        return {"lane": self.runners[member].state(), "rewards": self._rewards[member].tolist()}

    def load_member_state(self, member: int, state: State) -> None:
        self.runners[member].load_state(state["lane"])
        self._rewards[member] = state["rewards"]


class Supervisor:
    """Asks the mentor where the gate or a random check says to, and records the answers.

    Each member has one environment. `screen` turns the proposed actions that need help into asks.
    """

    def __init__(
        self,
        mentor: Mentor,
        answers: Sequence[Answers],
        screen: Callable[[Array, Array], Array],
        listeners: Mapping[str, Listener],
        rates: Rates,
        uniforms: UniformStream,
        baseline: MentorBaseline | None,
        map_axes: Sequence[int],
    ) -> None:
        self._mentor, self._answers, self._screen = mentor, answers, screen
        self._listeners, self._rates, self._uniforms = listeners, rates, uniforms
        self._baseline, self._map_axes = baseline, map_axes
        self._averages = Averages(len(answers))
        self._step, self._has_begun, self._maps = 0, False, 0

    def begin(self) -> None:
        """Let the listeners learn from any demonstrations, before the first step."""
        if not self._has_begun:
            self._has_begun = True
            self._notify_listeners()

    def choose(
        self, runners: Sequence[EnvRunner], observations: Array, proposed: Array
    ) -> list[Any]:
        """Return the actions to take. No saved state changes, since the mentor may fail."""
        actions = self._screen(observations, proposed)[:, 0]
        self._is_unfamiliar = is_ask(actions)
        self._is_check = self._uniforms.at(self._step)[:, 0] < self._rates.chance(self._step)
        self._asked = np.flatnonzero(self._is_unfamiliar | self._is_check).tolist()
        taken: list[Any] = actions.tolist()
        for member in self._asked:
            taken[member] = runners[member].ask(self._mentor)
        if self._baseline:
            self._alone = [runner.ask(self._mentor) for runner in self._baseline.runners]
        return taken

    def note(self, records: Sequence[Step]) -> None:
        """Record the steps that were taken with the last choice, and learn from any answers."""
        for member in self._asked:
            self._answers[member].add(
                1,
                observation=records[member].observation,
                action=records[member].action,
                user=records[member].user,
                step=self._step,
                is_check=self._is_check[member],
                is_unfamiliar=self._is_unfamiliar[member],
            )
        if self._baseline:
            try:
                self._baseline.step(self._alone, records)
            except (RunError, UserError) as error:
                raise RunError(
                    f"at step {self._step + 1}, in the mentor's copy, {error}"
                ) from error
        self._step += 1
        self._notify_listeners()

    def _notify_listeners(self) -> None:
        for listener in self._listeners.values():
            for tag, values in listener.catch_up(self._step).items():
                if not np.isfinite(values).all():
                    raise RunError(
                        f"at step {self._step}, {tag} is not finite; a lower lr may help"
                    )
                for member, value in enumerate(values.tolist()):
                    self._averages.add(member, tag, value)

    def take_metrics(self) -> list[Metrics]:
        metrics, window = self._averages.take(), -(-self._step // 10)
        maps = self._step * MAPS // self._rates.steps
        has_map, self._maps = maps != self._maps, maps
        for member, (own, answers) in enumerate(zip(metrics, self._answers, strict=True)):
            shown, earlier = np.searchsorted(answers["step"], [0, self._step - window]).tolist()
            own.scalars["mentor/queries"] = len(answers) - shown
            own.scalars["mentor/query_rate"] = (len(answers) - earlier) / window
            if self._baseline:
                own.scalars |= self._baseline.scalars(member)
            if has_map and len(answers) > shown:
                columns = (answers[name][shown:] for name in ("observation", "step", "action"))
                own.images[PRIVATE + "mentor/map"] = draw_map(self._map_axes, self._step, *columns)
        return metrics

    def member_state(self, member: int) -> State:
        return {
            "progress": [self._step, self._has_begun, self._maps],
            "answers": self._answers[member].state(),
            "averages": self._averages.member_state(member),
            "twin": self._baseline.member_state(member) if self._baseline else {},
            **{name: each.member_state(member) for name, each in self._listeners.items()},
        }

    def load_member_state(self, member: int, state: State) -> None:
        self._step, self._has_begun, self._maps = state["progress"]
        self._answers[member].load_state(state["answers"])
        self._averages.load_member_state(member, state["averages"])
        if self._baseline:
            self._baseline.load_member_state(member, state["twin"])
        for name, listener in self._listeners.items():
            listener.load_member_state(member, state[name])
