"""All that alignment learns from a source alone: its scales, features and one-step answers."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from trl_unlearn.alignment.scales import Encoding, Scales, Standard
from trl_unlearn.alignment.simulator import ENDING_HOOK, REWARD_HOOK, Simulator
from trl_unlearn.alignment.step_model import StepModel
from trl_unlearn.core.errors import UserError
from trl_unlearn.core.interfaces import Array
from trl_unlearn.core.records import Steps
from trl_unlearn.core.seeding import generator
from trl_unlearn.core.state import State, as_arrays, as_tensors
from trl_unlearn.data.replay import some_of
from trl_unlearn.envs.settable import HOOK
from trl_unlearn.ops.robust import whitening

# The most source rows that are learned from, and that a check plays again.
MOST_ROWS, CHECKED_ROWS = 2**15, 256
# A network takes one update for this many rows, up to a limit.
ROWS_PER_UPDATE, MOST_UPDATES = 4, 2_000
# A feature is dropped if the earlier ones leave less than this of it.
LEAST_NOVELTY = 0.05
MOST_PRODUCTS = 200
# An answer within this share of a usual step repeats it.
TOLERANCE = 0.01
# A learned model is trusted at states like this share of the source's own.
FAMILIAR = 0.95
# In a source's usual change or reward. A larger gap is a placeholder, or a reset in the log.
LARGEST_GAP = 30.0


class Comparison(NamedTuple):
    """Real steps beside the source's answers, in units of its usual change or reward.

    `gaps` is the real next observation less the answer. `answered` is the source's reward for its
    own outcome, and `followed` what it would pay for the real one. `ends` marks a real ending,
    and `ends_otherwise` a step at which just one of the two tasks ends its episode.
    """

    features: Array
    changes: Array
    gaps: Array
    reward: Array
    answered: Array
    followed: Array
    ends: Array
    ends_otherwise: Array

    def at(self, rows: Array) -> "Comparison":
        return Comparison(*(column[rows] for column in self))

    def other_endings(self, prior: float) -> float:
        """Return the share of endings that just one task has, with `prior` more that both have."""
        return float(self.ends_otherwise.sum() / ((self.ends | self.ends_otherwise).sum() + prior))


@dataclass(frozen=True)
class SourceModel:
    """Features of a step that are white on the source's rows, and what answers for the source.

    If it `asks`, the `simulator` answers, and otherwise `steps` does. One that `is_exact` repeats
    its own steps, so what it does to the state is a feature too. `waves` projects the inputs onto
    curved features. `own_errors` are a sample of the answers' errors on the source's own rows,
    and `familiar_norm` is the squared norm that few of those rows' features pass.
    `chance_endings` is the share of its own endings that its answers get wrong.
    """

    steps: StepModel
    simulator: Simulator | None
    asks: bool
    is_exact: bool
    waves: Array
    whitener: Array
    own_errors: Array
    familiar_norm: Array
    chance_endings: Array

    @property
    def scales(self) -> Scales:
        return self.steps.scales

    @classmethod
    def fit(
        cls, encoding: Encoding, simulator: Simulator | None, source: Steps, waves: int, seed: int
    ) -> "SourceModel":
        source = source.at(some_of(len(source.reward), MOST_ROWS))
        steps = StepModel(encoding, Scales.of(encoding, source), {})
        checked = source.at(some_of(len(source.reward), CHECKED_ROWS))
        asks, is_exact = _try_asking(steps, simulator, checked, seed)
        updates = min(len(source.reward) // ROWS_PER_UPDATE + 1, MOST_UPDATES)
        if not asks:
            steps.fit_changes(source, updates, seed)
        if not (simulator and simulator.reward_of):
            steps.fit_rewards(source, updates, seed)
        if not (simulator and simulator.ends_at) and (steps.scales.is_movable.any() or not asks):
            steps.fit_endings(source, updates // 2, seed)

        plain = _plain_inputs(steps, source, is_exact)
        projection = generator(seed, "waves").standard_normal((plain.shape[1], waves))
        projection /= np.sqrt(plain.shape[1])
        whitener = whitening(_with_curves(plain, steps.scales, projection), LEAST_NOVELTY)
        model = cls(steps, simulator, asks, is_exact, projection, whitener, *np.empty((3, 0)))
        model._check_hooks(checked)
        own = model.compare(checked, seed)
        errors = np.abs(np.column_stack([own.gaps, own.reward - own.followed]))
        familiar_norm = np.quantile(np.square(model.features(source)).sum(1), FAMILIAR)
        found = {"familiar_norm": familiar_norm, "chance_endings": own.other_endings(1e-9)}
        arrays: State = {name: np.array(each) for name, each in found.items()}
        return replace(model, own_errors=errors, **arrays)

    @property
    def repeats_rewards(self) -> bool:
        return self.asks and bool(np.median(self.own_errors[:, -1]) < TOLERANCE)

    def is_familiar(self, features: Array) -> Array:
        """Mark the rows for which the source's answer can be trusted."""
        return np.asarray((np.square(features).sum(1) <= self.familiar_norm) | self.asks)

    def _count(self, inputs: int) -> int:
        return int(self.whitener[:, :inputs].any(0).sum())

    @property
    def plain_count(self) -> int:
        return self._count(len(self.waves))

    @cached_property
    def levels(self) -> list[int]:
        """How many features there are up to the constant, the action, and each later kind."""
        plain, everything = len(self.waves), len(self.whitener)
        ends = 1, 1 + len(self.scales.actions.mean), plain, everything - self.waves.shape[1]
        return sorted(set(map(self._count, (*ends, everything))))

    @cached_property
    def _to_features(self) -> Array:
        return np.ascontiguousarray(self.whitener[:, self.whitener.any(0)])

    def features(self, answered: Steps) -> Array:
        """Return the features of steps that have the source's own outcomes."""
        plain = _plain_inputs(self.steps, answered, self.is_exact)
        return np.asarray(_with_curves(plain, self.scales, self.waves) @ self._to_features)

    def rewards(self, steps: Steps) -> Array:
        """Return what the source would pay for these steps, had they gone as they say."""
        if self.simulator and self.simulator.reward_of:
            return self.simulator.reward_of(steps.observation, steps.action, steps.next_observation)
        return self.steps.rewards(steps)

    def ends(self, observations: Array) -> Array | None:
        """Return whether the source would end an episode at each, if that can be told."""
        if self.simulator and self.simulator.ends_at:
            return self.simulator.ends_at(observations)
        return self.steps.ends(observations) if "ending" in self.steps.networks else None

    def compare(self, real: Steps, seed: int) -> Comparison:
        units, changes = self.scales.units, self.steps.encoding.changes
        if self.simulator and self.asks:
            answer = self.simulator.answers(real, seed)
            followed = answer.reward + self.rewards(real) - self.rewards(answer)
        else:
            followed, reached = self.rewards(real), self.steps.next_observations(real)
            answer = real._replace(reward=followed, next_observation=reached)
        moved, gaps = (
            np.nan_to_num(each / units[:-1]).clip(-LARGEST_GAP, LARGEST_GAP)
            for each in (changes(real), changes(real) - changes(answer))
        )
        return Comparison(
            features=self.features(answer),
            changes=moved,
            gaps=gaps,
            reward=real.reward / units[-1],
            answered=answer.reward / units[-1],
            followed=followed / units[-1],
            ends=real.discount == 0,
            ends_otherwise=self._ends_otherwise(real, answer),
        )

    def _ends_otherwise(self, real: Steps, answer: Steps) -> Array:
        ended, expected = real.discount == 0, self.ends(real.next_observation)
        if expected is None and not self.asks:
            return np.asarray(ended & ~self.scales.ever_ends)
        differs = ((answer.discount == 0) != ended) | (not self.asks)
        return np.asarray(differs if expected is None else differs & (expected != ended))

    def _check_hooks(self, source: Steps) -> None:
        """Refuse a user's function that does not give the source's own rewards, or endings."""
        if (simulator := self.simulator) is None:
            return
        if simulator.reward_of:
            # Rewards may have noise, so it need only do about as well as their mean does.
            error = np.square(self.rewards(source) - source.reward).mean() ** 0.5
            if error > 1.1 * source.reward.std() + TOLERANCE * self.scales.units[-1]:
                raise UserError(f"{simulator.key}: {REWARD_HOOK} does not give its own rewards")
        if simulator.ends_at:
            goes_on = source.next_observation[source.discount > 0]
            if len(goes_on) and simulator.ends_at(goes_on).mean() > 0.1:
                raise UserError(f"{simulator.key}: {ENDING_HOOK} holds where its episodes go on")

    def state(self) -> State:
        scales = {
            name: each._asdict() if isinstance(each, Standard) else each
            for name, each in self.scales._asdict().items()
        }
        names = "waves", "whitener", "own_errors", "familiar_norm", "chance_endings"
        arrays = {name: getattr(self, name) for name in names}
        facts = {"asks": self.asks, "is_exact": self.is_exact, "networks": self.steps.networks}
        return facts | {"arrays": as_tensors(arrays | {"scales": scales})}

    @classmethod
    def from_state(
        cls, encoding: Encoding, simulator: Simulator | None, state: State
    ) -> "SourceModel":
        arrays = as_arrays(state["arrays"])
        scales: State = {
            name: Standard(**each) if isinstance(each, dict) else each
            for name, each in arrays.pop("scales").items()
        }
        networks = {
            name: {key: each.clone() for key, each in own.items()}
            for name, own in state["networks"].items()
        }
        steps = StepModel(encoding, Scales(**scales), networks)
        return cls(steps, simulator, state["asks"], state["is_exact"], **arrays)


def _plain_inputs(model: StepModel, steps: Steps, with_changes: bool) -> Array:
    encoding, scales = model.encoding, model.scales
    parts = [
        np.ones((len(steps.action), 1)),
        scales.actions(encoding.actions(steps.action)),
        scales.states(encoding.states(steps.observation)),
    ]
    if with_changes:
        parts.append(scales.changes(encoding.changes(steps)))
    return np.concatenate(parts, 1)


def _with_curves(plain: Array, scales: Scales, projection: Array) -> Array:
    """Append each product of an action and a state, and sines of random projections."""
    if not projection.size:
        return plain
    actions, states = len(scales.actions.mean), len(scales.states.mean)
    taken, seen = plain[:, 1 : 1 + actions], plain[:, 1 + actions : 1 + actions + states]
    angles = plain @ projection
    angles[:, ::2] += np.pi / 2
    if actions * states > MOST_PRODUCTS:
        return np.concatenate([plain, np.sin(angles)], 1)
    products = (taken[:, :, None] * seen[:, None]).reshape(len(plain), -1)
    return np.concatenate([plain, products, np.sin(angles)], 1)


def _try_asking(
    model: StepModel, simulator: Simulator | None, source: Steps, seed: int
) -> tuple[bool, bool]:
    """Play the source's own steps again. Return whether it can be asked, and repeats them."""
    if simulator is None or not simulator.may_be_set:
        return False, False
    try:
        answer = simulator.answers(source, seed)
    except Exception as error:
        if simulator.has_own_setter:
            raise UserError(f"{simulator.key}: {HOOK} fails: {error}") from error
        return False, False  # Its observation is not the one that we took it for.
    reached, size = source.next_observation.astype(float), model.encoding.size
    errors = np.abs(answer.next_observation - reached)[:, :size]
    paid = np.abs(answer.reward - source.reward)[:, None]
    repeats = (np.hstack([errors, paid]) <= TOLERANCE * model.scales.units).all(1)
    if repeats.mean() > 0.5:
        again = simulator.answers(source, seed + 1)
        gaps = np.abs(again.next_observation.astype(float) - answer.next_observation)[:, :size]
        return True, bool((gaps <= TOLERANCE * model.scales.units[:-1]).all())
    if not simulator.has_own_setter:
        return False, False
    # A noisy simulator need only come nearer than it does when it is put in the wrong places.
    wrong = source._replace(observation=np.roll(source.observation, len(reached) // 2, 0))
    by_chance = np.abs(simulator.answers(wrong, seed).next_observation - reached)[:, :size]
    if ((errors - 0.9 * by_chance) / model.scales.units[:-1]).mean() > 0:
        raise UserError(
            f"{simulator.key}: after {HOOK}, a step does not go as it did from that observation"
        )
    return True, False
