"""A deletion's receipt in plain words, for a reader who is not an engineer."""

import textwrap
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from trl_unlearn.core.guarantees import plain_budget
from trl_unlearn.core.text import printable

Receipt = Mapping[str, Any]

WIDTH = 100
METHODS = {
    "retrain": "The model was trained again from the start, without them.",
    "subtract": "Their records' share was subtracted from the model.",
    "reset": "The run had no model yet. Its copies of the data were removed.",
}


def result_text(result: Receipt) -> str:
    """Write out all that `forget` returns, for a run or a sweep."""
    if "failed" in result:
        runs = [f"{printable(path)}\n{result_text(own)}" for path, own in result["runs"].items()]
        failed = (f"NOT FORGOTTEN in {path}: {why}" for path, why in result["failed"].items())
        return "\n".join([*runs, *(printable(line) + "\n" for line in failed)])
    is_new = result["forgotten"] or result.get("was_out_of_date") or result.get("refitted")
    lines = []
    if result["already_forgotten"]:
        lines.append(f"People already forgotten: {result['already_forgotten']:,}.")
    elif not is_new:
        lines.append("None of these people is in this run.")
    if result.get("audit") and not is_new:
        lines.append(f"Audit: {_audit(result['audit'])}")
    if result["receipt"]:
        lines.append(f"The run's own receipt: {result['receipt']}")
    lines += _descendants(result)
    text = "".join(printable(line) + "\n" for line in lines)
    return f"{receipt_text(result)}\n{text}" if is_new else text


def _descendants(result: Receipt) -> Iterator[str]:
    for path, own in result["rebuilt"].items():
        yield f"Rebuilt {path}: {own['guarantee']}, in {own['cost']['steps']:,} steps."
        yield from (f"  Export to recall: {each['path']}" for each in own["exports_to_recall"])
    if result["out_of_date"]:
        yield "Out of date, until this command is given with --rebuild:"
        yield from (f"  {path}  {why}" for path, why in result["out_of_date"].items())
    for path in result["not_found"]:
        yield f"Not found, or damaged: {path}. It is out of date, as is any run built from it."


def receipt_text(receipt: Receipt) -> str:
    """Write out a stored receipt, or the operator's copy, which has more entries."""
    sections = {
        "DELETION RECEIPT": _header(receipt),
        "Result": _wrapped(_result(receipt)),
        "Audit": _wrapped([_audit(receipt.get("audit"))]),
        "Exports to recall": _exports(receipt),
        "Not reached by this deletion": _wrapped(receipt["outside"], "- "),
        "For the operator alone: keep this part away from the run": _for_the_operator(receipt),
    }
    blocks = ([title, *lines] for title, lines in sections.items())
    return "\n\n".join("\n".join(block) for block in blocks if len(block) > 1) + "\n"


def _wrapped(sentences: Iterable[str], bullet: str = "") -> Iterator[str]:
    for sentence in sentences:
        yield from textwrap.wrap(
            printable(sentence),
            WIDTH,
            initial_indent="  " + bullet,
            subsequent_indent="  " + " " * len(bullet),
            break_long_words=False,
            break_on_hyphens=False,
        )


def _header(receipt: Receipt) -> Iterator[str]:
    version, people = receipt.get("version"), receipt.get("people", len(receipt["users"]))
    entries = {
        "Reference": receipt.get("reference"),
        "Date": receipt.get("date"),
        "Run": receipt.get("run"),
        "Software": version and f"trl_unlearn {version}",
        "Rows or episodes forgotten" if receipt.get("meaning") else "People forgotten": (
            people and f"{people:,}"
        ),
    }
    yield from (printable(f"  {name}: {value}") for name, value in entries.items() if value)
    model = "The unchanged model" if "certified" in receipt else "The new model"
    yield from _fingerprints(model, receipt.get("model_sha256", {}))


def _fingerprints(model: str, hashes: Mapping[str, str]) -> Iterator[str]:
    if hashes:
        yield f"  {model}'s fingerprint (SHA-256):"
        yield from (f"    {digest}  {name}" for name, digest in hashes.items())


def _result(receipt: Receipt) -> Iterator[str]:
    yield from filter(None, [receipt.get("meaning")])
    if rebuilt_for := receipt.get("rebuilt_for"):
        yield f"This run was rebuilt because people were forgotten in its {', '.join(rebuilt_for)}."
        if len(receipt["users"]) > receipt.get("people", 0):
            yield "Any records that it had under those people's ids were removed from its folder."
    if receipt.get("people", 1):
        yield "The records that the request named were removed from the run's folder."
    if "certified" in receipt:
        yield from _certified(receipt["certified"], receipt["relative_to"])
    elif receipt["guarantee"] == "exact":
        yield "The deletion is exact: the model keeps nothing that it learned from those records."
        yield f"It is now the model of {receipt['relative_to']}."
    else:
        yield "The deletion is approximate: some trace of those records may be left in the model."
        yield receipt["reason"]
        yield f"It is meant to be close to the model of {receipt['relative_to']}."
    if receipt.get("method") in METHODS:
        yield METHODS[receipt["method"]]
    if receipt.get("equal_bits") and receipt["guarantee"] == "exact":
        yield "Training again on this machine gives this model bit for bit, as `audit` can check."
    elif receipt.get("equal_bits") is False:
        yield (
            "Nothing that they had a part in was used for the new model. Training again may "
            "still give other numbers, since the run was not all computed on one CPU thread of "
            "one machine and version, or a person was its mentor."
        )
    if privacy := receipt.get("privacy"):
        yield from _privacy(privacy)


def _certified(stated: Receipt, relative_to: str) -> Iterator[str]:
    each, people = stated["each"], stated["people"]
    yield "The model's weights are unchanged, and no privacy was spent."
    alone = plain_budget(each["epsilon"], each["delta"])
    yield (
        "The removal is certified, and is not exact. The model was trained with differential "
        f"privacy, so for any one person it is within {alone} of the model of {relative_to}. Less "
        "is safer."
    )
    if each["total_epsilon"] > each["epsilon"]:
        total = plain_budget(each["total_epsilon"], each["total_delta"])
        yield f"With the run's earlier models, if they were released, that is {total}."
    if people > 1:
        together = f"is {plain_budget(stated['epsilon'], stated['delta'])}"
        yield (
            f"For all {people:,} people who have been erased from this model, taken as one group, "
            f"the bound {together if stated['delta'] < 1 else 'is too weak to say anything'}. "
            "Training again without them makes it exact."
        )


def _privacy(privacy: Receipt) -> Iterator[str]:
    def total(of: Receipt) -> str:
        return plain_budget(of["total_epsilon"], of["total_delta"])

    whose = "This run's own training" if "with_backbones" in privacy else "The new model"
    before = privacy["fits"] - 1
    earlier = "the earlier model was" if before == 1 else f"the {before} earlier models were"
    yield (
        f"{whose} has a privacy loss (epsilon, where less is safer) of "
        f"{privacy['epsilon']:.4g} for each {privacy['unit']}."
    )
    yield f"If {earlier} released too, that comes to {total(privacy)}."
    if whole := privacy.get("with_backbones"):
        yield (
            "It builds on a model that also learned from people's votes (its backbone). With that, "
            f"the new model has epsilon {whole['epsilon']:.4g}, and with the earlier models of "
            f"both it adds up to {total(whole)}."
        )
    elif "with_backbones" in privacy:
        yield (
            "It builds on a model (its backbone) that learned from people's votes without the same "
            "protection. No privacy is claimed for those people."
        )
    if seeds := privacy.get("all_seeds"):
        yield (
            f"That is for one seed, and the run has a model for each of {seeds['seeds']}. Together "
            f"the new ones spend epsilon {seeds['epsilon']:.4g}, and with the earlier ones "
            f"{total(seeds)}{', on top of the backbone' * ('with_backbones' in privacy)}."
        )


def _audit(audit: Receipt | None) -> str:
    return f"{audit['date']}: {audit['finding']}" if audit else "None has been made."


def _exports(receipt: Receipt) -> list[str]:
    if "certified" in receipt:
        return ["  None: the guarantee covers its exports, and all that was made from them."]
    lines = [
        printable(f"  - {each['path']}, exported {each['date']}")
        + " (no longer there: find where it went)" * (not each["present"])
        for each in receipt.get("exports_to_recall", ())
    ]
    if not lines:
        return ["  None is recorded."]
    return ["  These hold an earlier model. Recall them, and all that was made from them.", *lines]


def _for_the_operator(receipt: Receipt) -> Iterator[str]:
    if receipt.get("records") is not None:
        yield f"  Records removed: {receipt['records']:,}"
    if "cost" in receipt:
        yield f"  {_cost(receipt)}"
    if "method" in receipt and "cost" in receipt:
        at = f", at lambda {receipt['lambda']:.3g}" if "lambda" in receipt else ""
        yield f"  Method: {receipt['method']}{at}."
    if "certified" not in receipt:
        yield from _fingerprints("The replaced model", receipt.get("replaced_model_sha256", {}))


def _cost(receipt: Receipt) -> str:
    cost = receipt["cost"]
    if "seeds_retrained" in cost and not cost["seeds_retrained"]:
        return (
            "The rounded gap is the same without them, so the agent is too, and nothing was "
            "trained. Its exports, and the runs built from it, need no change for this deletion."
        )
    if "updates" in cost:
        return (
            f"It took {cost['updates']:,} updates; retraining takes {cost['updates_to_retrain']:,}."
        )
    if "steps" in cost:
        return f"It took all of the run's {cost['steps']:,} steps again."
    if "rows_visited" in cost:
        return (
            f"It visited {cost['rows_visited']:,} rows; retraining visits about "
            f"{cost['rows_visited_to_retrain']:,}."
        )
    return (
        f"It replayed {receipt['episodes_replayed']:,} of {cost['episodes_to_retrain']:,} episodes."
    )
