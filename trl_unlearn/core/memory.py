"""Finds room for data on a device or its host, and refuses work that would not fit."""

import os

import torch

from trl_unlearn.core.errors import UserError

# The share of a GPU's memory that stored rows leave for training.
WORKING_SHARE = 0.25


def home_for(size: int, device: torch.device) -> torch.device:
    """Return `device`, or the CPU if it is a GPU without room for this many bytes."""
    if device.type != "cuda":
        return device
    free, total = torch.cuda.mem_get_info(device)
    return device if size <= free - WORKING_SHARE * total else torch.device("cpu")


def require_memory(needed: int, device: torch.device, what: str) -> None:
    """Refuse what cannot fit. Pages are taken as they fill, so a run would die hours in."""
    if device.type == "cuda":
        total = torch.cuda.get_device_properties(device).total_memory
    elif hasattr(os, "sysconf"):
        total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    else:
        return
    if needed > total:
        raise UserError(
            f"{what} needs {needed / 1e9:,.1f} GB, and {device} has {total / 1e9:,.1f} GB"
        )
