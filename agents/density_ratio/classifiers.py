"""The density ratio from two classifiers, as in DARC (Eysenbach et al., 2021).

One tells target steps from source steps by the state and action. The other also sees the outcome,
and adds to the first one's logit. By Bayes' rule, what it adds is the log of the ratio.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from trl_unlearn.agents.nn.ensemble import gradient_of
from trl_unlearn.agents.nn.features import Features
from trl_unlearn.agents.nn.networks import perceptrons
from trl_unlearn.agents.nn.optimiser import MemberAdam
from trl_unlearn.core.codecs import Codecs
from trl_unlearn.core.interfaces import Array, Rows
from trl_unlearn.core.records import Batch, Steps
from trl_unlearn.core.seeding import generator
from trl_unlearn.core.state import State, copy_into
from trl_unlearn.ops.ratios import is_within_limit
from trl_unlearn.ops.rows import LIMIT, centres_and_spreads, deviations
from trl_unlearn.ops.schedules import has_grown

HIDDEN, ROWS, LR, MAX_NORM = (64,), 64, 1e-2, 10.0
UPDATES_PER_PASS = 16
# The state gets noise while there are few target steps, or the classifiers would memorise them.
# The noise is one standard deviation at this many steps, and falls with their fourth root.
BLUR_STEPS = 1_000
LARGEST_LOGIT = 20.0
# An entry that has not varied yet is looked at again whenever the steps have grown by this factor.
RESCALE_GROWTH = 1.25
ACTION_UNITS = "action_centre", "action_spread"
# A line through fewer rows than this, for each of its weights, would fit their noise.
ROWS_PER_WEIGHT = 4


class Classifiers:
    """Estimates the ratio online, with `updates` gradient steps for each target step.

    A continuous action often decides most of a move, and would hide how the tasks differ. So a
    linear fit of its effect is taken off both tasks' moves, which leaves their ratio as it is.
    Such a task is always standardised.
    """

    def __init__(
        self,
        codecs: Codecs,
        seeds: Sequence[int],
        device: torch.device,
        *,
        updates: float,
        prior: float,
        standardise: bool = True,
    ) -> None:
        self._codec, self._actions = codecs.observations, codecs.actions
        self._updates, self._prior, self._device = updates, prior, device
        self._features = Features(self._codec).to(device)
        width = self._actions.count if self._actions.is_discrete else self._actions.shape[0]
        choice, size = self._codec.feature_count + width, self._codec.size
        self._networks = {
            name: perceptrons([inputs, *HIDDEN, 1], seeds, name, starting_at_zero=True).to(device)
            for name, inputs in (("by_choice", choice), ("by_outcome", choice + size))
        }
        self._both = nn.ModuleDict(self._networks)
        self._optimiser = MemberAdam(self._both, LR, MAX_NORM)
        self._generators = [generator(seed, "blur") for seed in seeds]
        standardise = standardise or not self._actions.is_discrete
        self._standardise, self._has_units = standardise, ~self._codec.is_category & standardise
        limit = torch.from_numpy(np.where(self._has_units, LIMIT, np.inf))
        dtype = torch.float64 if self._codec.dtype == np.float64 else torch.float32
        self._limit = limit.to(device, dtype)
        # Each entry's are set once. Until it has varied its spread is infinite, so it is read as 0.
        unset = np.where(self._has_units, np.inf, 1.0)
        first = {"centre": np.zeros(size), "spread": unset, "move": unset}
        self._units = {
            name: torch.tensor(values, dtype=dtype, device=device).repeat(len(seeds), 1, 1)
            for name, values in (first | ({"drift": np.zeros(size)} if standardise else {})).items()
        }
        if not self._actions.is_discrete:
            for name, value in zip(ACTION_UNITS, (0.0, np.inf), strict=True):
                own = np.full((len(seeds), 1, width), value, self._actions.dtype)
                self._units[name] = torch.from_numpy(own).to(device)
            self._units["effect"] = self._limit.new_zeros(len(seeds), width, size)

    def learn(self, target: Rows, source: Rows, before: int, now: int) -> None:
        if not before or has_grown(before, now, RESCALE_GROWTH):
            for member in range(len(self._generators)):
                self._set_action_units(member, target, source)
                self._set_units(member, target, source, is_first=not before)
        due = int(now * self._updates) - int(before * self._updates)
        for done in range(0, due, UPDATES_PER_PASS):
            updates = min(UPDATES_PER_PASS, due - done)
            sides = [self._inputs(rows.sample(updates * ROWS), now) for rows in (target, source)]
            for ours, theirs in zip(*(side.chunk(updates, 1) for side in sides), strict=True):
                self._update(torch.cat([ours, theirs], 1), now)

    def _set_units(self, member: int, target: Rows, source: Rows, is_first: bool) -> None:
        size, units = self._codec.size, self._units
        if self._standardise:
            is_due = units["spread"][member, 0].isinf().cpu().numpy()
        else:
            is_due = ~self._codec.is_category & is_first
        if not is_due.any():
            return
        if self._standardise:
            held = (rows.held(member).without_masks(size) for rows in (target, source))
            both = Steps(*map(np.concatenate, zip(*held, strict=True)))
            ends = both.observation[:, is_due], both.next_observation[:, is_due]
            found = _fit_units(*ends, self._standard_actions(member, both.action))
        else:
            steps = source.held(member).without_masks(size)
            seen = steps.observation.astype(float)
            found = {
                "centre": seen.mean(0)[is_due],
                "spread": deviations(seen)[is_due],
                "move": deviations(steps.next_observation - seen)[is_due],
            }
        for name, values in found.items():
            own = units[name][member]
            own[:, torch.from_numpy(is_due)] = torch.from_numpy(values).to(own)

    def _standard_actions(self, member: int, actions: Array) -> Array | None:
        if self._actions.is_discrete:
            return None
        centre, spread = (self._units[name][member].cpu().numpy() for name in ACTION_UNITS)
        standard: Array = ((actions - centre) / spread).clip(-LIMIT, LIMIT)
        return standard

    def _set_action_units(self, member: int, target: Rows, source: Rows) -> None:
        """Scale continuous actions by those taken, since the tasks' bounds may differ."""
        if self._actions.is_discrete:
            return
        centre, spread = (self._units[name][member, 0] for name in ACTION_UNITS)
        if (is_due := spread.isinf()).any():
            taken = np.vstack([rows.held(member).action for rows in (target, source)])
            middle, width = torch.from_numpy(centres_and_spreads(taken)).to(centre)
            centre[is_due], spread[is_due] = middle[is_due], width.where(width > 0, np.inf)[is_due]

    def _action_inputs(self, action: Tensor) -> Tensor:
        """Return one-hot or standardised actions. Blurring them would hide what caused a move."""
        if self._actions.is_discrete:
            zeros = torch.zeros(*action.shape, self._actions.count, device=action.device)
            return zeros.scatter_(-1, action[..., None], 1.0)
        centre, spread = (self._units[name] for name in ACTION_UNITS)
        return ((action - centre) / spread).clamp(-LIMIT, LIMIT).float()

    def _inputs(self, rows: Batch, blurred_at: int | None = None) -> Tensor:
        """Return the state, the action, and the change of state, squashed where it is large."""
        units, size, limit = self._units, self._codec.size, self._limit
        seen = rows.observation[..., :size].to(limit)
        standard = ((seen - units["centre"]) / units["spread"]).clamp(-limit, limit)
        state = self._features(standard.float())
        if blurred_at is not None:
            shape = state.shape[1:]
            noise = np.stack([rng.standard_normal(shape, np.float32) for rng in self._generators])
            blur = (BLUR_STEPS / blurred_at) ** 0.25
            state = state + torch.from_numpy(noise).to(self._device) * blur
        move = rows.next_observation[..., :size].to(limit) - seen - units.get("drift", 0)
        action = self._action_inputs(rows.action)
        # Entry by entry: a matrix product would round a member's rows by its place among others.
        for at, effect in enumerate(units["effect"].split(1, 1) if "effect" in units else ()):
            move = move - action[..., at, None] * effect
        move = (move / units["move"]).clamp(-limit.square(), limit.square()).float()
        squashed = move / (1 + move.abs()).sqrt()
        return torch.cat([state, action, squashed], -1)

    def _update(self, inputs: Tensor, steps: int) -> None:
        by_choice = self._networks["by_choice"](inputs[..., : -self._codec.size])[..., 0]
        log_ratio = self._networks["by_outcome"](inputs)[..., 0]
        is_target = torch.zeros_like(by_choice)
        is_target[:, :ROWS] = 1
        losses = sum(
            functional.binary_cross_entropy_with_logits(
                logits.contiguous(), is_target, reduction="none"
            )
            for logits in (by_choice, by_choice.detach() + log_ratio)
        )
        loss = (losses + log_ratio.square() * (self._prior / steps)).mean(-1)
        self._optimiser.step(gradient_of(loss, self._both))

    @torch.no_grad()
    def __call__(self, rows: Batch) -> Tensor:
        log_ratio: Tensor = self._networks["by_outcome"](self._inputs(rows))[..., 0]
        # One member at a time: the last few entries of a pass are rounded another way.
        return torch.stack([own.clamp(max=LARGEST_LOGIT).exp() for own in log_ratio])

    def member_state(self, member: int) -> State:
        return {
            **{name: network.member_weights(member) for name, network in self._networks.items()},
            "units": {name: values[member] for name, values in self._units.items()},
            "optimiser": self._optimiser.member_state(member),
            "generator": self._generators[member].bit_generator.state,
        }

    def load_member_state(self, member: int, state: State) -> None:
        views = self.member_state(member)
        for name in (*self._networks, "units"):
            copy_into(views[name], state[name])
        self._optimiser.load_member_state(member, state["optimiser"])
        self._generators[member].bit_generator.state = state["generator"]


def _fit_units(before: Array, after: Array, actions: Array | None) -> dict[str, Array]:
    """Return each entry's centre and spread, and those of its change: `drift` and `move`.

    The change is what remains after the `effect` of any continuous `actions`.
    """
    centre, spread = centres_and_spreads(np.vstack([before, after]))
    spread = np.where(spread > 0, spread, np.inf)
    usual, moves = is_within_limit(before, after, centre, spread), after - before.astype(float)
    found = {"centre": centre, "spread": spread}
    if actions is not None:
        slopes = [
            _slopes(actions[own], each[own]) for each, own in zip(moves.T, usual.T, strict=True)
        ]
        found["effect"] = np.column_stack(slopes)
        moves = moves - actions @ found["effect"]
    drift, move = centres_and_spreads(moves, usual)
    # The floor keeps rounding error from being magnified where every move is the same.
    return found | {"drift": drift, "move": np.maximum(move, 1e-3 * spread)}


def _slopes(actions: Array, moves: Array) -> Array:
    """Return the least-squares slope of the moves on each entry of the actions, or else zeros."""
    design = np.column_stack([actions, np.ones(len(actions))])
    if len(design) < ROWS_PER_WEIGHT * design.shape[1]:
        return np.zeros(actions.shape[1])
    slopes: Array = np.linalg.lstsq(design, moves, rcond=1e-6)[0][:-1]
    return slopes
