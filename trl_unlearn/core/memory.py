"""Refuses work that would not fit in a device's memory."""

import os

import torch

from trl_unlearn.core.errors import UserError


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
