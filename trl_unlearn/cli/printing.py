"""What the commands print."""

import json
import shlex
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from trl_unlearn.core.text import printable, table_lines
from trl_unlearn.store.run_folder import RunFolder
from trl_unlearn.training.progress import SHOWN
from trl_unlearn.unlearning.receipt_text import result_text


def as_json(result: object) -> None:
    print(json.dumps(result, indent=2))


def lines(texts: Iterable[str]) -> None:
    for text in texts:
        print(printable(text))


def table(rows: Mapping[str, str]) -> None:
    lines(table_lines(rows))


def run(path: Path, in_json: bool) -> None:
    summary = RunFolder(path).read_summary()
    if in_json:
        as_json({"run": str(path)} | summary)
        return
    seeds = f", mean of {len(summary['seeds'])} seeds" if "seeds" in summary else ""
    print(
        f"{printable(str(path))}: step {summary['step']:,} of {summary['steps']:,} "
        f"on {summary['device']}{seeds}"
    )
    spreads = summary.get("spread", {})
    figures = {f"  {tag}": _figure(at, spreads.get(tag)) for tag, at in summary["metrics"].items()}
    table(figures)
    if seeds and "eval/best_return" in summary["metrics"]:
        print("Each seed's model has its best evaluated weights.")
    if summary.get("model_step", summary["step"]) != summary["step"]:
        print(f"The model has the best evaluated weights, from step {summary['model_step']:,}.")
    if "diverged" in summary:
        print(f"WARNING: {summary['diverged']}. Do not use this agent.")
    for split, counts in summary.get("data", {}).items():
        listed = ", ".join(f"{name.replace('_', ' ')} {count:,}" for name, count in counts.items())
        print(f"{split.capitalize()} data: {listed}.")
    if (share := summary.get("unlearning", {}).get("retrain_share")) is not None:
        print(f"Forgetting one person would train it again for about {share:.2%} of the people.")
    if task := summary.get("unlearning", {}).get("task"):
        print(f"The task is {task}.")
    if "privacy" in summary:
        own = RunFolder(path).of_seed(summary["seeds"][0]) if seeds else RunFolder(path)
        if (exact := own.counts).exists():
            where = exact.relative_to(path).as_posix()
            print(f"Exact counts, such as of ties and cut texts, are in {where}.")
        _guarantee(summary["privacy"])
    print(_curves(str(path)))


def _figure(value: float, spread: Mapping[str, float] | None) -> str:
    """Format a metric, with its spread if the seeds differ in it."""
    if not (spread and spread["sd"]):
        return f"{value:.4g}"
    interval = f"95% interval {spread['low']:.4g} to {spread['high']:.4g}"
    return f"{value:<10.4g} sd {spread['sd']:<9.3g} {interval}"


def _curves(folder: str) -> str:
    return f"Curves: tensorboard --logdir {printable(shlex.quote(folder))}"


def sweep(result: Mapping[str, Any]) -> None:
    def line(run: Mapping[str, Any]) -> str:
        settings = (f"{key}={json.dumps(value)}" for key, value in run["settings"].items())
        metrics = (f"{tag} {run['metrics'][tag]:.4g}" for tag in SHOWN if tag in run["metrics"])
        return "  ".join([*settings, *([f"failed: {run['error']}"] if run["error"] else metrics)])

    table({run["run"]: line(run) for run in result["runs"]})
    print(_curves(result["folder"]))


def _guarantee(privacy: Mapping[str, Any]) -> None:
    if privacy["epsilon"] is None:
        print("This model is not private.")
        return

    def budget(of: Mapping[str, Any]) -> str:
        return f"epsilon {of['epsilon']:.4g} and delta {of['delta']:.3g}"

    own = f"{budget(privacy)} for each {privacy['unit']}"
    if "with_backbones" not in privacy:
        print(f"Privacy: {own}.")
    elif whole := privacy["with_backbones"]:
        print(f"Privacy: {budget(whole)} with its backbone. This run alone spent {own}.")
    else:
        print(f"Privacy: none is claimed for anyone in its backbone's data. For others, {own}.")
    if seeds := privacy.get("all_seeds"):
        more = ", on top of the backbone" * ("with_backbones" in privacy)
        print(f"That is for one seed's model. All {seeds['seeds']} spend {budget(seeds)}{more}.")
    if privacy["unit"] != "user":
        print("A person with many votes is not protected at this epsilon.")
    table({"  neighbours": privacy["neighbours"], "  accountant": privacy["accountant"]})
    print("Not covered:", *(f"  {each}" for each in privacy["not_covered"]), sep="\n")


def evaluation(run: Path, result: Mapping[str, Any]) -> None:
    lines(_method(run).evaluation_report(result))


def receipt(result: Mapping[str, Any]) -> None:
    print(result_text(result), end="")


def recipe(result: Mapping[str, Any]) -> None:
    receipt(result["receipt"])
    returns, share = result["returns"], result["share"]
    print(f"\nReturns, with {result['people']:,} voters at epsilon {result['epsilon']:g}:")
    table(
        {
            "  random play": f"{returns['random']:6.2f}    0%",
            "  the agent on the true reward": f"{returns['true_reward']:6.2f}  100%",
            "  on the private reward": f"{returns['before']:6.2f}  {share['before']:4.0%}",
            "  on that, after the deletion": f"{returns['after']:6.2f}  {share['after']:4.0%}",
        }
    )
    print(
        f"It trained with {result['questions']:,.0f} questions to the mentor, and "
        f"{result['catastrophes']:,.0f} catastrophes."
    )
    print(_curves(result["folder"]))


def audit(run: Path, result: Mapping[str, Any]) -> None:
    lines(_method(run).audit_report(result))
    if result["receipt"]:
        print(printable(f"The finding is on the receipt: {result['receipt']}"))


def _method(run: Path) -> Any:
    # These import torch, which the other commands' printing does without.
    from trl_unlearn.methods.lookup import method_of
    from trl_unlearn.store.opening import open_run

    return method_of(open_run(run)[1])
