"""Reads a TorchRL batch into flat tensors, and refuses one that a loss would get wrong."""

from typing import Any, NamedTuple

import torch
from tensordict import TensorDictBase
from torch import Tensor

from trl_unlearn.core.errors import UserError
from trl_unlearn.core.masks import legal_actions

Key = str | tuple[str, ...]


class TransitionBatch(NamedTuple):
    """`n` transitions, with any padding left out."""

    observation: Any
    action: Tensor
    action_mask: Tensor | None
    next_observation: Any
    next_action_mask: Tensor | None
    reward: Tensor  # This and the next three are each `[n]`.
    terminated: Tensor
    discount: Tensor
    weight: Tensor
    origin: TensorDictBase  # The batch that they were read from.


def read_transitions(
    data: TensorDictBase,
    weight: Tensor | None,
    ratio: Tensor | None,
    gamma: float,
    observation_key: Key,
    terminated_key: Key | None,
) -> TransitionBatch:
    """Flatten the batch axes of `data`, and drop any rows that a collector added as padding."""
    if not isinstance(data, TensorDictBase):
        raise UserError(f"the batch must be a TensorDict, not a {type(data).__name__}")
    if "steps_to_next_obs" in data and terminated_key is None:
        raise UserError(
            "TorchRL's MultiStep moves the next observation ahead but not 'terminated', so TD "
            "targets would reach past an episode's end: add RenameTransform(['terminated'], "
            "['ended'], create_copy=True) to the environment, and pass terminated_key='ended'"
        )
    reward, real = _column(data, ("next", "reward")), _real_rows(data)
    if not len(reward[real]):
        raise UserError("the batch is empty")
    has_action_mask = "action_mask" in data or "action_mask" in data["next"]
    return TransitionBatch(
        _entry(data, observation_key)[real],
        _entry(data, "action")[real],
        _entry(data, "action_mask")[real] if "action_mask" in data else None,
        _entry(data, ("next", observation_key))[real],
        _entry(data, ("next", "action_mask"))[real] if has_action_mask else None,
        reward[real],
        # Never "done", which is also true at a time limit, after which the future still counts.
        _column(data, ("next", terminated_key or "terminated")).bool()[real],
        _discounts(data, gamma, reward)[real],
        _weights(data, weight, ratio, reward)[real],
        data,
    )


def write_td_errors(data: TensorDictBase, errors: Tensor) -> None:
    """Give a prioritised buffer's sample the "td_error" that its priorities are updated from."""
    if "priority_weight" in data:
        column = errors.new_zeros(data.batch_size.numel())
        column[_real_rows(data)] = errors.detach().abs()
        data.set("td_error", column.reshape(data.batch_size))


def _real_rows(data: TensorDictBase) -> Tensor | slice:
    if data.get(("collector", "mask"), None) is not None:
        return _column(data, ("collector", "mask")).bool()
    # A "mask" that is under "next" too is an observation.
    mask = None if "mask" in data["next"] else data.get("mask", None)
    if mask is not None and mask.shape == data.batch_size and not mask.all():
        raise UserError(
            "if the batch's 'mask' marks padding, as after split_trajectories, pass "
            "batch[batch['mask']]; if not, pass batch.exclude('mask')"
        )
    return slice(None)


def _discounts(data: TensorDictBase, gamma: float, reward: Tensor) -> Tensor:
    dtype = torch.promote_types(reward.dtype, torch.float32)
    discount = torch.full_like(reward, gamma, dtype=dtype)
    if "steps_to_next_obs" in data:
        discount = discount ** _column(data, "steps_to_next_obs")
        summed_with = _column(data, "gamma") if "gamma" in data else discount
        if (summed_with - discount)[_real_rows(data)].abs().max() > 1e-5:
            raise UserError(f"the batch's rewards were summed with another gamma than {gamma}")
    return discount


def _weights(data: TensorDictBase, weight: Any, ratio: Any, reward: Tensor) -> Tensor:
    weight = data.get("priority_weight", None) if weight is None else weight
    product = torch.ones_like(reward, dtype=torch.float32)
    for name, factor in ("the weight", weight), ("the ratio", ratio):
        if factor is not None:
            factor = _one_per_row(torch.as_tensor(factor).detach().to(reward.device), data, name)
            if (factor < 0).any():
                raise UserError(f"{name} must not be negative: is it a logarithm?")
            product = product * factor
    return product


def _get(data: TensorDictBase, key: Any) -> Any:
    if (found := data.get(key, None)) is None:
        raise UserError(f"the batch has no {key!r}")
    return found


def _entry(data: TensorDictBase, key: Any) -> Any:
    found = _get(data, key)
    return found.reshape(data.batch_size.numel(), *found.shape[data.ndim :])


def _column(data: TensorDictBase, key: Any) -> Tensor:
    return _one_per_row(_get(data, key), data, repr(key))


def _one_per_row(values: Tensor, data: TensorDictBase, name: str) -> Tensor:
    shape = tuple(data.batch_size)
    if values.shape not in (shape, (*shape, 1)):
        raise UserError(
            f"{name} has shape {tuple(values.shape)}, but a TensorDict with the batch size "
            f"{shape} needs {shape} or {(*shape, 1)}"
        )
    return values.reshape(data.batch_size.numel())


def action_indices(action: Tensor, actions: int) -> Tensor:
    """Return `[n]` indices, from `[n]` or `[n, 1]` indices or from `[n, actions]` one-hot rows."""
    if action.shape[1:] == (actions,) and actions > 1:
        is_set = action == 1
        if not (is_set | (action == 0)).all() or (is_set.sum(1) != 1).any():
            raise UserError(f"'action' has {actions} entries in a row, but is not one-hot")
        return is_set.int().argmax(1)
    if action.shape[1:] not in ((), (1,)):
        raise UserError(
            f"each 'action' has shape {tuple(action.shape[1:])}: it must be an index, or one-hot "
            f"over the network's {actions} outputs"
        )
    indices = action.long()
    if ((indices != action) | (indices < 0) | (indices >= actions)).any():
        raise UserError(f"each 'action' must be a whole number from 0 to {actions - 1}")
    return indices.reshape(-1)


def allowed_by(mask: Tensor | None, q_values: Tensor) -> Tensor | None:
    """Return any mask as booleans in the values' shape. A row that allows nothing allows all."""
    if mask is None:
        return None
    if mask.numel() != q_values.numel():
        raise UserError(
            f"each 'action_mask' has shape {tuple(mask.shape[1:])}, but the network has "
            f"{q_values.shape[1]} outputs"
        )
    legal: Tensor = legal_actions(mask.reshape_as(q_values))
    return legal
