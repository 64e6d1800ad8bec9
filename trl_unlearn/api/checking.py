"""The `check` command: trains each method briefly on a device, and compares it with the CPU."""

import importlib.util
import math
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from trl_unlearn.api.check_cases import CASES, Case
from trl_unlearn.api.forgetting import forget
from trl_unlearn.api.training import train
from trl_unlearn.configs.loading import load_config
from trl_unlearn.core.precision import usual_defaults
from trl_unlearn.core.quiet import without_warnings
from trl_unlearn.core.state import flattened, load_state
from trl_unlearn.privacy.noise import chacha20
from trl_unlearn.store.run_folder import RunFolder
from trl_unlearn.training.devices import library_versions, resolve_device

# How far a tensor may be from the CPU's, as a share of its size plus that of a usual weight.
TOLERANCE, USUAL_WEIGHT = 0.01, 0.05
Result = dict[str, Any]


@usual_defaults()
def check(device: str = "auto", callback: Callable[[Result], None] | None = None) -> Result:
    """Train each method briefly on `device` and on the CPU, and compare the models.

    Returns the `device`, whether all `passed`, and for each of the `checks` its `name`, `outcome`
    (`passed`, `failed` or `skipped`), `detail`, `seconds` and `cpu_seconds`. `callback` gets each
    as it ends. It needs no network, and leaves no files.
    """
    used, results = resolve_device(load_config("dqn", {"device": device}).device), []
    with tempfile.TemporaryDirectory() as folder, without_warnings():
        for at, (name, case) in enumerate([*CASES.items(), ("secret noise", None)]):
            found: Result = {"name": name, "seconds": None, "cpu_seconds": None}
            try:
                found |= _compare(case, used, Path(folder, str(at))) if case else _noise(used)
            except Exception as error:
                found |= _verdict(False, f"{type(error).__name__}: {error}")
            results.append(found)
            if callback:
                callback(found)
    title = torch.cuda.get_device_name(used) if used.type == "cuda" else used.type
    passed = all(each["outcome"] != "failed" for each in results)
    return {"device": title, "versions": library_versions(), "passed": passed, "checks": results}


def _verdict(has_passed: bool, detail: str) -> Result:
    return {"outcome": "passed" if has_passed else "failed", "detail": detail}


def _noise(device: torch.device) -> Result:
    ours, theirs = (chacha20(bytes(range(32)), 4096, at) for at in (device, torch.device("cpu")))
    is_equal = torch.equal(ours.cpu(), theirs)
    return _verdict(is_equal, f"the cipher {'equals' if is_equal else 'differs from'} the CPU's")


def _compare(case: Case, device: torch.device, folder: Path) -> Result:
    settings = case.settings
    if case.is_causal is not None:
        if not all(map(importlib.util.find_spec, ("transformers", "peft"))):
            return {"outcome": "skipped", "detail": "it needs the extra `text`"}
        from trl_unlearn.rewards.backbone import save_stand_in

        save_stand_in(folder / "backbone", case.is_causal)
        settings = settings | {"reward.backbone": str(folder / "backbone")}

    def timed(name: str, where: object, *more: str) -> float:
        start = time.perf_counter()
        train(case.config, settings, {"device": str(where)}, *more, out=folder / name)
        return time.perf_counter() - start

    timed("warm-up", device)  # The first use of each library and kernel loads it.
    times = {"seconds": timed("device", device), "cpu_seconds": timed("cpu", "cpu")}
    gap = _gap(folder / "device", folder / "cpu", case.compared)
    if load_config(case.config, settings).value_of("privacy.epsilon"):
        return times | _verdict(math.isfinite(gap), "it ran, and its noise allows no comparison")
    found = _verdict(gap <= TOLERANCE, f"{gap:.1e} from the CPU's model")
    if case.forgets and gap <= TOLERANCE:
        forget(folder / "device", case.forgets)
        timed("without", device, f"exclude_users=[{case.forgets}]")
        left = _gap(folder / "device", folder / "without")
        result = f"is {left:.1e} from" if left else "equals"
        found = _verdict(not left, f"{found['detail']}; a deletion {result} retraining")
    return times | found


def _gap(run: Path, other: Path, prefix: str = "") -> float:
    """Return the largest distance between two models' tensors, as a share of their size."""
    last_seeds = (RunFolder(max(at.glob("seed_*"), default=at)).model for at in (run, other))
    ours, theirs = map(flattened, map(load_state, last_seeds))

    def size(values: Tensor) -> float:
        return float(values.square().mean().sqrt())

    gaps = [
        size((ours[name].double() - each).nan_to_num(math.inf).where(ours[name] != each, 0))
        / (size(each.double().nan_to_num(0, 0, 0)) + USUAL_WEIGHT)
        for name, each in theirs.items()
        if isinstance(each, Tensor) and each.numel() and name.startswith(prefix)
    ]
    return max(gaps)
