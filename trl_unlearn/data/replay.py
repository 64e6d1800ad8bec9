"""A replay buffer with a ring for each member, on the training device if it fits there."""

import math
from collections.abc import Mapping, Sequence
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from trl_unlearn.core.codecs import Codecs
from trl_unlearn.core.interfaces import Array
from trl_unlearn.core.memory import home_for
from trl_unlearn.core.records import Batch, Steps, Transitions
from trl_unlearn.core.state import State, copy_into
from trl_unlearn.ops.bellman import n_step_return

Rewards = TypeVar("Rewards", Array, Tensor)


def _empty(shape: tuple[int, ...], codecs: Codecs, device: torch.device) -> Transitions:
    def column(dtype: torch.dtype, *trailing: int) -> Tensor:
        return torch.empty(*shape, *trailing, dtype=dtype, device=device)

    codec, actions = codecs.observations, codecs.actions
    observation_dtype = getattr(torch, codec.dtype.name)
    return Transitions(
        observation=column(observation_dtype, codec.width),
        action=column(getattr(torch, actions.dtype.name), *actions.shape),
        reward=column(torch.float32),
        next_observation=column(observation_dtype, codec.width),
        terminated=column(torch.bool),
        truncated=column(torch.bool),
        user=column(torch.int32),
        episode=column(torch.int32),
        batch_size=shape,
        device=device,
    )


def bytes_per_record(codecs: Codecs) -> int:
    return int(_empty((1,), codecs, torch.device("cpu")).bytes())


class Replay:
    """A ring buffer of the last `capacity` steps in each of a member's `copies` of an environment.

    Records are single steps, each with one owner. They are joined into `n_step` returns only
    when sampled, and never across two episodes. Rewards are kept as they were paid, and read within
    any `reward_clip`. With more `room` than `capacity`, older steps are kept but not sampled.
    """

    def __init__(
        self,
        codecs: Codecs,
        generators: Sequence[np.random.Generator],
        device: torch.device,
        *,
        capacity: int,
        copies: int,
        gamma: float,
        n_step: int,
        reward_clip: float | None = None,
        room: int | None = None,
    ) -> None:
        members, self._room, self._device = len(generators), room or capacity, device
        shape = members, self._room, copies
        self._home = home = home_for(math.prod(shape) * bytes_per_record(codecs), device)
        # Plain tensors from here on: indexing the records as one takes longer than an update.
        self._rings = dict(_empty(shape, codecs, home).items())
        self._flat = {name: ring.flatten(0, 2) for name, ring in self._rings.items()}
        self._generators, self._reward_clip = generators, reward_clip
        self._capacity, self._copies, self._gamma = capacity, copies, gamma
        self._window = torch.arange(n_step, device=home)
        self._member_start = torch.arange(members, device=home).view(-1, 1, 1) * self._room * copies
        self.written = 0

    def __len__(self) -> int:
        return min(self.written, self._capacity)

    def add(self, transitions: Transitions | Mapping[str, Tensor]) -> None:
        columns = dict(transitions.items())
        total, done = columns["reward"].shape[1], 0
        while done < total:
            head = self.written % self._room
            count = min(total - done, self._room - head)
            for name, column in columns.items():
                piece = column if count == total else column.narrow(1, done, count)
                self._rings[name].narrow(1, head, count).copy_(piece)
            self.written, done = self.written + count, done + count

    def sample(self, rows: int) -> Batch:
        """Draw uniformly with replacement, each member from its own generator."""
        draws = np.stack(
            [rng.integers(len(self) * self._copies, size=rows) for rng in self._generators]
        )
        return self._gather(draws)

    def held_out(self, steps: int) -> Batch:
        """Return the newest `steps` records, of all copies together."""
        newest = np.arange(max(len(self) * self._copies - steps, 0), len(self) * self._copies)
        return self._gather(np.tile(newest, (len(self._generators), 1)))

    def _gather(self, places: Array) -> Batch:
        """Return the rows at `places`, which count from the oldest."""
        drawn = torch.from_numpy(places).to(self._home).unsqueeze(-1)
        step = self.written - len(self) + drawn // self._copies + self._window
        index = self._member_start + step % self._room * self._copies + drawn % self._copies
        rows = join_steps(self._flat, index, step < self.written, self._gamma, self._reward_clip)
        return rows if self._home == self._device else rows.to(self._device)

    def _steps(self) -> Array:
        """Return the place in the ring of each step that may be sampled, oldest first."""
        return np.arange(self.written - len(self), self.written) % self._room

    def held(self, member: int) -> Steps:
        columns = {
            name: ring.cpu().numpy()[self._steps()].reshape(-1, *ring.shape[2:])
            for name, ring in self._filled(member).items()
        }
        columns["reward"] = clipped(columns["reward"], self._reward_clip)
        return single_steps(columns, self._gamma)

    def _in_ring_order(self) -> Array:
        """Return each record's place in a member's flat ring, as in one of just `capacity`."""
        steps = np.roll(self._steps(), self.written)
        return np.ravel(steps[:, None] * self._copies + np.arange(self._copies))

    def some_observations(self, member: int, most: int) -> Array:
        places = self._in_ring_order()[some_of(len(self) * self._copies, most)]
        seen: Tensor = self._rings["observation"][member].flatten(0, 1)
        return np.asarray(seen[torch.from_numpy(places).to(self._home)].cpu())

    def rewards(self, member: int) -> Array:
        paid = self._filled(member)["reward"].cpu().numpy().ravel()
        return clipped(paid[self._in_ring_order()], self._reward_clip)

    def between(self, member: int, start: int, end: int) -> dict[str, Tensor]:
        """Return views of these steps, which must not go round the ring's end."""
        head = start % self._room
        return {name: ring[member, head : head + end - start] for name, ring in self._rings.items()}

    def _filled(self, member: int) -> dict[str, Tensor]:
        return self.between(member, 0, min(self.written, self._room))

    def member_state(self, member: int) -> State:
        return {
            "written": self.written,
            "generator": self._generators[member].bit_generator.state,
            "records": self._filled(member),
        }

    def load_member_state(self, member: int, state: State) -> None:
        self.written = state["written"]
        self._generators[member].bit_generator.state = state["generator"]
        copy_into(self._filled(member), state["records"])


def some_of(count: int, most: int) -> Array:
    """Return up to `most` places below `count`, spread evenly but in step with no episode."""
    if count <= most:
        return np.arange(count)
    return ((np.arange(most) + np.random.default_rng(0).random(most)) * count / most).astype(int)


def single_steps(columns: Mapping[str, Array], gamma: float) -> Steps:
    discount = gamma * ~columns["terminated"]
    return Steps(**{name: columns.get(name, discount) for name in Steps._fields})


def clipped(rewards: Rewards, bound: float | None) -> Rewards:
    return rewards if bound is None else rewards.clip(-bound, bound)


def join_steps(
    columns: Mapping[str, Tensor],
    index: Tensor,
    exists: Tensor,
    gamma: float,
    reward_clip: float | None = None,
) -> Batch:
    """Join the records at `index`, `[members, rows, n_step]`, into one n-step row each."""

    def gather(name: str, at: Tensor) -> Tensor:
        picked = columns[name].index_select(0, at.reshape(-1))
        return picked.view(at.shape + picked.shape[1:])

    first = last = index[..., 0]
    rewards = clipped(gather("reward", index), reward_clip)
    if index.shape[-1] == 1:
        reward, discount = rewards[..., 0], gamma * (~gather("terminated", first)).float()
    else:
        episode = gather("episode", index)
        valid = exists & (episode == episode[..., :1])
        reward, discount = n_step_return(rewards, gather("terminated", index), valid, gamma)
        last = index.gather(-1, valid.sum(-1, keepdim=True) - 1).squeeze(-1)
    return Batch(
        observation=gather("observation", first),
        action=gather("action", first),
        reward=reward,
        discount=discount,
        next_observation=gather("next_observation", last),
    )
