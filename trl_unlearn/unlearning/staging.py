"""Copies a run's inputs, less some people's, into the folder where it is trained again."""

import shutil
from pathlib import Path

from trl_unlearn.configs.agents import AgentConfig
from trl_unlearn.configs.loading import Config
from trl_unlearn.configs.reward import RewardConfig
from trl_unlearn.core.errors import UserError
from trl_unlearn.core.log import Log
from trl_unlearn.core.people import UserFilter
from trl_unlearn.core.stored import seal_folder
from trl_unlearn.data.stored import load_log, save_log, save_preferences
from trl_unlearn.exporting.writing import write_classifier
from trl_unlearn.methods.reward.data import remaining_pairs
from trl_unlearn.store import lineage
from trl_unlearn.store.opening import read_model
from trl_unlearn.store.origins import Origin, hints_to
from trl_unlearn.store.parents import BACKBONE, parents_named, pays_rewards, source_key
from trl_unlearn.store.run_folder import RunFolder
from trl_unlearn.unlearning.stale_parents import StaleParents


def stage_inputs(
    old: RunFolder,
    new: RunFolder,
    config: Config,
    user_filter: UserFilter,
    stale_parents: StaleParents,
) -> None:
    """What is left out is made again: from a parent, or by pretraining."""
    new.make_private()
    renewed = stale_parents.renewed
    logs = {old.log: new.log, old.demonstrations: new.demonstrations}
    if isinstance(config, AgentConfig):
        for number, source in enumerate(config.transfer.used.values()):
            if source.is_logged and f"{source_key(config, number)}.run" not in renewed:
                logs[_present(old.source_log(number))] = new.source_log(number)
    for path, target in logs.items():
        if path.exists():
            save_log(target, _not_empty(load_log(path).only(user_filter), path))
    if isinstance(config, RewardConfig):
        _stage_votes(old, new, config, user_filter)
        if config.reward.backbone is not None:
            _stage_backbone(old, new, stale_parents)
    if old.start.exists() and _start_holds(old, config, stale_parents):
        shutil.copyfile(old.start, new.start)
    for key in filter(pays_rewards, parents_named(config)):
        if key in renewed:
            lineage.copy_rewards({key: stale_parents.paths[key]}, new)
        elif (copy := old.parent_copies / key).is_dir():
            lineage.copy_rewards({key: copy}, new)


def _stage_votes(
    old: RunFolder, new: RunFolder, config: RewardConfig, user_filter: UserFilter
) -> None:
    for split, given in (("train", config.data.path), ("test", config.data.test_path)):
        if given is not None:
            _present(old.pairs(split))
            save_preferences(new.pairs(split), remaining_pairs(config, split, old, user_filter))


def _stage_backbone(old: RunFolder, new: RunFolder, stale_parents: StaleParents) -> None:
    """Copy the backbone or, if its run has forgotten someone, make what that would export."""
    if BACKBONE not in stale_parents.renewed:
        shutil.copytree(_present(old.backbone), new.backbone)
        return
    (link,) = (link for link, _ in stale_parents.as_of_now() if link.key == BACKBONE)
    run = stale_parents.renewed[BACKBONE]
    origin = Origin(
        hints=hints_to(run, link.token),
        **link.model_dump(include={"token", "seed", "revision", "privacy"}),
    )
    write_classifier(own := link.inside(run), read_model(own), origin, new.backbone)
    seal_folder(new.backbone)


def _start_holds(old: RunFolder, config: Config, stale_parents: StaleParents) -> bool:
    """One of its own may have learned from a parent too, through a source's reward."""
    if "transfer.start" in parents_named(config):
        return "transfer.start" not in stale_parents.renewed
    return not stale_parents.renewed and not lineage.start_has_people(old)


def _present(path: Path) -> Path:
    if not path.exists():
        raise UserError(f"{path} is missing")
    return path


def _not_empty(rest: Log, path: Path) -> Log:
    if not len(rest):
        raise UserError(f"no one would be left in {path}: delete the run, or train without that")
    return rest
