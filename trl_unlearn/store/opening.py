"""Opens a stored run, reads its model, and checks that it can be resumed."""

import math
import os
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from trl_unlearn.configs.common import RunConfig
from trl_unlearn.configs.loading import load_config
from trl_unlearn.core.errors import UserError
from trl_unlearn.core.state import State, load_state
from trl_unlearn.ops.intervals import spread
from trl_unlearn.store.model_files import load_model
from trl_unlearn.store.run_configs import config_error, read_config
from trl_unlearn.store.run_folder import RunFolder
from trl_unlearn.store.transaction import finish_deletion

# Changing any other key would make the saved config untrue of the steps already taken.
MAY_CHANGE: dict[str, Any] = {
    **dict.fromkeys(("device", "threads", "speed", "log", "checkpoint"), True),
    "mentor": {"id", "run", "timeout"},
    "privacy": {"lifetime_epsilon"},
}


def open_run(
    run: str | os.PathLike[str], *overrides: dict[str, Any]
) -> tuple[RunFolder, RunConfig]:
    """Return a run's folder and config, after finishing any deletion that was cut short."""
    folder = RunFolder(Path(run).expanduser())
    folder.require_run()
    finish_deletion(folder)
    try:
        config = read_config(folder, *overrides)
    except UserError:
        _require_sound_config(folder)
        raise
    if config.seeds:
        for own in seed_folders(folder, config):
            own.read_summary()
    return folder, config


def _require_sound_config(folder: RunFolder) -> None:
    if folder.model.exists():  # A newer release's keys are no damage.
        load_state(folder.model, tensors=False)
    try:
        load_config(folder.config, private=False, stored=True)
    except UserError as error:
        raise config_error(folder, error) from error


def seed_folders(folder: RunFolder, config: RunConfig) -> list[RunFolder]:
    return [folder.of_seed(seed) for seed in config.seeds] if config.seeds else [folder]


def only_seed(folder: RunFolder, config: RunConfig) -> RunFolder:
    first, *others = seed_folders(folder, config)
    if others:
        raise UserError(f"{folder.path} holds a run for each seed: name one, such as {first.path}")
    return first


def read_model(folder: RunFolder, *, tensors: bool = True) -> State:
    folder.require_model()
    return load_state(folder.model, tensors=tensors)


def read_whole_model(folder: RunFolder) -> State:
    """Read a run's or an export's model, with the parts that a run keeps under private/."""
    read_model(folder, tensors=False)  # It says why, if there is no model yet.
    return load_model(folder)


def require_file(path: Path) -> Path:
    if not path.exists():
        raise UserError(f"{path} is missing")
    return path


def mean_metrics(members: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """Return the mean over seeds of each tag that all of them have."""
    shared = [tag for tag in members[0] if all(tag in own for own in members)]
    return {tag: statistics.fmean(own[tag] for own in members) for tag in shared}


def parent_run(folder: RunFolder) -> RunFolder | None:
    """Return the multi-seed run that this folder is one seed of, if any."""
    path = folder.path.resolve()
    parent = RunFolder(path.parent)
    if not path.name.startswith("seed_") or not parent.config.is_file():
        return None
    return parent if RunFolder(path) in seed_folders(parent, read_config(parent)) else None


def require_as_checkpointed(folder: RunFolder, config: RunConfig) -> int:
    """Return the checkpoint's step, refusing a run whose config or files no longer match it."""
    if not folder.checkpoint.exists():
        if folder.summary.exists() or folder.model.exists():
            raise UserError(
                f"{folder.path} cannot be resumed or changed: "
                f"private/{folder.checkpoint.name} is missing"
            )
        return 0
    saved = load_state(folder.checkpoint, tensors=False)
    old = load_config(saved["config"], stored=True)
    if saved.get("forgotten", 0) != len(folder.read_forgotten().hashes):
        raise UserError(
            f"{folder.path} mixes files from before and after a deletion: restore the backup into "
            "an empty folder, and `forget` those people again there"
        )
    steps = config.steps or 0
    if old.steps and steps > old.steps and (longer := old.lengthening(steps)):
        old = load_config(saved["config"], longer, stored=True)
    if len({each.value_of("mentor.is_given") for each in (old, config)}) > 1:
        raise UserError(f"{folder.path} cannot gain or lose a mentor: train a new run")
    now, then = (each.model_dump(exclude=MAY_CHANGE) for each in (config, old))
    if changed := [key for key in now if now[key] != then.get(key)]:
        raise UserError(
            f"{', '.join(changed)} changed in the config since {folder.path} was checkpointed: "
            "undo that, or train a new run from it"
        )
    return int(saved["step"])


def _privacy_of_seeds(summaries: list[State]) -> State:
    """State one model's epsilon, and beside it the sum, since the folder holds them all."""
    stated = [summary.get("privacy", {}) for summary in summaries]
    if len(stated) == 1 or any(each.get("epsilon") is None for each in stated):
        return {}
    sums = {key: math.fsum(each[key] for each in stated) for key in ("epsilon", "delta")}
    return {"privacy": stated[0] | {"all_seeds": {"seeds": len(stated)} | sums}}


def _retraining_of_seeds(summaries: list[State]) -> State:
    """State the mean over the seeds of the share of people who would cause retraining."""
    shares = [each.get("unlearning", {}).get("retrain_share") for each in summaries]
    return {} if None in shares else {"unlearning": {"retrain_share": statistics.fmean(shares)}}


def _spreads(members: Sequence[Mapping[str, float]]) -> dict[str, dict[str, float]]:
    """Return the spread over seeds of each tag that is finite in all of them, given two or more."""
    columns = {tag: [own.get(tag, math.nan) for own in members] for tag in members[0]}
    return {
        tag: spread(values)._asdict()
        for tag, values in columns.items()
        if len(values) > 1 and all(map(math.isfinite, values))
    }


def summarise_seeds(folder: RunFolder, settings: RunConfig) -> None:
    """Write the summary of a run with several seeds, once each has its own."""
    summaries = [own.read_summary() for own in seed_folders(folder, settings)]
    if settings.seeds and all(summaries):
        first = summaries[0]
        summary: State = {
            "seeds": settings.seeds,
            **{key: first[key] for key in ("method", "steps", "device", "versions")},
            **{key: first[key] for key in ("privacy", "data", "unlearning") if key in first},
            **{key: each[key] for each in summaries for key in each.keys() & {"diverged"}},
            **_privacy_of_seeds(summaries),
            **_retraining_of_seeds(summaries),
            "step": min(each["step"] for each in summaries),
            "finished": all(each["finished"] for each in summaries),
            "metrics": mean_metrics([each["metrics"] for each in summaries]),
            "spread": _spreads([each["metrics"] for each in summaries]),
        }
        folder.write_summary(summary)
