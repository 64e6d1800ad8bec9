"""What the audits of privacy share: the attack on a run's public files, and the verdict."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from trl_unlearn.core.quiet import without_warnings
from trl_unlearn.core.state import State
from trl_unlearn.core.text import printable, table_lines
from trl_unlearn.methods.base import Finding
from trl_unlearn.ops.auditing import best_distinguisher, epsilon_lower_bound
from trl_unlearn.privacy.plan import Plan
from trl_unlearn.store.events import read_curve
from trl_unlearn.store.run_folder import RunFolder

# A number without noise tells as much at any epsilon, and few trials can refute a small one.
TRIALS, EPSILON = 40, 0.25
NAMED_NUMBER = re.compile(r"([A-Za-z_/]+)[^\w-]+(-?\d[\d,]*\.?\d*(?:e[-+]?\d+)?)\b")


def enough_trials(plan: Plan, limits: tuple[int, int]) -> int:
    """Return enough canaries to refute the budget: n flawless ones show about log(n / 14)."""
    return int(np.clip(40 * math.exp(min(plan.budget or 0, 20)), *limits))


def attack_files(plan: Plan, trial: Callable[[float, bool, Path], dict[str, float]]) -> State:
    """Return a lower bound on the epsilon of the public files, and the number that gave it.

    `trial` trains in an empty folder at an epsilon, with or without one unit, and returns what the
    attacker sees.
    """
    assert plan.budget is not None
    epsilon, present, seen = min(plan.budget, EPSILON), np.arange(TRIALS) % 2 == 0, []
    for is_present in present.tolist():
        with TemporaryDirectory() as folder, without_warnings():
            seen.append(trial(epsilon, is_present, Path(folder)))
    names = sorted(set().union(*seen))
    numbers = np.array([[each.get(name, -1.0) for name in names] for each in seen])
    best, guesses = best_distinguisher(numbers, present)
    return {
        "epsilon": epsilon,
        "trials": TRIALS,
        "lower_bound": epsilon_lower_bound(guesses, present, plan.delta),
        "telling": names[best],
    }


def public_numbers(run: RunFolder, out: Path) -> dict[str, float]:
    """Return a run's curves, and the numbers in every file under `out` but its private/ ones."""
    seen = {
        f"{tag} at step {step}": value
        for tag in run.read_summary()["metrics"]
        for step, value in read_curve(run.path, tag).items()
    }
    for path in out.rglob("*"):
        if path.is_file() and run.private not in path.parents:
            seen |= _numbers_in(path, path.relative_to(out).as_posix())
    return seen


def _numbers_in(path: Path, name: str) -> dict[str, float]:
    """Return a file's size and the numbers in its text, each named by the word before it."""
    text = ""
    if path.suffix in (".json", ".yaml", ".md"):
        text = path.read_text(encoding="utf-8")
    elif path.suffix == ".safetensors":
        with path.open("rb") as file:  # Its header is JSON, after that one's length.
            text = file.read(int.from_bytes(file.read(8), "little")).decode().replace("\\", "")
    met: Counter[str] = Counter()
    numbers = {f"the size of {name.partition('.tfevents')[0]}": float(path.stat().st_size)}
    for word, number in NAMED_NUMBER.findall(text):
        met[word] += 1
        numbers[f"{word} ({met[word]}) in {name}"] = float(number.replace(",", ""))
    return numbers


def privacy_finding(result: Mapping[str, Any]) -> Finding:
    if result["epsilon"] is None:
        return Finding(
            None, "Inconclusive. The model is not private, so it has no privacy claim to test."
        )
    claim = f"the stated privacy loss (epsilon {result['epsilon']:.4g})"
    if result["refuted"]:
        return Finding(False, f"FAILED. An attack learned more than {claim} allows.")
    if result["lower_bound_without_noise"] <= result["epsilon"]:
        return Finding(None, f"Inconclusive. There were too few trials to test {claim}.")
    return Finding(True, f"Passed. An attack learned no more than {claim} allows.")


def audit_report(result: Mapping[str, Any]) -> Iterator[str]:
    claim = result["epsilon"]
    yield f"Epsilon, from {result['trials']:,} canaries at {result['confidence']:.0%} confidence:"
    yield from table_lines(
        {
            "  claimed": "none" if claim is None else f"{claim:.4g}",
            "  lower bound": f"{result['lower_bound']:.3g}",
            "  lower bound with the noise removed": f"{result['lower_bound_without_noise']:.3g}",
        }
    )
    if (scaling := result.get("scaling_lower_bound")) is not None:
        yield f"The histograms that scale the features: lower bound {scaling:.3g}."
    if files := result.get("files"):
        source = f", from {files['telling']}" * (files["lower_bound"] > files["epsilon"])
        yield (
            f"The files of {files['trials']:,} small runs at epsilon {files['epsilon']:.4g}, "
            f"with and without one {result['unit']}: lower bound {files['lower_bound']:.3g}"
            + printable(f"{source}.")
        )
    if result["refuted"]:
        yield "The claim is REFUTED: do not release this model."
    elif claim is not None and result["lower_bound_without_noise"] <= claim:
        yield "This test could not have refuted the claim: raise --trials."
    elif claim is not None:
        yield "The claim stands."
