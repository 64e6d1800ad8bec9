"""Chooses the device and the CPU's threads."""

import functools
import platform
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import metadata

import torch

from trl_unlearn.configs.common import RunConfig
from trl_unlearn.core.errors import UserError
from trl_unlearn.core.version import VERSION

# Each look-up searches the import path.
_version = functools.cache(metadata.version)


def resolve_device(name: str) -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise UserError(
            f"device: there is no {name}; torch finds {torch.cuda.device_count()} CUDA devices"
        )
    if device.type == "mps" and not torch.backends.mps.is_available():
        raise UserError("device: torch finds no mps device")
    return device


@contextmanager
def using_threads(count: int | None) -> Iterator[None]:
    previous = torch.get_num_threads()
    torch.set_num_threads(count or previous)
    try:
        yield
    finally:
        torch.set_num_threads(previous)


def select_device(config: RunConfig, cleanup: ExitStack, device: str | None = None) -> torch.device:
    """Return the device to train on, and set the config's threads until `cleanup`."""
    cleanup.enter_context(using_threads(config.threads))
    chosen = config.model_copy(update={"device": device or config.device})
    return resolve_device(chosen.training_device)


def library_versions(*more: str) -> dict[str, str]:
    libraries = ("torch", "tensordict", "gymnasium", "numpy", *more)
    own = {"trl_unlearn": VERSION, "python": platform.python_version()}
    return own | {name: _version(name) for name in libraries}
