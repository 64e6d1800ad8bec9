"""Records how a sharded run's numbers were rounded, to tell if it can be repeated exactly."""

import torch

from trl_unlearn.configs.sharded import ShardedConfig
from trl_unlearn.core.state import State
from trl_unlearn.training.devices import library_versions


def arithmetic(config: ShardedConfig, device: torch.device) -> State:
    """Describe all that decides how this process rounds."""
    return {
        "device": device.type,
        "processor": torch.cpu.get_capabilities().get("cpu_name"),
        "threads": torch.get_num_threads(),
        "batched": bool(config.speed.batched),
        "versions": library_versions(),
    }


def is_repeatable(used: list[State | None], here: State) -> bool:
    """Return whether training again here gives the bits of snapshots that were made with `used`.

    On a GPU, or with more threads, a kernel's rounding depends on how many shards train together.
    None stands for snapshots that do not say how they were made.
    """
    is_plain = (here["device"], here["threads"], here["batched"]) == ("cpu", 1, False)
    return is_plain and all(each == here for each in used)
