"""Reads a run's deletion receipts, and totals their guarantees and privacy costs."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from trl_unlearn.core.format_1 import privacy as format_1
from trl_unlearn.core.guarantees import Guarantee, composed, guarantee_of
from trl_unlearn.core.stored import read_json
from trl_unlearn.store.run_folder import RunFolder

NOT_REPLAYED = (
    "The environment does not play stored episodes the same way again, so the others' episodes "
    "are not known to be those of a run without these people. Their own data is gone."
)
OTHER_MENTOR = "Its mentor.run has forgotten someone since, so its answers may differ."
INHERITED = "It builds on an earlier deletion that was approximate."


def totals(counts: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Sum the seeds' costs, except the bound on a replay, which is the same for each."""
    return {
        name: (max if name == "replay_probability" else sum)(own[name] for own in counts)
        for name in counts[0]
    }


def receipt_files(run: RunFolder) -> list[Path]:
    """List a run's receipts in order, using the private copy of any that was moved away."""
    paths = *run.receipt_copies.glob("*.json"), *run.receipts.glob("*.json")
    numbered = {int(path.stem): path for path in paths if path.stem.isdecimal()}
    return [numbered[number] for number in sorted(numbered)]


def read_receipt(path: Path) -> dict[str, Any]:
    return read_json(
        path, format_1.receipt, guarantee=str, users=list, relative_to=str, outside=list
    )


def all_exact(run: RunFolder) -> bool:
    """Return whether every deletion was exact, ignoring doubts that a later rebuild removed."""
    doubts: set[str | None] = set()
    for receipt in map(read_receipt, receipt_files(run)):
        if "rebuilt_for" in receipt:
            doubts -= {NOT_REPLAYED, OTHER_MENTOR, INHERITED}
        if receipt["guarantee"] != "exact":
            doubts.add(receipt.get("reason"))
    return not doubts


def all_equal_bits(run: RunFolder) -> bool:
    """Return whether no deletion so far has disclaimed the bits of a run without its people."""
    return all(read_receipt(path).get("equal_bits", True) for path in receipt_files(run))


def privacy_total(run: RunFolder) -> dict[str, Any] | None:
    """Return the privacy total over a model's fits, from the last receipt that has one."""
    totals = [read_receipt(path).get("privacy") for path in receipt_files(run)]
    return next(filter(None, reversed(totals)), None)


def privacy_spent(
    run: RunFolder, old: Mapping[str, Any], new: Mapping[str, Any], seeds: int
) -> dict[str, Any]:
    """Add a refit to the privacy total by basic composition, given the `old` and `new` statements.

    Each fit counts for its whole budget, which an unfinished one may yet spend. The figures are for
    one seed, with those for `all_seeds` and `with_backbones` beside them.
    """
    old = format_1.public_statement(dict(old))
    first = {"fits": 1, "total_epsilon": old["budget"], "total_delta": old["delta"]}
    so_far = privacy_total(run) or old | first
    spent = {
        "count_is_public": so_far.get("count_is_public", False),  # For any of the fits.
        "unit": new["unit"],
        "epsilon": new["budget"],
        "delta": new["delta"],
        "fits": so_far["fits"] + 1,
        "total_epsilon": so_far["total_epsilon"] + new["budget"],
        "total_delta": so_far["total_delta"] + new["delta"],
    }
    if seeds > 1:
        summed = ("epsilon", "delta", "total_epsilon", "total_delta")
        spent["all_seeds"] = {"seeds": seeds} | {key: seeds * spent[key] for key in summed}
    if behind := [each and Guarantee(**each) for each in new.get("backbones", ())]:
        whole = composed([guarantee_of(spent, spent), *behind])
        spent["with_backbones"] = whole and whole.model_dump()
    return spent


def earlier_receipt(run: RunFolder, hashes: Collection[str]) -> dict[str, Any]:
    """Return the last receipt for any of these hashes. Inherited deletions have none."""
    for path in reversed(receipt_files(run)):
        receipt = read_receipt(path)
        if set(hashes) & set(receipt["users"]):
            return receipt | {"receipt": str(path)}
    return {"receipt": None}
