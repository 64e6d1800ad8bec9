"""UCB-VI that plans from noisy sums alone, and so can forget (Nguyen-Tang and Arora)."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from trl_unlearn.core import seeding
from trl_unlearn.core.errors import RunError, UserError
from trl_unlearn.core.interfaces import Array
from trl_unlearn.core.people import Visit
from trl_unlearn.core.state import State
from trl_unlearn.noisy_counts.codes import TablePolicy
from trl_unlearn.noisy_counts.counting import TransitionCounter
from trl_unlearn.noisy_counts.episodes import Episodes, Player
from trl_unlearn.noisy_counts.sums import NoisySums
from trl_unlearn.ops import coupling, planning

EPISODES_AT_ONCE = 64


@dataclass(frozen=True)
class UcbSettings:
    leaf: int
    is_tree: bool
    sigma: float
    threshold: float
    sampling_bonus: float
    noise_bonus: float
    exploration: float


class NoisyUcb:
    """`visits` gives each place's visit, or None for an empty one, from the first place on.

    `worth` gives the true value of a policy and a chance of random actions, where that is known.
    """

    def __init__(
        self,
        seed: int,
        tuning: UcbSettings,
        counter: TransitionCounter,
        episodes: Episodes,
        player: Player,
        visits: Callable[[], Iterator[Visit | None]],
        worth: Callable[[Array, float], float] | None,
    ) -> None:
        self.episodes, self.played, self.tuning = episodes, 0, tuning
        # The value of the policy that each leaf was played with.
        self.values: list[float] = []
        self._seed, self._counter, self._player, self._worth = seed, counter, player, worth
        self._visits = visits
        self._coming: Iterator[Visit | None] | None = None
        self._acting: TablePolicy | None = None
        self.sums = NoisySums(
            lambda leaf: counter(episodes.between((leaf - 1) * tuning.leaf, leaf * tuning.leaf)),
            tuning.sigma,
            tuning.is_tree,
            seeding.secret_generator(),
        )

    def policy(self, played: int, *, optimistic: bool) -> TablePolicy:
        """From what had been released after that many episodes."""
        tuning, counter = self.tuning, self._counter
        counts, noise = self.sums.prefix(played // tuning.leaf)
        known = planning.estimate(np.broadcast_to(counts, counter.shape), tuning.threshold * noise)
        bonus: Array | float = 0.0
        untried = min(0.0, known.rewards.min())
        if optimistic:
            weights = tuning.sampling_bonus, tuning.noise_bonus * noise
            bonus, untried = planning.exploration_bonus(known.visits, *weights), 1.0
        q = planning.value_iteration(known, bonus, untried, counter.horizon)
        return TablePolicy(counter.codes, q * counter.reward_bound)

    def play_some(self, limit: int) -> None:
        """Play a few episodes with one policy, up to the place `limit`."""
        first, leaf = self.played, self.tuning.leaf
        group = first // EPISODES_AT_ONCE
        stop = min(limit, (first // leaf + 1) * leaf, (group + 1) * EPISODES_AT_ONCE)
        exploration = self.tuning.exploration if first >= leaf else 1.0
        policy = self._acting = self._acting or self.policy(first, optimistic=True)
        if self._worth and len(self.values) == first // leaf:
            self.values.append(self._worth(policy.q.argmax(1), exploration))

        # Each place has its own draws, whoever else comes.
        shape = (2, EPISODES_AT_ONCE, self._counter.horizon)
        draws = seeding.generator(self._seed, "acting", group).random(shape)
        chances, picks = draws[:, first % EPISODES_AT_ONCE :]
        explores, random = chances < exploration, (picks * self._counter.actions).astype(int)

        def choose(step: int, live: Array, observations: Array) -> Array:
            greedy = policy.act(observations, step)
            return np.where(explores[live, step], random[live, step], greedy)

        self._coming = self._coming or itertools.islice(self._visits(), first, None)
        visits = list(itertools.islice(self._coming, stop - first))
        try:
            self._player.play(visits, choose, self.episodes.between(first, stop))
            self.played = stop
            if stop % leaf == 0:
                self.sums.release()
                self._acting = None
        except (RunError, UserError) as error:
            raise RunError(
                f"in episodes {first} to {stop - 1} of seed {self._seed}, {error}"
            ) from error

    def replay_bound(self, places: Sequence[int]) -> float:
        """The largest chance that deleting the episodes in these places takes a replay."""
        leaf, released = self.tuning.leaf, len(self.sums.nodes)
        paths = (coupling.path(at // leaf + 1, released, self.tuning.is_tree) for at in places)
        held = Counter(itertools.chain.from_iterable(paths))
        changes = (count * self._counter.norm for count in held.values())
        return coupling.replay_bound(changes, self.tuning.sigma)

    def delete(self, places: Sequence[int], coins: np.random.Generator) -> int:
        """Empty these places, and wind back if need be. Returns the episodes to play again."""
        leaves, before = {place // self.tuning.leaf + 1 for place in places}, self.played
        last = self.sums.delete(leaves, lambda: self.episodes.erase(places), coins)
        if last is not None:
            self.played, self._coming, self._acting = last * self.tuning.leaf, None, None
            self.episodes.erase(slice(self.played, None))
            del self.values[last:]
        return before - self.played

    def state(self) -> State:
        played = self.episodes.between(0, self.played)._asdict()
        return {
            "episodes": {name: torch.from_numpy(column) for name, column in played.items()},
            "nodes": torch.from_numpy(np.array(self.sums.nodes)),
            "values": torch.tensor(self.values, dtype=torch.float64),
        }

    def load_state(self, state: State) -> None:
        self.played = len(state["episodes"]["lengths"])
        for name, column in self.episodes.between(0, self.played)._asdict().items():
            column[:] = state["episodes"][name].numpy()
        self.sums.nodes = list(state["nodes"].numpy().copy())
        self.values = state["values"].tolist()
