"""Settles `device: auto` for an agent, by whether its updates are large enough for a GPU."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

from trl_unlearn.methods.base import Context
from trl_unlearn.training import devices

# Usual orders of size: a thread's arithmetic, and the time that a GPU takes to launch an update's
# kernels and to answer for one step, however small the network. Timing them here would make the
# device, and with it the result, differ from run to run.
FLOPS_PER_THREAD, UPDATE_SECONDS, STEP_SECONDS = 5e10, 6e-4, 3e-4
# An update takes about this many times the arithmetic of finding its errors.
PASSES_PER_UPDATE = 2


def on_the_faster_device(
    context: Context[Any], forward: Callable[[], object], rows: int, steps_per_update: float
) -> tuple[Context[Any], str]:
    """Return the context to train in, and a sentence on why, unless there is no choice.

    `forward` finds the errors of one row, of which a seed's update has `rows`.
    """
    config, folder = context.config, context.replaced or context.folder
    if config.device != "auto" or not devices.is_a_gpu(context.device):
        return context, ""
    if folder and (began_on := folder.read_summary().get("device")):
        uses_gpu, why = began_on != "cpu", "as this run has done so far"
    elif config.value_of("speed.graphs"):
        uses_gpu, why = True, "for speed.graphs"
    else:
        with torch.no_grad(), FlopCounterMode(display=False) as counter:
            forward()
        flops = PASSES_PER_UPDATE * counter.get_total_flops() * rows * len(context.seeds)
        on_cpu = flops / FLOPS_PER_THREAD / torch.get_num_threads()
        uses_gpu = on_cpu > UPDATE_SECONDS + STEP_SECONDS * steps_per_update
        why = f"since an update is about {flops / 1e6:,.0f} million operations, which is "
        why += f"{'enough' if uses_gpu else 'too few'} to make up for a GPU's waits at each step"
    name, other = ("GPU", "cpu") if uses_gpu else ("CPU", "cuda")
    placed = context if uses_gpu else replace(context, device=torch.device("cpu"))
    return placed, f"Training on the {name}, {why}. device={other} overrides that."
