"""The record of a deletion."""

import datetime
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from trl_unlearn.api.revisions import Revised
from trl_unlearn.core.files import write_text
from trl_unlearn.training.run_folder import RunFolder

OUTSIDE = [
    "your own files: the data, the config that the run was started from, and any that you put in "
    "its folder",
    "backups and other copies of the run, and what the file system keeps of a deleted file",
    "models that were already copied or exported, and what a running TensorBoard has read",
]
NOT_REPLAYED = (
    "The environment does not play stored episodes the same way again, so the others' episodes "
    "are not known to be those of a run without these people. Their own data is gone."
)


def totals(counts: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Over the seeds. The bound on a replay is the same for each."""
    return {
        name: (max if name == "replay_probability" else sum)(own[name] for own in counts)
        for name in counts[0]
    }


def all_exact(run: RunFolder) -> bool:
    """A later deletion builds on what the earlier ones left."""
    stored = (json.loads(path.read_bytes()) for path in _receipts(run))
    return all(receipt["guarantee"] == "exact" for receipt in stored)


def _receipts(run: RunFolder) -> list[Path]:
    numbered = (path for path in run.receipts.glob("*.json") if path.stem.isdecimal())
    return sorted(numbered, key=lambda path: int(path.stem))


def make_receipt(
    hashes: Sequence[str], replays_alike: bool, relative_to: str, revised: Sequence[Revised]
) -> dict[str, Any]:
    """It has the weakest of the seeds' claims."""
    claims = [each.claim for each in revised] if replays_alike else [{"reason": NOT_REPLAYED}]
    claim = max(claims, key=lambda each: len(each.get("reason", "")))
    return {
        "date": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "users": sorted(hashes),
        "guarantee": "approximate" if "reason" in claim else "exact",
        **claim,
        "relative_to": relative_to,
        "cost": totals([each.cost for each in revised]),
        "outside": OUTSIDE,
    }


def write_receipt(receipt: dict[str, Any], run: RunFolder, staged: RunFolder) -> str:
    """Returns its name."""
    numbers = (int(path.stem) for path in _receipts(run))
    name = f"{max(numbers, default=0) + 1:04d}.json"
    staged.receipts.mkdir()
    write_text(staged.receipts / name, json.dumps(receipt, indent=2) + "\n")
    return name


def earlier_receipt(run: RunFolder, hashes: Sequence[str]) -> dict[str, Any]:
    """The last that covers any of these people. A run started from another's config has none."""
    for path in reversed(_receipts(run)):
        receipt: dict[str, Any] = json.loads(path.read_bytes())
        if set(hashes) & set(receipt["users"]):
            return receipt | {"receipt": str(path)}
    return {"receipt": None}
