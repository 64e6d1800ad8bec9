"""Small networks that learn a source's step from its own rows: outcome, reward and ending."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from trl_unlearn.alignment.scales import Encoding, Scales
from trl_unlearn.core.interfaces import Array
from trl_unlearn.core.records import Steps
from trl_unlearn.core.seeding import generator
from trl_unlearn.ops.schedules import cosine

WIDTH, BATCH, LR = 64, 128, 1e-2
# Where the loss turns from squared to absolute, in the source's usual change or reward.
BEND = 0.05
# A potential, or what an ending pays, is about this many times a usual reward.
POTENTIAL = 10.0
# Endings follow a moved state only if the classifier finds this share of them, and as few false.
LEAST_F1 = 0.8

Weights = dict[str, Tensor]


def _initial(widths: Sequence[int], rng: np.random.Generator) -> Weights:
    """Draw a perceptron whose output starts at zero, with a linear path beside it."""
    drawn = {"skip": np.zeros((widths[0], widths[-1]))}
    for at, (inputs, outputs) in enumerate(itertools.pairwise(widths)):
        size = (at < len(widths) - 2) / math.sqrt(inputs)
        drawn[f"weight_{at}"] = size * rng.standard_normal((inputs, outputs))
        drawn[f"bias_{at}"] = size * rng.standard_normal(outputs)
    return {name: torch.tensor(each, dtype=torch.float32) for name, each in drawn.items()}


def _perceptron(weights: Weights, inputs: Tensor) -> Tensor:
    hidden = inputs
    for at in range(len(weights) // 2):
        hidden = functional.silu(hidden) if at else hidden
        hidden = torch.addmm(weights[f"bias_{at}"], hidden, weights[f"weight_{at}"])
    return torch.addmm(hidden, inputs, weights["skip"])


def _minimise(
    loss: Callable[[Tensor], Tensor], networks: Sequence[Weights], batches: Array
) -> None:
    weights = [each.requires_grad_() for network in networks for each in network.values()]
    adam = torch.optim.Adam(weights, LR, fused=True)
    for update, rows in enumerate(torch.from_numpy(batches)):
        adam.param_groups[0]["lr"] = LR * cosine(update, len(batches))
        adam.zero_grad()
        loss(rows).backward()
        adam.step()
    for each in weights:
        each.requires_grad_(False).grad = None


def _floats(*columns: Array) -> Tensor:
    return torch.from_numpy(np.column_stack(columns).astype(np.float32))


@dataclass(frozen=True)
class StepModel:
    """The `networks` that have been fitted, by name, on inputs under these `scales`.

    The reward is a cost of the state and action, plus the rise of a potential, plus what an ending
    brings. A network of all three at once could not tell what the next state has to do with it,
    since in a source that follows from the other two.
    """

    encoding: Encoding
    scales: Scales
    networks: dict[str, Weights]

    def _states(self, observations: Array) -> Tensor:
        return _floats(self.scales.states(self.encoding.states(observations)))

    def _actions(self, steps: Steps) -> Tensor:
        return _floats(self.scales.actions(self.encoding.actions(steps.action)))

    def _reward_inputs(self, steps: Steps) -> list[Tensor]:
        states = map(self._states, (steps.observation, steps.next_observation))
        return [*states, self._actions(steps), _floats(steps.discount == 0)[:, 0]]

    def _reward(self, state: Tensor, reached: Tensor, action: Tensor, ends: Tensor) -> Tensor:
        before, after = _perceptron(self.networks["state"], torch.cat([state, reached])).chunk(2)
        cost = before[:, 1] + _perceptron(self.networks["action"], action)[:, 0]
        rise = POTENTIAL * (after[:, 0] - before[:, 0])
        return cost + torch.where(ends > 0, POTENTIAL * after[:, 2], rise)

    def _change(self, inputs: Tensor) -> Tensor:
        return _perceptron(self.networks["change"], inputs)

    def rewards(self, steps: Steps) -> Array:
        predicted = self._reward(*self._reward_inputs(steps)).numpy()
        return np.asarray(predicted * self.scales.units[-1])

    def next_observations(self, steps: Steps) -> Array:
        inputs = torch.cat([self._states(steps.observation), self._actions(steps)], 1)
        reached = steps.observation.astype(float)
        reached[:, : self.encoding.size] += self._change(inputs).numpy() * self.scales.units[:-1]
        return reached

    def ends(self, observations: Array) -> Array:
        return _perceptron(self.networks["ending"], self._states(observations))[:, 0].numpy() > 0

    def fit_changes(self, source: Steps, updates: int, seed: int) -> None:
        rng, changes = generator(seed, "changes"), self.encoding.changes(source)
        inputs = torch.cat([self._states(source.observation), self._actions(source)], 1)
        wanted = _floats(np.nan_to_num(changes) / self.scales.units[:-1])
        self.networks["change"] = _initial([inputs.shape[1], WIDTH, WIDTH, wanted.shape[1]], rng)
        _minimise(
            lambda at: functional.smooth_l1_loss(self._change(inputs[at]), wanted[at], beta=BEND),
            [self.networks["change"]],
            rng.integers(len(inputs), size=(updates, BATCH)),
        )

    def fit_rewards(self, source: Steps, updates: int, seed: int) -> None:
        rng, inputs = generator(seed, "rewards"), self._reward_inputs(source)
        wanted = _floats(source.reward / self.scales.units[-1])[:, 0]
        self.networks["state"] = _initial([inputs[0].shape[1], WIDTH, WIDTH, 3], rng)
        self.networks["action"] = _initial([inputs[2].shape[1], WIDTH // 4, 1], rng)

        def loss(at: Tensor) -> Tensor:
            predicted = self._reward(*(each[at] for each in inputs))
            return functional.smooth_l1_loss(predicted, wanted[at], beta=BEND)

        networks = [self.networks["state"], self.networks["action"]]
        _minimise(loss, networks, _batches(source, updates, rng))

    def fit_endings(self, source: Steps, updates: int, seed: int) -> None:
        """Fit a classifier of the states that end an episode, and keep it if they can be told."""
        rng, ended = generator(seed, "endings"), source.discount == 0
        if ended.all() or not ended.any():
            return
        states, wanted = self._states(source.next_observation), _floats(ended)
        self.networks["ending"] = network = _initial([states.shape[1], WIDTH, WIDTH, 1], rng)
        _minimise(
            lambda at: functional.binary_cross_entropy_with_logits(
                _perceptron(network, states[at]), wanted[at]
            ),
            [network],
            _batches(source, updates, rng),
        )
        found = self.ends(source.next_observation)
        if 2 * (found & ended).sum() < LEAST_F1 * (found.sum() + ended.sum()):
            del self.networks["ending"]


def _batches(source: Steps, updates: int, rng: np.random.Generator) -> Array:
    """Draw each update's rows. Endings are rare, so a few places are kept for them."""
    batches = rng.integers(len(source.reward), size=(updates, BATCH))
    if len(endings := np.flatnonzero(source.discount == 0)):
        batches[:, : BATCH // 32] = rng.choice(endings, (updates, BATCH // 32))
    return batches
