"""`export`."""

import json
import logging
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from trl_unlearn.api import lineage
from trl_unlearn.api.export_contents import write_model
from trl_unlearn.api.provided import Provided
from trl_unlearn.api.receipts import all_exact, privacy_total, read_receipt, receipt_files
from trl_unlearn.api.runs import only_seed, open_run, parent_run, read_model
from trl_unlearn.configs.agents import FROM_PYTHON
from trl_unlearn.configs.bayes import BayesConfig
from trl_unlearn.configs.loading import Config
from trl_unlearn.configs.reward import RewardConfig
from trl_unlearn.core.errors import RunError, UserError
from trl_unlearn.core.files import replacing
from trl_unlearn.core.state import State
from trl_unlearn.exporting.cards import History, model_card
from trl_unlearn.training.run_folder import RunFolder, enclosing_run

logger = logging.getLogger(__name__)

FORMATS = ("pt2", "onnx")


def export(
    run: str | os.PathLike[str],
    *,
    out: str | os.PathLike[str] | None = None,
    format: str = "pt2",
    network: Any = None,
) -> Path:
    """Write what may be shipped of a run, with a card in README.md, and return the folder.

    `out` is a new folder, by default the run's with `-export` added. The model is a `torch.export`
    program or an ONNX file, and a text reward model is a stock one-label sequence classifier.
    Pass `network` again if the run was given one that cannot be imported.
    """
    if (format := str(format).lower()) not in FORMATS:
        raise UserError(f"the format should be {' or '.join(FORMATS)}, not {format!r:.40}")
    folder, config = open_run(run, {"device": "cpu"})
    own = only_seed(folder, config)
    own.require_no_export()
    # Before the model, so that the card never claims a deletion that the model lacks.
    history = _history(own, config)
    model = read_model(own)
    target = _default_place(folder, model) if out is None else Path(out).expanduser()
    if target.suffix.lower()[1:] in FORMATS:
        raise UserError(f"{target} would be a folder: name one, and choose the file with --format")
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise UserError(f"{target} exists and is not an empty folder: delete it, or choose another")
    if inside := enclosing_run(target):
        logger.warning("%s is inside the run %s, but `forget` will not reach it", target, inside)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with replacing(target.resolve()) as staged:
            staged.mkdir()
            usage = write_model(own, config, model, Provided(network=network), format, staged)
            if "privacy" in model:
                account = model["privacy"] | ({"refits": history.refits} if history.refits else {})
                (staged / "privacy.json").write_text(json.dumps(account, indent=2) + "\n")
            (staged / "README.md").write_text(model_card(model, history, usage), encoding="utf-8")
    except OSError as error:
        raise RunError(f"cannot write {target}: {error.strerror or error}") from error
    for warning in history.warnings:
        logger.warning("%s", warning)
    return target


def _default_place(folder: RunFolder, model: State) -> Path:
    """Outside the whole run. Scripts expect a seed's text model beside that seed."""
    path = folder.path.resolve()
    if parent_run(folder) and "tune" not in model:
        return Path(f"{path.parent}-{path.name}-export")
    return Path(f"{path}-export")


def _paid_by(own: RunFolder, parents: Sequence[lineage.Parent]) -> State | None:
    """The guarantee of the reward model that paid it, with that one's total if it can be found."""
    copy = RunFolder(own.parent_copies / "reward.run")
    if not copy.model.exists() or not (stated := read_model(copy, tensors=False).get("privacy")):
        return None
    run = next((run for link, run in parents if link.key == "reward.run"), None)
    return dict(stated) | {"refits": privacy_total(run) if run else None}


def _history(own: RunFolder, config: Config) -> History:
    whole = parent_run(own) or own
    env = None if isinstance(config, BayesConfig | RewardConfig) else config.env.id
    parents = lineage.find_parents(whole)
    return History(
        own.read_summary(),
        [read_receipt(path) for path in receipt_files(whole)],
        refits=privacy_total(whole),
        paid_by=_paid_by(own, parents),
        backbone=_backbone(config),
        is_exact=all_exact(whole),
        env=None if env == FROM_PYTHON else env,
        built_from=[link.key for link, _ in parents],
        outdated=[link.key for link in lineage.outdated_by(whole)],
        not_found=[link.key for link, run in parents if not run and link.revision],
    )


def _backbone(config: Config) -> str | None:
    """Its name on a hub, and not a folder's path."""
    name = config.reward.backbone if isinstance(config, BayesConfig | RewardConfig) else None
    is_on_a_hub = name and re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name)
    return name if name and is_on_a_hub and not Path(name).exists() else None
