"""Saved state: a nested dict of tensors and JSON values, kept in one safetensors file."""

import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from trl_unlearn.core import files
from trl_unlearn.core.errors import UserError
from trl_unlearn.core.stored import MISMATCH, TENSOR_CHECKSUM, Stored, damaged, with_checksum

State = dict[str, Any]

# One key only: safetensors writes several in an order that changes from process to process.
_METADATA_KEY = "trl_unlearn"


class Sealed(dict[str, State]):
    """States that never change under their keys, so a checkpoint need write each only once."""


def save_state(path: Path, state: State) -> None:
    """Write `state` atomically, with checksums. A tensor's name is its keys joined by `/`."""
    tensors: dict[str, torch.Tensor] = {}

    def without_tensors(branch: State, prefix: str) -> State:
        rest: State = {}
        for key, value in branch.items():
            if isinstance(value, torch.Tensor):
                tensors[prefix + quote(key, safe="")] = value.detach().cpu().contiguous()
            elif isinstance(value, dict):
                rest[key] = without_tensors(value, f"{prefix}{quote(key, safe='')}/")
            else:
                rest[key] = value
        return rest

    entries = without_tensors(state, "")
    entries[TENSOR_CHECKSUM] = _checksum(tensors)
    metadata = {_METADATA_KEY: json.dumps(with_checksum(entries))}
    with files.replacing(path) as staged:
        staged.touch()
        usual_mode = staged.stat().st_mode  # safetensors would let only the owner read a model.
        try:
            save_file(tensors, staged, metadata)
        except SafetensorError as error:
            raise OSError(str(error)) from error
        staged.chmod(usual_mode)


def load_state(path: Path, *, tensors: bool = True) -> State:
    """Read and verify a saved state or, without `tensors`, just its JSON values."""
    try:
        path.open("rb").close()  # safetensors reports any failure to open as a missing file.
    except FileNotFoundError:
        raise UserError(f"{path} is missing") from None
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from error
    try:
        with safe_open(path, framework="pt") as file:
            state = Stored(path, json.loads((file.metadata() or {})[_METADATA_KEY]))
            names = file.keys() if tensors else ()
            found = {name: unmapped(file.get_tensor(name)) for name in names}
        expected = state.pop(TENSOR_CHECKSUM, None)
        if tensors and expected is not None and expected != _checksum(found):
            raise damaged(path, MISMATCH)
        for name, tensor in found.items():
            *parents, key = map(unquote, name.split("/"))
            branch: State = state
            for parent in parents:
                branch = branch[parent]
            branch[key] = tensor
    except UserError:
        raise
    except (SafetensorError, OSError, KeyError, RecursionError, TypeError, ValueError) as error:
        raise damaged(path, error) from error
    return state


def unmapped(tensor: torch.Tensor) -> torch.Tensor:
    """Return a tensor from a file in a form that lets the file be replaced."""
    return tensor if files.CAN_REPLACE_ANYTHING else tensor.clone()


def _checksum(tensors: Mapping[str, torch.Tensor]) -> int:
    """Return the CRC-32 of names, types, shapes and values: fast enough for a replay buffer."""
    checksum = 0
    for name, tensor in sorted(tensors.items()):
        checksum = zlib.crc32(f"{name} {tensor.dtype} {list(tensor.shape)}".encode(), checksum)
        if tensor.numel():
            values = tensor.as_strided([tensor.numel()], [1]).view(torch.uint8)
            checksum = zlib.crc32(values.numpy().data, checksum)
    return checksum


def as_tensors(arrays: State) -> State:
    """Copy a nested dict of arrays into tensors, for saving."""
    return {
        name: as_tensors(value) if isinstance(value, dict) else torch.tensor(value)
        for name, value in arrays.items()
    }


def as_arrays(tensors: State) -> State:
    """Copy nested tensors into arrays: memory-mapped ones would keep a replaced file on disk."""
    return {
        name: as_arrays(value) if isinstance(value, dict) else value.numpy().copy()
        for name, value in tensors.items()
    }


def flattened(state: State, prefix: str = "") -> State:
    """Flatten a nested dict into dotted names, as in a module's `state_dict`."""
    flat: State = {}
    for name, value in state.items():
        is_branch = isinstance(value, dict)
        flat |= flattened(value, f"{prefix}{name}.") if is_branch else {prefix + name: value}
    return flat


def nested(flat: State) -> State:
    state: State = {}
    for name, value in flat.items():
        *parents, key = name.split(".")
        branch = state
        for parent in parents:
            branch = branch.setdefault(parent, {})
        branch[key] = value
    return state


@torch.no_grad()
def copy_into(live: Mapping[str, torch.Tensor], saved: Mapping[str, torch.Tensor]) -> None:
    """Overwrite live tensors with saved ones of the same names and shapes."""
    for name in sorted(live.keys() | saved.keys()):
        wanted = tuple(live[name].shape) if name in live else None
        found = tuple(saved[name].shape) if name in saved else None
        if wanted != found:
            raise UserError(
                f"the saved run does not fit this network or environment: {name!r} has shape "
                f"{found} there and {wanted} here"
            )
        live[name].copy_(saved[name])


def moments_of(optimiser: torch.optim.Optimizer) -> State:
    """Return an optimiser's state, such as Adam's moments, in a form that can be saved."""
    return {str(at): own for at, own in optimiser.state_dict()["state"].items()}


def load_moments(optimiser: torch.optim.Optimizer, saved: State) -> None:
    """Load a copy of `saved`: memory-mapped tensors would keep a replaced file on the disk."""
    moments = {
        int(at): {name: value.clone() for name, value in own.items()} for at, own in saved.items()
    }
    optimiser.load_state_dict(optimiser.state_dict() | {"state": moments})
