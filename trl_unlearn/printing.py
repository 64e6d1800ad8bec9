"""What the commands print."""

import json
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from trl_unlearn.api.progress import SHOWN
from trl_unlearn.core.text import csv_text, printable
from trl_unlearn.training.run_folder import RunFolder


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
        _guarantee(summary["privacy"])
        if seeds and summary["privacy"]["epsilon"] is not None:
            print("That is for one seed's model. Releasing several spends it once for each.")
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
    print(
        f"Privacy: epsilon {privacy['epsilon']:.4g} and delta {privacy['delta']:.3g} "
        f"for each {privacy['unit']}."
    )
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
    if result["already_forgotten"]:
        print(f"People already forgotten: {result['already_forgotten']:,}.")
    if result["forgotten"]:
        print(f"People forgotten: {result['forgotten']:,}.")
    if result["forgotten"] or result.get("was_out_of_date"):
        print(f"The guarantee is {result['guarantee']}, relative to {result['relative_to']}.")
        if "method" in result:
            at = f", at lambda {result['lambda']:.3g}" if "lambda" in result else ""
            print(f"Method: {result['method']}{at}.")
        if "reason" in result:
            print(result["reason"])
        _cost(result)
        if "privacy" in result:
            _privacy_spent(result["privacy"])
        print("Not reached:", *(f"  {printable(each)}" for each in result["outside"]), sep="\n")
    if result["receipt"]:
        print(f"Receipt: {printable(result['receipt'])}")
    _descendants(result)


def _privacy_spent(privacy: Mapping[str, Any]) -> None:
    print(
        f"The new model has epsilon {privacy['epsilon']:.4g} for each {privacy['unit']}. If all "
        f"{privacy['fits']} fits were released, that adds up to epsilon "
        f"{privacy['total_epsilon']:.4g} and delta {privacy['total_delta']:.3g}."
    )


def _descendants(result: Mapping[str, Any]) -> None:
    for path, own in result["rebuilt"].items():
        print(printable(f"Rebuilt {path}: {own['guarantee']}, in {own['cost']['steps']:,} steps."))
    if result["out_of_date"]:
        print("Out of date, until this command is given with --rebuild:")
        table({f"  {path}": why for path, why in result["out_of_date"].items()})
    for path in result["not_found"]:
        print(
            printable(
                f"Not found, or damaged: {path}. It is out of date, as is any run built from it."
            )
        )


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


def _cost(result: Mapping[str, Any]) -> None:
    cost = result["cost"]
    if "updates" in cost:
        print(
            f"It took {cost['updates']:,} updates; retraining takes {cost['updates_to_retrain']:,}."
        )
    elif "steps" in cost:
        print(f"It took all of the run's {cost['steps']:,} steps again.")
    elif "rows_visited" in cost:
        print(
            f"It visited {cost['rows_visited']:,} rows; retraining visits about "
            f"{cost['rows_visited_to_retrain']:,}."
        )
    else:
        print(
            f"It replayed {result['episodes_replayed']:,} of {cost['episodes_to_retrain']:,} "
            "episodes. That number depends on the deleted data: do not keep it with the run."
        )


def audit(result: Mapping[str, Any]) -> None:
    if "rehearsal" in result:
        _bayes_audit(result)
    else:
        (_sharded_audit if "equals_retraining" in result else _privacy_audit)(result)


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
    if result["refuted"]:
        print("The claim is REFUTED: do not release this model.")
    elif claim is not None and result["lower_bound_without_noise"] <= claim:
        print("This test could not have refuted the claim: raise --trials.")
    elif claim is not None:
        print("The claim stands.")
