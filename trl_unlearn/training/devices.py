"""Chooses the device, its kernels and the CPU's threads."""

import functools
import os
import platform
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import metadata
from typing import Any, cast

import torch

from trl_unlearn.configs.common import RunConfig
from trl_unlearn.core.errors import UserError
from trl_unlearn.core.precision import full_precision
from trl_unlearn.core.version import VERSION

# The environment variable with a sweep worker's number, by which the workers share out the GPUs.
WORKER = "TRL_UNLEARN_WORKER"
# Each look-up searches the import path.
_version = functools.cache(metadata.version)


def resolve_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cuda" and WORKER in os.environ and torch.cuda.device_count() > 1:
        name = f"cuda:{int(os.environ[WORKER]) % torch.cuda.device_count()}"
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


@contextmanager
def deterministic_kernels() -> Iterator[None]:
    """Have a GPU repeat its results. An operation that cannot do so gets torch's warning."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    cudnn, memory = torch.backends.cudnn, cast(Any, torch.utils.deterministic)
    was_on, warned = (
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
    )
    before = cudnn.benchmark, memory.fill_uninitialized_memory
    torch.use_deterministic_algorithms(True, warn_only=warned or not was_on)
    cudnn.benchmark = memory.fill_uninitialized_memory = False
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(was_on, warn_only=warned)
        cudnn.benchmark, memory.fill_uninitialized_memory = before


def is_a_gpu(device: torch.device) -> bool:
    return device.type == "cuda"


def select_device(config: RunConfig, cleanup: ExitStack, device: str | None = None) -> torch.device:
    """Return the device to train on, and set its kernels and the threads until `cleanup`."""
    cleanup.enter_context(using_threads(config.threads))
    chosen = resolve_device(
        config.model_copy(update={"device": device or config.device}).training_device
    )
    cleanup.enter_context(full_precision(chosen.type))
    if is_a_gpu(chosen) and config.repeats_itself:
        cleanup.enter_context(deterministic_kernels())
    return chosen


def library_versions(*more: str) -> dict[str, str]:
    libraries = ("torch", "tensordict", "gymnasium", "numpy", *more)
    own = {"trl_unlearn": VERSION, "python": platform.python_version()}
    return own | {name: _version(name) for name in libraries}
