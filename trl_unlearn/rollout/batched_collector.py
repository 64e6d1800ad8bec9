"""Epsilon-greedy acting in a batched environment, with no Python for each lane's step."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from trl_unlearn.core.errors import RunError
from trl_unlearn.core.graphs import Graphed
from trl_unlearn.core.interfaces import Array, BatchedTask, Metrics
from trl_unlearn.core.records import Transitions
from trl_unlearn.core.spaces import Codecs
from trl_unlearn.core.state import State
from trl_unlearn.rollout.collector import Episode, random_choices
from trl_unlearn.rollout.env_runner import LARGEST_REWARD, EnvRunner, Route
from trl_unlearn.rollout.presampled import LEG, PresampledResets


class _Leg(NamedTuple):
    """Where it ends, its records, and `notes` on them for the CPU, each `[steps, lanes]`."""

    state: Any
    episode: Any
    records: dict[str, Any]
    notes: Any


class BatchedCollector:
    """It gives the records, and saves the state, that a `Collector` on the same routes would.

    `act` takes the backend's own arrays. Of a leg's steps, only notes leave the device.
    """

    def __init__(
        self,
        task: BatchedTask,
        routes: Sequence[Route],
        generators: Sequence[np.random.Generator],
        act: Callable[[Any], Any],
        codecs: Codecs,
        graphs: bool,
    ) -> None:
        self._task, self._backend, self._routes = task, task.backend, routes
        self._generators, self._act, self._codecs = generators, act, codecs
        self._shape = len(generators), len(routes) // len(generators)
        self._dtype = codecs.observations.dtype.name
        self._resets = PresampledResets(task, routes)
        self._episodes, self._state = np.zeros(len(routes), np.int64), self._resets.first()
        self._actions: list[list[int]] = [[] for _ in routes]
        self._catastrophes = np.zeros(len(routes), np.int64)
        self._lanes = self._backend.put(np.arange(len(routes)))
        device = self._backend.device
        self._play = Graphed(self._leg, device) if graphs and device else self._leg

    def begin(self) -> None:
        """The first resets are made already."""

    def collect(self, steps_done: int, epsilons: Array) -> tuple[Transitions, list[Episode]]:
        choices = random_choices(self._generators, epsilons, self._shape[1], self._codecs)
        choices, legs, episodes = choices.reshape(len(epsilons), -1), [], []
        for start in range(0, len(epsilons), LEG):
            own = choices[start : start + LEG]
            starts, users, noise = self._resets.ahead(self._episodes, self._state[-2], len(own))
            given = self._state, self._episodes, starts, users, own, noise
            legs.append(leg := self._play(*map(self._backend.put, given)))
            episodes += self._note(leg, steps_done + start)
        columns: State = {}
        for name in legs[0].records:
            column = torch.cat([torch.as_tensor(leg.records[name]) for leg in legs])
            columns[name] = column.unflatten(1, self._shape).transpose(0, 1)
        return Transitions(**columns, batch_size=columns["action"].shape), episodes

    def _observations(self, state: Any) -> Any:
        return self._backend.cast(self._task.observe(state), self._dtype)

    @torch.inference_mode()
    def _leg(
        self, state: Any, episode: Any, starts: Any, users: Any, choices: Any, noise: Any
    ) -> _Leg:
        task, xp, cast, lanes = self._task, self._backend.xp, self._backend.cast, self._lanes
        steps = []
        for choice, own_noise in zip(choices, noise, strict=True):
            greedy = self._act(self._observations(state).reshape(*self._shape, -1)).reshape(-1)
            action = xp.where(choice < 0, greedy, choice)
            reached, reward, terminated, truncated = task.step(state, action, own_noise)
            steps.append((state, reached, action, reward, terminated, truncated, episode))
            ended = terminated | truncated
            episode = episode + ended
            state = xp.where(ended, starts[:, episode % len(users), lanes], reached)

        befores, afters, *columns = zip(*steps, strict=True)
        before, after = xp.concatenate(befores, 1), xp.concatenate(afters, 1)
        action, reward, terminated, truncated, number = map(self._backend.stack, columns)
        records = {
            "observation": self._observations(before).reshape(*action.shape, -1),
            "action": action,
            "reward": cast(reward, "float32"),
            "next_observation": self._observations(after).reshape(*action.shape, -1),
            "terminated": terminated,
            "truncated": truncated,
            "user": users[number % len(users), lanes],
            "episode": number,
        }
        is_sound = (abs(after[:-1]) <= LARGEST_REWARD).all(0).reshape(action.shape)
        is_unsound = ~(is_sound & (abs(reward) <= LARGEST_REWARD))
        harm = task.catastrophes(before, after)
        notes = action, terminated | truncated, after[-2], after[-1], harm, is_unsound
        stacked = self._backend.stack([cast(n.reshape(action.shape), "float64") for n in notes])
        return _Leg(state, episode, records, stacked)

    def _note(self, leg: _Leg, steps_done: int) -> list[Episode]:
        self._state, self._episodes = self._backend.get(leg.state), self._backend.get(leg.episode)
        actions, ended, lengths, returns, harms, is_unsound = self._backend.get(leg.notes)
        for step, lane in np.argwhere(is_unsound):
            raise RunError(
                f"at step {steps_done + step + 1}, in {self._routes[lane].name}, "
                "the observation or the reward is not finite"
            )
        self._catastrophes += harms.sum(0).astype(int)
        by_lane = zip(self._actions, actions.T.astype(int).tolist(), self._state[-2], strict=True)
        for taken, new, length in by_lane:
            taken += new
            del taken[: len(taken) - int(length)]
        ends = ended.nonzero()
        found = ends[1] // self._shape[1], returns[ends], lengths[ends].astype(int)
        return list(zip(*(each.tolist() for each in found), strict=True))

    def add_metrics(self, metrics: list[Metrics]) -> list[Metrics]:
        if self._task.has_catastrophes:
            for own, count in zip(metrics, self._catastrophes[:: self._shape[1]], strict=True):
                own.scalars["safety/catastrophes"] = int(count)
        return metrics

    def member_state(self, member: int) -> State:
        lanes = self._shape[1]
        return {
            "generator": self._generators[member].bit_generator.state,
            "lanes": {str(at): self._lane_state(member * lanes + at) for at in range(lanes)},
        }

    def _lane_state(self, lane: int) -> State:
        state: State = {"episode": int(self._episodes[lane])}
        if self._task.has_catastrophes:
            state["catastrophes"] = int(self._catastrophes[lane])
        if not self._actions[lane]:
            return state
        own = self._state[:, [lane]]
        state |= {
            "actions": torch.tensor(self._actions[lane]),
            "return": float(own[-1, 0]),
            "observation": torch.as_tensor(self._observations(self._backend.put(own))[0]),
        }
        # Where rounding differs, playing the actions again in the original would not lead here.
        return state if self._task.is_exact else state | {"state": own[:, 0].tolist()}

    def load_member_state(self, member: int, state: State) -> None:
        self._generators[member].bit_generator.state = state["generator"]
        for at, saved in state["lanes"].items():
            lane, now = member * self._shape[1] + int(at), saved.get("state")
            if now is None and "actions" in saved:
                original = EnvRunner(self._task.env, self._codecs, *self._routes[lane])
                original.load_state(saved)
                if "actions" in (saved := original.state()):
                    now = self._task.read(len(saved["actions"]), saved["return"])
            self._episodes[lane] = saved["episode"]
            self._catastrophes[lane] = saved.get("catastrophes", 0)
            self._actions[lane] = saved["actions"].tolist() if now else []
            start = self._resets.move_to(lane, saved["episode"], len(self._actions[lane]))
            self._state[:, lane] = now or start
