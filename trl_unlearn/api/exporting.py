"""`export`."""

import json
import logging
import os
from pathlib import Path
from typing import Any

from trl_unlearn.api import lineage
from trl_unlearn.api.export_contents import write_model
from trl_unlearn.api.provided import Provided
from trl_unlearn.api.receipts import all_exact, read_receipt, receipt_files
from trl_unlearn.api.runs import only_seed, open_run, parent_run, read_model
from trl_unlearn.configs.agents import FROM_PYTHON
from trl_unlearn.configs.bayes import BayesConfig
from trl_unlearn.configs.loading import Config
from trl_unlearn.configs.reward import RewardConfig
from trl_unlearn.core.errors import RunError, UserError
from trl_unlearn.core.files import replacing
from trl_unlearn.exporting.cards import History, model_card
from trl_unlearn.training.run_folder import RunFolder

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
    target = Path(f"{folder.path.resolve()}-export") if out is None else Path(out).expanduser()
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise UserError(f"{target} exists and is not an empty folder: choose another")
    # Before the model, so that the card never claims a deletion that the model lacks.
    history = _history(own, config)
    model = read_model(own)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with replacing(target.resolve()) as staged:
            staged.mkdir()
            usage = write_model(own, config, model, Provided(network=network), format, staged)
            if "privacy" in model:
                (staged / "privacy.json").write_text(json.dumps(model["privacy"], indent=2) + "\n")
            (staged / "README.md").write_text(model_card(model, history, usage), encoding="utf-8")
    except OSError as error:
        raise RunError(f"cannot write {target}: {error.strerror or error}") from error
    for warning in history.warnings:
        logger.warning("%s", warning)
    return target


def _history(own: RunFolder, config: Config) -> History:
    whole = parent_run(own) or own
    env = None if isinstance(config, BayesConfig | RewardConfig) else config.env.id
    parents = lineage.find_parents(whole)
    return History(
        own.read_summary(),
        [read_receipt(path) for path in receipt_files(whole)],
        is_exact=all_exact(whole),
        env=None if env == FROM_PYTHON else env,
        built_from=[link.key for link, _ in parents],
        outdated=[link.key for link in lineage.outdated_by(whole)],
        not_found=[link.key for link, run in parents if not run and link.revision],
    )
