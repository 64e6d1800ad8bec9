"""A small network of what the log's policy does, and of which features matter."""

import math

import numpy as np
import torch
from torch import Tensor

from trl_unlearn.agents.nn.ensemble import gradient_of
from trl_unlearn.agents.nn.networks import perceptrons
from trl_unlearn.agents.nn.optimiser import MemberAdam
from trl_unlearn.agents.nn.units import Units
from trl_unlearn.core.codecs import ObservationCodec
from trl_unlearn.core.interfaces import Array
from trl_unlearn.core.masks import legal_actions
from trl_unlearn.core.seeding import generator
from trl_unlearn.data.replay import some_of
from trl_unlearn.estimation.episodes import Episodes
from trl_unlearn.ops.bellman import action_value, among_legal

HIDDEN, BATCH, LR, WEIGHT_DECAY = (64, 64), 256, 3e-3, 0.1
# It stops once this many checks in a row have found no better weights.
MOST_CHECKS, UPDATES_PER_CHECK, PATIENCE = 30, 30, 4
ROWS_PER_PASS, PROBES = 4096, 4
LEAST_LOG_STD = -4.0
# The step matters if another row's in its place lowers the actions' mean log chance by this.
LEAST_GAIN = 0.02


def standard_scores(values: Array) -> Array:
    spread = values.std(0)
    return np.asarray((values - values.mean(0)) / np.where(spread > 0, spread, 1))


class BehaviourModel:
    """Predicts each row's action, reward and return to come, from its features and time.

    One member learns from each half of the people, and speaks for the other half. `actions` are
    indices below `count`, or else standard scores.
    """

    def __init__(
        self, episodes: Episodes, codec: ObservationCodec, actions: Array, count: int | None
    ) -> None:
        self._episodes, self._mask, self._count = episodes, codec.mask, count
        self._actions, self._units = torch.from_numpy(actions), Units(codec, 1)
        seen = episodes.steps["observation"]
        if self._units.has_inputs:
            self._units.fit_inputs(0, seen[some_of(len(seen), ROWS_PER_PASS)])
        paid = episodes.reward.cumsum()
        to_come = paid[episodes.last][episodes.episode] - paid + episodes.reward
        known = standard_scores(
            np.column_stack([episodes.reward, to_come, np.log1p(episodes.time)])
        )
        self._outcomes, self._clock = torch.from_numpy(known).float().split([2, 1], 1)
        widths = [codec.feature_count + 1, *HIDDEN, 2 + (count or 2 * actions.shape[1])]
        self._network = perceptrons(widths, [0, 1], "behaviour")
        halves = (np.flatnonzero(episodes.half == each) for each in (0, 1))
        self._fit([rows if len(rows) else np.arange(len(episodes)) for rows in halves])

    def features(self, observations: Array) -> Tensor:
        """Return standardised features, `[n, width]`."""
        features: Tensor = self._units(torch.from_numpy(observations)[None])[0]
        return features

    def _inputs(self, rows: Array) -> Tensor:
        seen = self._episodes.steps["observation"][rows.ravel()]
        return torch.cat([self.features(seen).unflatten(0, rows.shape), self._clock[rows]], -1)

    def _log_chances(self, outputs: Tensor, rows: Array, actions: Tensor) -> Tensor:
        if self._count is None:
            mean, log_std = outputs[..., 2:].chunk(2, -1)
            log_std = log_std.clamp(min=LEAST_LOG_STD)
            scores = (actions - mean) / log_std.exp()
            return -(scores.square() / 2 + log_std + math.log(2 * math.pi) / 2).sum(-1)
        seen = torch.from_numpy(self._episodes.steps["observation"])
        legal = None if self._mask is None else legal_actions(seen[:, self._mask][rows])
        if legal is not None:  # An action that was taken was possible, whatever its mask says.
            legal = legal.scatter(-1, self._actions[rows][..., None], True)
        return action_value(among_legal(outputs[..., 2:], legal).log_softmax(-1), actions)

    def _losses(self, rows: Array) -> Tensor:
        outputs = self._network.forward(self._inputs(rows))
        errors = (outputs[..., :2] - self._outcomes[rows]).square().mean(-1) / 4
        losses: Tensor = errors - self._log_chances(outputs, rows, self._actions[rows])
        return losses.mean(1)

    @torch.inference_mode(False)
    def _fit(self, halves: list[Array]) -> None:
        """Train each member on its half, and keep its best weights by the other half's loss."""
        adam, rng = MemberAdam(self._network, LR, 10.0, WEIGHT_DECAY), generator(0, "behaviour")
        self._checked = checked = np.stack(
            [rng.choice(rows, ROWS_PER_PASS) for rows in reversed(halves)]
        )
        best, least, waited = adam.weights.clone(), torch.full((2,), math.inf), 0
        for _ in range(MOST_CHECKS):
            total = torch.zeros_like(best)
            for _ in range(UPDATES_PER_CHECK):
                with torch.enable_grad():
                    losses = self._losses(np.stack([rng.choice(rows, BATCH) for rows in halves]))
                    adam.step(gradient_of(losses, self._network))
                total += adam.weights
            # The mean of recent weights has less of the steps' noise, which a ratio would compound.
            last = adam.weights.clone()
            adam.weights.copy_(total / UPDATES_PER_CHECK)
            with torch.no_grad():
                is_better = (losses := self._losses(checked)) < least
            best[is_better], least = adam.weights[is_better], least.minimum(losses)
            adam.weights.copy_(last)
            if (waited := 0 if is_better.any() else waited + 1) == PATIENCE:
                break
        adam.weights.copy_(best)

    @torch.no_grad()
    def chances(self, rows: Array, actions: Array) -> Array:
        """Return the chance, or the density, with which the log takes these actions at `rows`."""
        found = np.zeros(len(rows))
        for start in range(0, len(rows), ROWS_PER_PASS):
            own = rows[some := slice(start, start + ROWS_PER_PASS)]
            both = self._network(self._inputs(own).expand(2, -1, -1))
            outputs = both[1 - self._episodes.half[own], np.arange(len(own))]
            found[some] = self._log_chances(outputs, own, torch.from_numpy(actions[some])).numpy()
        return np.exp(found)

    @torch.no_grad()
    def heeds_time(self) -> bool:
        """Return whether the log's actions depend on the step, beyond what the features show."""
        inputs = self._inputs(rows := self._checked)
        knowing = self._log_chances(self._network(inputs), rows, self._actions[rows])
        inputs[..., -1] = inputs[..., -1].roll(1, 1)
        guessing = self._log_chances(self._network(inputs), rows, self._actions[rows])
        return float((knowing - guessing).mean()) > LEAST_GAIN

    @torch.inference_mode(False)
    def relevant_directions(self, count: int) -> Tensor:
        """Return `[width, count]`: the directions in which its predictions change most.

        Each is as long as its effect, so that features which change nothing count for nothing.
        """
        rows, rng = some_of(len(self._episodes), ROWS_PER_PASS // PROBES), generator(0, "probes")
        with torch.enable_grad():
            inputs = self._inputs(np.tile(rows, (2, PROBES))).requires_grad_()
            outputs = self._network(inputs)
            probes = torch.from_numpy(rng.standard_normal(outputs.shape, np.float32))
            probes[..., 2:] /= outputs.shape[-1] ** 0.5  # All the actions count as one outcome.
            (gradients,) = torch.autograd.grad(outputs, inputs, probes)
        slopes = gradients[..., :-1].flatten(0, 1).double()
        squares, directions = torch.linalg.eigh(slopes.T @ slopes)
        squares = squares - squares[-count - 1]  # The fit's noise is in every direction.
        effects = (squares[-count:] / squares[-1].clamp(min=1e-30)).clamp(min=1e-4).sqrt()
        scaled: Tensor = directions[:, -count:] * effects
        return scaled
