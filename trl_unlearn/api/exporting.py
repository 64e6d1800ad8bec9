"""`export`."""

import json
import os
from pathlib import Path

from trl_unlearn.api.reward_models import load_text_scorer
from trl_unlearn.api.runs import only_seed, open_run, read_model
from trl_unlearn.core.errors import RunError, UserError
from trl_unlearn.core.files import replacing


def export(run: str | os.PathLike[str], *, out: str | os.PathLike[str] | None = None) -> Path:
    """Write a text reward model as a stock one-label sequence classifier, and return the folder.

    `out` is a new folder, by default the run's with `-export` added.
    """
    folder, config = open_run(run)
    model = read_model(own := only_seed(folder, config))
    if "tune" not in model:
        raise UserError(f"only text reward models are exported; ship {own.model} as it is")
    if model["length_feature"]:
        raise UserError(
            "a stock classifier cannot count tokens: train with reward.length_feature=false"
        )
    target = Path(f"{folder.path.resolve()}-export") if out is None else Path(out).expanduser()
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise UserError(f"{target} exists and is not an empty folder: choose another")
    from trl_unlearn.rewards.text import merged

    backbone = merged(*load_text_scorer(own, model))
    backbone.tokenizer.model_max_length = model["max_length"]
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with replacing(target.resolve()) as staged:
            backbone.save(staged)
            (staged / "privacy.json").write_text(json.dumps(model["privacy"], indent=2) + "\n")
    except OSError as error:
        raise RunError(f"cannot write {target}: {error.strerror or error}") from error
    return target
