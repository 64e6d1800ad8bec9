"""What the commands print."""

import json
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from trl_unlearn.core.text import csv_text, printable
from trl_unlearn.store.run_folder import RunFolder
from trl_unlearn.training.progress import SHOWN
from trl_unlearn.unlearning.receipt_text import result_text


def as_json(result: object) -> None:
    print(json.dumps(result, indent=2))


def as_csv(columns: Mapping[str, Sequence[Any]]) -> None:
    print(csv_text(columns), end="")


def table(rows: Mapping[str, str]) -> None:
    width = max(map(len, rows), default=0)
    for name, value in rows.items():
        print(printable(f"{name:<{width}}  {value}"))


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
    table({f"  {tag}": f"{value:.4g}" for tag, value in summary["metrics"].items()})
    if summary.get("model_step", summary["step"]) != summary["step"]:
        print(f"The model has the best evaluated weights, from step {summary['model_step']:,}.")
    for split, counts in summary.get("data", {}).items():
        listed = ", ".join(f"{name.replace('_', ' ')} {count:,}" for name, count in counts.items())
        print(f"{split.capitalize()} data: {listed}.")
    if summary["method"] == "bayes":
        print(f"The task is {summary['unlearning']['task']}.")
    if "privacy" in summary:
        own = RunFolder(path).of_seed(summary["seeds"][0]) if seeds else RunFolder(path)
        if (exact := own.private / "counts.json").exists():
            where = exact.relative_to(path).as_posix()
            print(f"Exact counts, such as of ties and cut texts, are in {where}.")
        _guarantee(summary["privacy"])
    print(f"Curves: tensorboard --logdir {printable(shlex.quote(str(path)))}")


def sweep(result: Mapping[str, Any]) -> None:
    def line(run: Mapping[str, Any]) -> str:
        settings = (f"{key}={json.dumps(value)}" for key, value in run["settings"].items())
        metrics = (f"{tag} {run['metrics'][tag]:.4g}" for tag in SHOWN if tag in run["metrics"])
        return "  ".join([*settings, *([f"failed: {run['error']}"] if run["error"] else metrics)])

    table({run["run"]: line(run) for run in result["runs"]})
    print(f"Curves: tensorboard --logdir {printable(shlex.quote(result['folder']))}")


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


def evaluation(result: Mapping[str, Any]) -> None:
    score = next(name for name in ("return", "accuracy", "rmse") if name in result)
    for each in result["runs"]:
        if score == "return":
            rest = (
                f"over {result['episodes']} episode{'s' * (result['episodes'] > 1)} "
                f"(standard deviation {each['return_std']:.3g}, "
                f"length {each['episode_length']:.4g})"
            )
            if "query_rate" in each:
                rest += (
                    f", asking on {each['query_rate']:.2%} of the steps, "
                    f"with {each['catastrophes']:.3g} catastrophes an episode"
                )
        else:
            unit = "pairs" if "pairs" in result else "rows"
            rest = f"on {result[unit]:,} {unit} (loss {each['loss']:.4g})"
        print(f"seed {each['seed']}: {score} {each[score]:.4g} {rest}")
    if len(result["runs"]) > 1:
        print(f"mean {score} {result[score]:.4g}")
    if result.get("without_target"):
        print(f"Rows without a target, and not scored: {result['without_target']:,}.")
    if "longer_wins" in result:
        print(f'"The longer text wins" scores {result["longer_wins"]:.4g}.')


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
    print(f"Curves: tensorboard --logdir {printable(shlex.quote(result['folder']))}")


def audit(result: Mapping[str, Any]) -> None:
    if "rehearsal" in result:
        _bayes_audit(result)
    else:
        (_sharded_audit if "equals_retraining" in result else _privacy_audit)(result)
    if result["receipt"]:
        print(printable(f"The finding is on the receipt: {result['receipt']}"))


def _bayes_audit(result: Mapping[str, Any]) -> None:
    if result["rehearsal"]:
        print("A rehearsal: a copy of the model forgot a tenth of the people.")
    names = {
        "unlearned": "unlearned",
        "nothing": "doing nothing",
        "noise_floor": "a second retraining",
        "kept_settings": "a refit with what was kept",
    }
    erased, remaining = (f"{result[f'{name}_rows']:,} {name}" for name in ("erased", "remaining"))
    for each in result["runs"]:
        cells = {
            f"  {names[name]}": f"{kl['erased']:<{len(erased)}.2e}  {kl['remaining']:.2e}"
            for name, kl in each["kl"].items()
        }
        table({f"seed {each['seed']}: mean KL from retraining": f"{erased}  {remaining}"} | cells)
        if each["guarantee"] == "exact":
            print("It DIFFERS from retraining." if each["refuted"] else "It equals retraining.")
        else:
            verdict = "WORSE" if each["refuted"] else "no worse"
            print(f"Allowing for how retrainings differ, it is {verdict} than doing nothing.")
        if each["picture"]:
            print(f"Picture: tensorboard --logdir {printable(shlex.quote(each['picture']))}")


def _sharded_audit(result: Mapping[str, Any]) -> None:
    for each in result["runs"]:
        gap = each["largest_difference"]
        verdict = "DIFFERS from retraining" + (f", by up to {gap:.3g}" if gap else "")
        if each["equals_retraining"]:
            verdict = "equals retraining, bit for bit"
        elif not each["refuted"]:
            verdict = (
                "cannot be verified here: it differs from retraining, as another device, machine, "
                "version or number of threads would make it"
            )
        print(f"seed {each['seed']}: the model {verdict}.")
        if test := each["membership"]:
            print(
                f"  Membership test on {test['people']:,} people (chance is 0.50 ± "
                f"{test['margin']:.2f}): {test['before']:.2f} now, {test['after']:.2f} in a copy "
                "that forgot them."
            )
        else:
            print("  There are too few people or shards for a membership test.")


def _privacy_audit(result: Mapping[str, Any]) -> None:
    claim = result["epsilon"]
    print(f"Epsilon, from {result['trials']:,} canaries at {result['confidence']:.0%} confidence:")
    table(
        {
            "  claimed": "none" if claim is None else f"{claim:.4g}",
            "  lower bound": f"{result['lower_bound']:.3g}",
            "  lower bound with the noise removed": f"{result['lower_bound_without_noise']:.3g}",
        }
    )
    if files := result.get("files"):
        source = f", from {files['telling']}" * (files["lower_bound"] > files["epsilon"])
        print(
            f"The files of {files['trials']:,} small runs at epsilon {files['epsilon']:.4g}, "
            f"with and without one {result['unit']}: lower bound {files['lower_bound']:.3g}"
            + printable(f"{source}.")
        )
    if result["refuted"]:
        print("The claim is REFUTED: do not release this model.")
    elif claim is not None and result["lower_bound_without_noise"] <= claim:
        print("This test could not have refuted the claim: raise --trials.")
    elif claim is not None:
        print("The claim stands.")
