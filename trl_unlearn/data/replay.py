"""A replay buffer on the training device, with a ring for each member."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from trl_unlearn.core.codecs import Codecs
from trl_unlearn.core.interfaces import Array
from trl_unlearn.core.records import Batch, Steps, Transitions
from trl_unlearn.core.state import State, copy_into
from trl_unlearn.ops.bellman import n_step_return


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
    when sampled, and never across two episodes.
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
    ) -> None:
        members = len(generators)
        # Plain tensors from here on: indexing the records as one takes longer than an update.
        self._rings = dict(_empty((members, capacity, copies), codecs, device).items())
        self._flat = {name: ring.flatten(0, 2) for name, ring in self._rings.items()}
        self._generators, self._device = generators, device
        self._capacity, self._copies, self._gamma = capacity, copies, gamma
        self._window = torch.arange(n_step, device=device)
        self._member_start = torch.arange(members, device=device).view(-1, 1, 1) * capacity * copies
        self._written = 0

    def __len__(self) -> int:
        return min(self._written, self._capacity)

    def add(self, transitions: Transitions) -> None:
        total, done = transitions.shape[1], 0
        while done < total:
            head = self._written % self._capacity
            count = min(total - done, self._capacity - head)
            for name, column in transitions.items():
                piece = column if count == total else column.narrow(1, done, count)
                self._rings[name].narrow(1, head, count).copy_(piece)
            self._written, done = self._written + count, done + count

    def sample(self, rows: int) -> Batch:
        """Draw uniformly with replacement, each member from its own generator."""
        draws = np.stack(
            [rng.integers(len(self) * self._copies, size=rows) for rng in self._generators]
        )
        return self._gather(draws)

    def held_out(self, steps: int) -> Batch:
        """Return the newest `steps` steps."""
        newest = np.arange(max(len(self) - steps, 0) * self._copies, len(self) * self._copies)
        return self._gather(np.tile(newest, (len(self._generators), 1)))

    def _gather(self, places: Array) -> Batch:
        """Return the rows at `places`, which count from the oldest."""
        drawn = torch.from_numpy(places).to(self._device).unsqueeze(-1)
        step = self._written - len(self) + drawn // self._copies + self._window
        index = self._member_start + step % self._capacity * self._copies + drawn % self._copies
        return join_steps(self._flat, index, step < self._written, self._gamma)

    def held(self, member: int) -> Steps:
        columns = {
            name: np.roll(ring.cpu().numpy(), -self._written, 0).reshape(-1, *ring.shape[2:])
            for name, ring in self._filled(member).items()
        }
        return single_steps(columns, self._gamma)

    def some_observations(self, member: int, most: int) -> Array:
        seen = self._rings["observation"][member, : len(self)].flatten(0, 1)
        return seen[torch.from_numpy(some_of(len(seen), most)).to(self._device)].cpu().numpy()

    def rewards(self, member: int) -> Array:
        return self._rings["reward"][member, : len(self)].cpu().numpy().ravel()

    def _filled(self, member: int) -> dict[str, Tensor]:
        return {name: ring[member, : len(self)] for name, ring in self._rings.items()}

    def member_state(self, member: int) -> State:
        return {
            "written": self._written,
            "generator": self._generators[member].bit_generator.state,
            "records": self._filled(member),
        }

    def load_member_state(self, member: int, state: State) -> None:
        self._written = state["written"]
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


def join_steps(columns: Mapping[str, Tensor], index: Tensor, exists: Tensor, gamma: float) -> Batch:
    """Join the records at `index`, `[members, rows, n_step]`, into one n-step row each."""

    def gather(name: str, at: Tensor) -> Tensor:
        picked = columns[name].index_select(0, at.reshape(-1))
        return picked.view(at.shape + picked.shape[1:])

    first = last = index[..., 0]
    if index.shape[-1] == 1:
        reward, discount = gather("reward", first), gamma * (~gather("terminated", first)).float()
    else:
        episode = gather("episode", index)
        valid = exists & (episode == episode[..., :1])
        reward, discount = n_step_return(
            gather("reward", index), gather("terminated", index), valid, gamma
        )
        last = index.gather(-1, valid.sum(-1, keepdim=True) - 1).squeeze(-1)
    return Batch(
        observation=gather("observation", first),
        action=gather("action", first),
        reward=reward,
        discount=discount,
        next_observation=gather("next_observation", last),
    )


def records_since(state: State, written: int) -> State:
    """Return a member's state with only its later records, oldest first."""
    steps = torch.arange(written, state["written"])
    recent = {
        name: ring[steps.to(ring.device) % len(ring)] for name, ring in state["records"].items()
    }
    return state | {"records": recent}


def rejoin(pieces: Sequence[State], capacity: int) -> State:
    """Rebuild the state that `records_since` cut into these consecutive pieces."""
    last, rings = pieces[-1], {}
    for name in last["records"]:
        kept = torch.cat([piece["records"][name] for piece in pieces])[-capacity:]
        rings[name] = kept.roll(last["written"] % len(kept), 0)
    return last | {"records": rings}
