"""Keeps torch at its usual defaults and in full float32, whatever its user has set."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

LOWERED = "tf32", "bf16"


def _use_mkldnn(is_enabled: Any) -> None:
    if torch.backends.mkldnn.enabled != is_enabled:  # A frozen flag refuses even its own value.
        torch.backends.mkldnn.enabled = is_enabled


@contextmanager
def usual_defaults() -> Iterator[None]:
    """Have new tensors be float32, on the CPU and with gradients, and the CPU's kernels usual."""
    with ExitStack() as cleanup:
        cleanup.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        cleanup.callback(_use_mkldnn, torch.backends.mkldnn.enabled)
        _use_mkldnn(True)
        if torch.get_default_device().type != "cpu":  # This slows each call to torch.
            cleanup.enter_context(torch.device("cpu"))
        with torch.inference_mode(False), torch.enable_grad(), full_precision("cpu"):
            yield


@contextmanager
def full_precision(device_type: str) -> Iterator[None]:
    """Turn TF32, bfloat16 and autocast off. They round by more than a private clip allows for.

    Unless one of them is on for this kind of device, torch's settings are not touched.
    """
    backends: Any = torch.backends
    of_cpu = backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn
    of_gpu = backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn
    kinds = of_cpu + of_gpu if (is_cuda := device_type == "cuda") else of_cpu

    def use(precisions: Sequence[str]) -> None:
        if is_cuda:  # torch has two interfaces to these, and reads neither if they disagree.
            on_cpu, _, _, on_gpu, *in_cudnn = precisions
            backends.cudnn.allow_tf32 = "tf32" in in_cudnn
            lowered = "medium" if on_cpu == "bf16" else "high"
            torch.set_float32_matmul_precision(lowered if on_gpu == "tf32" else "highest")
        for kind, precision in zip(kinds, precisions, strict=True):
            if kind in of_cpu:  # It then follows the general setting, as it may have done before.
                kind.fp32_precision = "none"
            if kind.fp32_precision != precision:
                kind.fp32_precision = precision

    before = [kind.fp32_precision for kind in kinds]
    if is_lowered := any(each in LOWERED for each in before):
        use(["ieee"] * len(kinds))
    has_autocast = torch.amp.is_autocast_available(device_type)
    try:
        with torch.autocast(device_type if has_autocast else "cpu", enabled=False):
            yield
    finally:
        if is_lowered:
            use(before)
