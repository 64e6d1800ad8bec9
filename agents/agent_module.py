"""`agent.module`: a trained agent on batches of tensors, and as a TorchRL policy."""

from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor
from torch.nn import functional

from trl_unlearn.agents.action_module import ActionModule, nested, part_at
from trl_unlearn.core.errors import UserError
from trl_unlearn.core.masks import MASK, NEEDS_A_MASK, NONE_LEGAL
from trl_unlearn.core.spaces import Leaf


class _Entry(NamedTuple):
    """Where and how a TorchRL environment keeps one array of an observation or an action."""

    key: Any
    shape: tuple[int, ...]
    dtype: torch.dtype
    is_one_hot: bool


class _Entries(NamedTuple):
    observations: list[_Entry]
    actions: list[_Entry]


class AgentModule(TensorDictModuleBase):
    """Maps a batch of raw observations to actions, each as the environment has them.

    Called on tensors, with any batch axes first, it returns the actions, or `(action, ask)` if
    the agent has a gate. Called on a TensorDict it writes "action", and for that it must know the
    environment's encodings: a TorchRL collector tells it, and otherwise `for_env` does.
    An agent that was trained with masks beside its observations takes them as `action_mask`, or
    under that key.
    """

    def __init__(self, acting: ActionModule, env: Any = None, guess: bool = False) -> None:
        super().__init__()
        self.acting, self._guess = acting, guess
        self._entries: _Entries | None = None
        self.in_keys, self.out_keys = ["observation"], ["action"]
        if env is not None:
            self._bind(env)

    def for_env(self, env: Any, *, guess: bool = False) -> "AgentModule":
        """Return this policy for a TorchRL environment, as `env.rollout` and wrappers need it.

        Where a gate must ask, the policy raises a `UserError`. With `guess` it writes a guess that
        no mentor has shown to be safe, and marks those rows in "ask", for you to replace.
        """
        return AgentModule(self.acting, env, guess)

    def register_collector(self, collector: Any) -> None:
        """Take the encodings from a TorchRL collector, which calls this on its policy."""
        self._bind(collector.env)

    def _bind(self, env: Any) -> None:
        if not hasattr(env, "full_action_spec_unbatched"):
            raise UserError("the environment must be TorchRL's: wrap it in torchrl.envs.GymWrapper")
        acting = self.acting
        observed, taken = env.full_observation_spec_unbatched, env.full_action_spec_unbatched
        entries = _Entries(
            [_find(leaf, observed, "observation") for leaf in acting.observations.leaves],
            [_find(leaf, taken, "action") for leaf in acting.actions.leaves],
        )
        if self._entries not in (None, entries):
            raise UserError(
                "this module already serves an environment with other keys or encodings: "
                "take `agent.module` again"
            )
        self.in_keys = [entry.key for entry in entries.observations]
        self.out_keys = [entry.key for entry in entries.actions]
        if acting.policy.horizon is not None:
            if "step_count" not in observed:
                raise UserError(
                    "this agent's action depends on the step in the episode: "
                    "add torchrl.envs.StepCounter() to the environment"
                )
            self.in_keys = [*self.in_keys, "step_count"]
        if acting.observations.appends_mask:
            if MASK not in observed:
                raise UserError(
                    f'this agent was trained with action masks: the environment needs "{MASK}" '
                    "in its observation spec"
                )
            self.in_keys = [*self.in_keys, MASK]
        if acting.policy.can_ask:
            self.out_keys = [*self.out_keys, "ask"]
        self._entries = entries

    def forward(self, observation: Any, step: Any = 0, *, action_mask: Any = None) -> Any:
        """Return the actions. `step`, one number or one for each row, is for a fixed horizon."""
        if isinstance(observation, TensorDictBase):
            if action_mask is not None:
                raise UserError(f'with a TensorDict, the mask belongs under its key "{MASK}"')
            return self._write_action(observation)
        leaves = self.acting.observations.leaves
        try:
            parts = [part_at(observation, leaf) for leaf in leaves]
        except (LookupError, TypeError) as error:
            paths = [leaf.path for leaf in leaves]
            raise UserError(f"the observations need a batch at each of {paths}") from error
        actions, ask = self._act(parts, step, action_mask)
        action = nested(self.acting.actions.description, iter(actions))
        return action if ask is None else (action, ask)

    @torch.no_grad()
    def _act(
        self, parts: list[Any], step: Any, action_mask: Any
    ) -> tuple[list[Tensor], Tensor | None]:
        """Check each leaf's observations, and return each leaf's actions and any `ask`."""
        acting, device = self.acting, self.acting.starts.device
        try:
            checked = [
                _checked(_tensor(part).to(device), leaf, acting.policy.can_ask)
                for part, leaf in zip(parts, acting.observations.leaves, strict=True)
            ]
        except (RuntimeError, TypeError, ValueError) as error:
            raise UserError(f"an observation does not fit the space: {error}") from error
        batch, *others = {values.shape[:-1] for values in checked}
        if others:
            raise UserError("the parts of the observations differ in their batch axes")
        step = torch.as_tensor(step, device=device)
        if step.shape not in ((), batch) or step.is_floating_point() or (step < 0).any():
            raise UserError("step must be a whole number from 0, or one for each observation")
        observation = nested(acting.observations.description, iter(checked))
        masks = self._checked_masks(action_mask, checked)
        result = acting(observation, step.expand(batch).reshape(-1), masks)
        action, ask = result if acting.policy.can_ask else (result, None)
        actions = [
            part_at(action, leaf).reshape((*batch, *leaf.shape)) for leaf in acting.actions.leaves
        ]
        return actions, None if ask is None else ask.reshape(batch)

    def _checked_masks(self, given: Any, parts: list[Tensor]) -> Tensor | None:
        """Check that each row has a legal action, and return any masks to append, flattened."""
        codec, batch = self.acting.observations, parts[0].shape[:-1]
        if codec.appends_mask:
            if given is None:
                raise UserError(NEEDS_A_MASK)
            masks = _tensor(given).to(parts[0].device)
            if masks.shape != (shape := (*batch, codec.mask_size)):
                raise UserError(f"the action masks have shape {tuple(masks.shape)}, not {shape}")
        elif given is not None:
            raise UserError(
                "this module takes no action_mask, since the agent was not trained with masks "
                "beside its observations: agent.act takes one"
            )
        elif codec.mask is None:
            return None
        else:
            (masks,) = (
                own for own, leaf in zip(parts, codec.leaves, strict=True) if MASK in leaf.path
            )
        if ((masks != 0) & (masks != 1)).any():
            raise UserError("an action mask should have 1 for a legal action and 0 for any other")
        if not (masks != 0).any(-1).all():
            raise UserError(NONE_LEGAL)
        return masks.reshape(-1, codec.mask_size) if codec.appends_mask else None

    def _write_action(self, data: TensorDictBase) -> TensorDictBase:
        if self._entries is None:
            # A one-hot environment would take any plain index for action 0, without a word.
            raise UserError(
                "on a TensorDict the module must know how the environment encodes actions: "
                "use agent.module.for_env(env)"
            )
        acting, batch = self.acting, data.batch_size
        parts = [
            _read(data[entry.key], entry, leaf).reshape((*batch, *leaf.shape))
            for entry, leaf in zip(
                self._entries.observations, acting.observations.leaves, strict=True
            )
        ]
        step = 0 if acting.policy.horizon is None else data["step_count"].reshape(batch)
        masks = data.get(MASK, None) if acting.observations.appends_mask else None
        actions, ask = self._act(parts, step, masks)
        if ask is not None:
            if not self._guess and ask.any():
                raise UserError(
                    "the agent's gate allows no action for an observation, so it must ask a "
                    'mentor: use agent.module.for_env(env, guess=True), which marks it in "ask"'
                )
            data.set("ask", ask)
        for entry, leaf, action in zip(
            self._entries.actions, acting.actions.leaves, actions, strict=True
        ):
            if entry.is_one_hot:
                columns = zip(action.reshape(-1, leaf.size).unbind(1), _counts(leaf), strict=True)
                action = torch.cat([functional.one_hot(*each) for each in columns], -1)
            data.set(entry.key, action.reshape((*batch, *entry.shape)).to(entry.dtype))
        return data


def _tensor(part: Any) -> Tensor:
    """Convert through NumPy, as `Agent.act` does: torch rounds lists, and refuses flipped views."""
    return part if isinstance(part, Tensor) else torch.from_numpy(np.array(part))


def _checked(values: Tensor, leaf: Leaf, can_ask: bool) -> Tensor:
    """Return `values` as `[*batch, size]`, or raise a ValueError for what `Agent.act` refuses."""
    batch = values.shape[: values.ndim - len(leaf.shape)]
    if values.shape != (*batch, *leaf.shape):
        raise ValueError(f"its shape is {tuple(values.shape)}, which does not end in {leaf.shape}")
    values = values.reshape(*batch, leaf.size)
    if values.dtype != torch.uint8 or leaf.counts is not None:
        is_finite = values.float().isfinite().all(-1)
        if not can_ask and not is_finite.all():
            raise ValueError("it is not finite")
        if leaf.counts is not None or leaf.is_bytes:
            leaf.check(values[is_finite].cpu().double().numpy())
    return values


def _find(leaf: Leaf, specs: Any, name: str) -> _Entry:
    """Find a leaf among an environment's observation or action specs."""
    path, keys = tuple(map(str, leaf.path)), list(specs.keys(True, True))
    lone = [key for key in keys if key != "step_count"]
    places = [path, (name, *path)] if path else [name, "pixels", *lone[: len(lone) == 1]]
    key = next((place for place in places if place in specs.keys(True, True)), None)
    if key is None:
        raise UserError(f"the environment has no {name} at {places[0]}, only at {keys}")
    shape = tuple(specs[key].shape)
    is_plain = shape == leaf.shape or leaf.size == np.prod(shape) == 1
    # A one-hot vector has no place for categories that do not start at 0.
    can_be_one_hot = leaf.start is not None and not leaf.start.any()
    if not is_plain and not (can_be_one_hot and np.prod(shape) == leaf.feature_count):
        hint = "" if leaf.start is None else "; try categorical_action_encoding=True"
        raise UserError(f"the environment's {key} has shape {shape}, not {leaf.shape}{hint}")
    # An agent may observe numbers where the environment has categories, as after flattening them.
    theirs, ours = _categories(specs[key]), None if leaf.counts is None else _counts(leaf)
    if theirs and theirs != ours and (ours or name == "action"):
        raise UserError(f"the environment's {key} has {theirs} categories, and the agent's {ours}")
    if name == "action" and not theirs and leaf.box is None and specs[key].dtype.is_floating_point:
        raise UserError(f"the environment's {key} is continuous, and the agent's is not")
    return _Entry(key, shape, specs[key].dtype, not is_plain)


def _categories(spec: Any) -> list[int] | None:
    """Return the number of categories in each entry of a TorchRL spec, if it has any."""
    kind, counts = type(spec).__name__, getattr(spec, "nvec", getattr(spec.space, "n", None))
    if counts is None or kind == "Binary":
        return None
    # Entries that are alike share one count. A one-hot spec's last axis is not of entries.
    shape = {"MultiOneHot": np.shape(counts), "OneHot": spec.shape[:-1]}.get(kind, spec.shape)
    return list(np.broadcast_to(counts, shape).ravel().tolist())


def _read(values: Tensor, entry: _Entry, leaf: Leaf) -> Tensor:
    if not entry.is_one_hot:
        return values
    vectors = values.reshape(-1, leaf.feature_count).split(_counts(leaf), 1)
    if ((values != 0) & (values != 1)).any() or any((each.sum(1) != 1).any() for each in vectors):
        raise UserError(f"the agent observes categories, but {entry.key} is not one-hot")
    return torch.stack([each.int().argmax(1) for each in vectors], 1)


def _counts(leaf: Leaf) -> list[int]:
    assert leaf.counts is not None
    return list(map(int, leaf.counts))
