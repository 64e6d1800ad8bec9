"""Collects training experience in a batched environment, with no Python for each copy's step."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from trl_unlearn.core.codecs import Codecs
from trl_unlearn.core.errors import RunError
from trl_unlearn.core.graphs import Graphed
from trl_unlearn.core.interfaces import Array, Metrics
from trl_unlearn.core.records import Transitions
from trl_unlearn.core.state import State
from trl_unlearn.envs.batched import BatchedEnv
from trl_unlearn.rollout.collector import Episode
from trl_unlearn.rollout.env_runner import LARGEST_REWARD, EnvRunner, EnvSlot
from trl_unlearn.rollout.exploration import Exploration

# The most steps between two draws. Each of them may end an episode.
SEGMENT = 32
PLACES = SEGMENT + 1


class _Segment(NamedTuple):
    """Some steps' final state, their records, and `notes` for the CPU, each `[steps, envs]`."""

    state: Any
    episode: Any
    records: dict[str, Any]
    notes: Any


class BatchedCollector:
    """Gives the records, and saves the state, that a `Collector` on the same slots would.

    It steps in segments, of which only a few notes leave the device.
    """

    def __init__(
        self,
        task: BatchedEnv,
        slots: Sequence[EnvSlot],
        generators: Sequence[np.random.Generator],
        exploration: Exploration,
        codecs: Codecs,
        graphs: bool,
    ) -> None:
        self._task, self._backend, self._slots = task, task.backend, slots
        self._generators, self.exploration, self._codecs = generators, exploration, codecs
        self._shape = len(generators), len(slots) // len(generators)
        self._dtype = codecs.observations.dtype.name
        self._resets = _PresampledResets(task, slots)
        self._episodes, self._state = np.zeros(len(slots), np.int64), self._resets.first()
        self._actions: list[list[Any]] = [[] for _ in slots]
        self._catastrophes = np.zeros(len(slots), np.int64)
        self._envs = self._backend.put(np.arange(len(slots)))
        device = self._backend.device
        self._play = Graphed(self._segment, device) if graphs and device else self._segment

    def begin(self) -> None:
        """Do nothing, since the first resets are made already."""

    def collect(self, start: int, end: int) -> tuple[Transitions, list[Episode]]:
        drawn = self.exploration.draw(self._generators, np.arange(start, end), self._shape[1])
        segments, episodes = [], []
        for done in range(0, end - start, SEGMENT):
            own = drawn[done : done + SEGMENT]
            starts, users, noise = self._resets.ahead(self._episodes, self._state[-2], len(own))
            given = self._state, self._episodes, starts, users, own, noise
            segments.append(segment := self._play(*map(self._backend.put, given)))
            episodes += self._note(segment, start + done)
        columns: State = {}
        for name in segments[0].records:
            column = torch.cat([torch.as_tensor(segment.records[name]) for segment in segments])
            columns[name] = column.unflatten(1, self._shape).transpose(0, 1)
        return Transitions(**columns, batch_size=columns["reward"].shape), episodes

    def begin_turn(self, turn: int) -> Callable[[], tuple[Transitions, list[Episode]]]:
        collected = self.collect(turn, turn + 1)
        return lambda: collected

    def _observations(self, state: Any) -> Any:
        return self._backend.cast(self._task.observe(state), self._dtype)

    @torch.inference_mode()
    def _segment(
        self, state: Any, episode: Any, starts: Any, users: Any, drawn: Any, noise: Any
    ) -> _Segment:
        task, xp, cast, envs = self._task, self._backend.xp, self._backend.cast, self._envs
        steps = []
        for action_noise, own_noise in zip(drawn, noise, strict=True):
            seen = self._observations(state).reshape(*self._shape, -1)
            action = self.exploration.act_batched(seen, action_noise, self._backend)
            reached, reward, terminated, truncated = task.step(state, action, own_noise)
            steps.append((state, reached, action, reward, terminated, truncated, episode))
            ended = terminated | truncated
            episode = episode + ended
            state = xp.where(ended, starts[:, episode % len(users), envs], reached)

        befores, afters, *columns = zip(*steps, strict=True)
        before, after = xp.concatenate(befores, 1), xp.concatenate(afters, 1)
        action, reward, terminated, truncated, number = map(self._backend.stack, columns)
        records = {
            "observation": self._observations(before).reshape(*reward.shape, -1),
            "action": action,
            "reward": cast(reward, "float32"),
            "next_observation": self._observations(after).reshape(*reward.shape, -1),
            "terminated": terminated,
            "truncated": truncated,
            "user": users[number % len(users), envs],
            "episode": number,
        }
        is_sound = (abs(after[:-1]) <= LARGEST_REWARD).all(0).reshape(reward.shape)
        is_unsound = ~(is_sound & (abs(reward) <= LARGEST_REWARD))
        harm = task.catastrophes(before, after)
        entries = action.reshape(math.prod(reward.shape), -1).T
        notes = terminated | truncated, after[-2], after[-1], harm, is_unsound, *entries
        stacked = self._backend.stack([cast(n.reshape(reward.shape), "float64") for n in notes])
        return _Segment(state, episode, records, stacked)

    def _note(self, segment: _Segment, steps_done: int) -> list[Episode]:
        self._state, self._episodes = map(self._backend.get, (segment.state, segment.episode))
        notes, codec = self._backend.get(segment.notes), self._codecs.actions
        ended, lengths, returns, harms, is_unsound = notes[:5]
        actions = notes[5:].T.reshape(len(self._slots), -1, *codec.shape).astype(codec.dtype)
        for step, env in np.argwhere(is_unsound):
            raise RunError(
                f"at step {steps_done + step + 1}, in {self._slots[env].name}, "
                "the observation or the reward is not finite"
            )
        self._catastrophes += harms.sum(0).astype(int)
        by_env = zip(self._actions, actions.tolist(), self._state[-2], strict=True)
        for taken, new, length in by_env:
            taken += new
            del taken[: len(taken) - int(length)]
        ends = ended.nonzero()
        found = ends[1] // self._shape[1], returns[ends], lengths[ends].astype(int)
        return list(zip(*(each.tolist() for each in found), strict=True))

    def add_metrics(self, metrics: list[Metrics]) -> list[Metrics]:
        if self._task.has_catastrophes:
            for own, count in zip(
                metrics, self._catastrophes.reshape(self._shape).sum(1), strict=True
            ):
                own.scalars["safety/catastrophes"] = int(count)
        return metrics

    def member_state(self, member: int) -> State:
        copies = self._shape[1]
        return {
            "generator": self._generators[member].bit_generator.state,
            "lanes": {str(at): self._env_state(member * copies + at) for at in range(copies)},
        }

    def _env_state(self, env: int) -> State:
        state: State = {"episode": int(self._episodes[env])}
        if self._task.has_catastrophes:
            state["catastrophes"] = int(self._catastrophes[env])
        if not self._actions[env]:
            return state
        own = self._state[:, [env]]
        state |= {
            "actions": torch.tensor(self._actions[env]),
            "return": float(own[-1, 0]),
            "observation": torch.as_tensor(self._observations(self._backend.put(own))[0]),
        }
        # Where rounding differs, playing the actions again in the original would not lead here.
        return state if self._task.is_exact else state | {"state": own[:, 0].tolist()}

    def load_member_state(self, member: int, state: State) -> None:
        self._generators[member].bit_generator.state = state["generator"]
        for at, saved in state["lanes"].items():
            env, now = member * self._shape[1] + int(at), saved.get("state")
            if now is None and "actions" in saved:
                original = EnvRunner(self._task.env, self._codecs, *self._slots[env])
                original.load_state(saved)
                if "actions" in (saved := original.state()):
                    now = self._task.read(len(saved["actions"]), saved["return"])
            self._episodes[env] = saved["episode"]
            self._catastrophes[env] = saved.get("catastrophes", 0)
            self._actions[env] = saved["actions"].tolist() if now else []
            start = self._resets.move_to(env, saved["episode"], len(self._actions[env]))
            self._state[:, env] = now or start


class _PresampledResets:
    """Draws each copy's episodes ahead, on the CPU: a ring of first states, people and noise."""

    def __init__(self, task: BatchedEnv, slots: Sequence[EnvSlot]) -> None:
        self._task, self._slots = task, slots
        self._starts = np.zeros((len(task.begin(0)[0]), PLACES, len(slots)))
        self._users = np.zeros((PLACES, len(slots)), np.int64)
        self._generators: dict[tuple[int, int], np.random.Generator] = {}
        self._opened = np.zeros(len(slots), np.int64)

    def _open_next(self, env: int) -> None:
        episode = int(self._opened[env])
        visit, at = self._slots[env].visits(episode), (episode % PLACES, env)
        self._starts[:, *at], self._generators[at] = self._task.begin(visit.reset_seed)
        self._users[at], self._opened[env] = visit.user, episode + 1

    def move_to(self, env: int, episode: int, steps: int) -> Array:
        """Move one copy to that many steps into the episode, and return its first state."""
        self._opened[env] = episode
        self._open_next(env)
        if self._task.draws:
            self._task.noise(self._generators[episode % PLACES, env], steps)
        return self._starts[:, episode % PLACES, env]

    def first(self) -> Array:
        return np.stack([self.move_to(env, 0, 0) for env in range(len(self._slots))], 1)

    def ahead(self, episodes: Array, times: Array, steps: int) -> tuple[Array, Array, Array]:
        """Return the rings of states and people, and the steps' noise, `[steps, draws, envs]`."""
        task = self._task
        # Where there is noise to draw, episodes have one length whatever is done in them.
        last = episodes + (math.ceil(steps / task.length) if task.draws else steps)
        for env in np.flatnonzero(self._opened <= last).tolist():
            for _ in range(self._opened[env], last[env] + 1):
                self._open_next(env)
        noise = np.empty((steps, task.draws, len(episodes)))
        for env in range(len(episodes)) if task.draws else ():
            episode, time, done = int(episodes[env]), int(times[env]), 0
            while done < steps:
                count = int(min(steps - done, task.length - time))
                rng = self._generators[episode % PLACES, env]
                noise[done : done + count, :, env] = task.noise(rng, count)
                episode, time, done = episode + 1, 0, done + count
        return self._starts, self._users, noise
