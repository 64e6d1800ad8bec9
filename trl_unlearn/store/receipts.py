"""Reads a run's deletion receipts, and totals their guarantees and privacy costs."""

import itertools
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from trl_unlearn.core.format_1 import privacy as format_1
from trl_unlearn.core.stored import read_json
from trl_unlearn.store.run_folder import RunFolder

NOT_REPLAYED = (
    "The environment does not play stored episodes the same way again, so the others' episodes "
    "are not known to be those of a run without these people. Their own data is gone."
)
OTHER_MENTOR = "Its mentor.run has forgotten someone since, so its answers may differ."
IN_A_PARENT = "A deletion in its {} was not exact."
INHERITED = "It builds on an earlier deletion that was approximate."
# The guarantee of a deletion that keeps a private model as it is.
CERTIFIED = "certified"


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
            doubts -= set(map(IN_A_PARENT.format, receipt["rebuilt_for"]))
        if receipt["guarantee"] not in ("exact", CERTIFIED):
            doubts.add(receipt.get("reason"))
    return not doubts and not since_last_fit(run)


def since_last_fit(run: RunFolder) -> list[dict[str, Any]]:
    """Return the receipts of the deletions that have kept the present model, last first."""
    latest = map(read_receipt, reversed(receipt_files(run)))
    return list(itertools.takewhile(lambda each: each["guarantee"] == CERTIFIED, latest))


def all_equal_bits(run: RunFolder) -> bool:
    """Return whether no deletion so far has disclaimed the bits of a run without its people."""
    return all(read_receipt(path).get("equal_bits", True) for path in receipt_files(run))


def privacy_total(run: RunFolder) -> dict[str, Any] | None:
    """Return the privacy total over a model's fits, from the last receipt that has one."""
    totals = [read_receipt(path).get("privacy") for path in receipt_files(run)]
    return next(filter(None, reversed(totals)), None)


def earlier_receipt(run: RunFolder, hashes: Collection[str]) -> dict[str, Any]:
    """Return the last receipt for any of these hashes. Inherited deletions have none.

    A certified one gives way to that of the next fit, which was made without them.
    """
    next_fit = None
    for path in reversed(receipt_files(run)):
        receipt = read_receipt(path) | {"receipt": str(path)}
        next_fit = next_fit if receipt["guarantee"] == CERTIFIED else receipt
        if set(hashes) & set(receipt["users"]):
            return next_fit or receipt
    return {"receipt": None}
