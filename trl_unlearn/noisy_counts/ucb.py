"""UCB-VI that plans from noisy sums alone, and so can forget (Nguyen-Tang and Arora)."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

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
    """UCB-VI's settings. `leaf` is the episodes per release, and `sigma` each release's noise."""

    leaf: int
    is_tree: bool
    sigma: float
    threshold: float
    sampling_bonus: float
    noise_bonus: float
    exploration: float


class NoisyUcb:
    """A UCB-VI learner that replans after each release, and can delete an episode exactly.

    `visits` yields each episode's visit from the first on, or None for an empty slot. `true_value`,
    if known, gives the expected return of a table of actions at an exploration rate.
    """

    def __init__(
        self,
        seed: int,
        settings: UcbSettings,
        counter: TransitionCounter,
        episodes: Episodes,
        player: Player,
        visits: Callable[[], Iterator[Visit | None]],
        true_value: Callable[[Array, float], float] | None,
    ) -> None:
        self.episodes, self.played, self.settings = episodes, 0, settings
        # The value of the policy that each leaf was played with.
        self.values: list[float] = []
        self._seed, self._counter = seed, counter
        self._player, self._true_value = player, true_value
        self._visits, self._deleted = visits, set[int]()
        self._pending_visits: Iterator[Visit | None] | None = None
        self._policy: TablePolicy | None = None

        def count(leaf: int) -> Array:
            first = (leaf - 1) * settings.leaf
            return self._counter(episodes.between(first, first + settings.leaf))

        self.sums = NoisySums(count, settings.sigma, settings.is_tree, seeding.secret_generator())

    @property
    def reward_bound(self) -> float:
        return self._counter.reward_bound

    def policy(self, played: int, *, optimistic: bool) -> TablePolicy:
        """Plan a policy from the sums that had been released after `played` episodes."""
        settings, counter = self.settings, self._counter
        counts, noise = self.sums.prefix(played // settings.leaf)
        known = planning.estimate(
            np.broadcast_to(counts, counter.shape), settings.threshold * noise
        )
        bonus: Array | float = 0.0
        untried = min(0.0, known.rewards.min())
        if optimistic:
            weights = settings.sampling_bonus, settings.noise_bonus * noise
            bonus, untried = planning.exploration_bonus(known.visits, *weights), 1.0
        q = planning.value_iteration(known, bonus, untried, counter.horizon)
        return TablePolicy(counter.codes, q * counter.reward_bound)

    def play_some(self, limit: int) -> None:
        """Play the next batch of episodes with one policy, stopping at episode `limit`."""
        first, leaf = self.played, self.settings.leaf
        group = first // EPISODES_AT_ONCE
        stop = min(limit, (first // leaf + 1) * leaf, (group + 1) * EPISODES_AT_ONCE)
        exploration = self.settings.exploration if first >= leaf else 1.0
        policy = self._policy = self._policy or self.policy(first, optimistic=True)
        if self._true_value and len(self.values) == first // leaf:
            self.values.append(self._true_value(policy.q.argmax(1), exploration))

        # Each slot has its own draws, so leaving one empty does not change the others.
        shape = (2, EPISODES_AT_ONCE, self._counter.horizon)
        draws = seeding.generator(self._seed, "acting", group).random(shape)
        chances, picks = draws[:, first % EPISODES_AT_ONCE :]
        explores, random = chances < exploration, (picks * self._counter.actions).astype(int)

        def choose(step: int, live: Array, observations: Array) -> Array:
            greedy = policy.act(observations, step)
            return np.where(explores[live, step], random[live, step], greedy)

        self._pending_visits = self._pending_visits or itertools.islice(self._visits(), first, None)
        coming = enumerate(itertools.islice(self._pending_visits, stop - first), first)
        visits = [None if place in self._deleted else visit for place, visit in coming]
        try:
            self._player.play(visits, choose, self.episodes.between(first, stop))
            self.played = stop
            if stop % leaf == 0:
                self.sums.release()
                self._policy = None
        except (RunError, UserError) as error:
            raise RunError(
                f"in episodes {first} to {stop - 1} of seed {self._seed}, {error}"
            ) from error

    def replay_bound(self, places: Sequence[int]) -> float:
        """Bound the chance that deleting these episodes forces later ones to be replayed."""
        leaf, released = self.settings.leaf, len(self.sums.nodes)
        paths = (coupling.path(at // leaf + 1, released, self.settings.is_tree) for at in places)
        held = Counter(itertools.chain.from_iterable(paths))
        changes = (count * self._counter.norm for count in held.values())
        return coupling.replay_bound(changes, self.settings.sigma)

    def delete(self, places: Sequence[int], coins: np.random.Generator) -> int:
        """Erase these episodes, and rewind if a sum is rejected. Return how many to replay."""
        leaves, before = {place // self.settings.leaf + 1 for place in places}, self.played
        self._deleted.update(places)
        last = self.sums.delete(leaves, lambda: self.episodes.erase(places), coins)
        if last is not None:
            self.played, self._pending_visits, self._policy = last * self.settings.leaf, None, None
            self.episodes.erase(slice(self.played, None))
            del self.values[last:]
        return before - self.played

    def state(self) -> State:
        played = self.episodes.between(0, self.played)._asdict()
        return {
            "episodes": {name: torch.from_numpy(column) for name, column in played.items()},
            "nodes": torch.from_numpy(np.array(self.sums.nodes)),
            "values": torch.tensor(self.values, dtype=torch.float64),
            "reward_bound": self.reward_bound,
        }

    def load_state(self, state: State) -> None:
        bound = state.get("reward_bound", self.reward_bound)  # Earlier runs have it in the config.
        self._counter = replace(self._counter, reward_bound=bound)
        self.played = len(state["episodes"]["lengths"])
        for name, column in self.episodes.between(0, self.played)._asdict().items():
            column[:] = state["episodes"][name].numpy()
        self.sums.nodes = list(state["nodes"].numpy().copy())
        self.values = state["values"].tolist()
