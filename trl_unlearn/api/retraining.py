"""Forgetting by plain retraining, from the run's own copies of its data."""

import shutil
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from trl_unlearn.api import lineage, receipts
from trl_unlearn.api.cohort import assemble
from trl_unlearn.api.demonstrations import find_demonstrations
from trl_unlearn.api.environments import Copies
from trl_unlearn.api.parents import parents_named, pays_rewards, source_key, with_paths
from trl_unlearn.api.provided import Provided
from trl_unlearn.api.rewriting import rewriting, train_through
from trl_unlearn.api.runs import open_run, require_as_checkpointed, seed_folders
from trl_unlearn.api.whose import people_in, unowned_logs
from trl_unlearn.configs.agents import ActingConfig, AgentConfig
from trl_unlearn.configs.loading import Config
from trl_unlearn.configs.reward import RewardConfig
from trl_unlearn.core.errors import UserError
from trl_unlearn.core.people import Admits, Forgotten, all_but
from trl_unlearn.core.state import State, load_state
from trl_unlearn.data.stored import load_log, load_preferences, save_log, save_preferences
from trl_unlearn.training.run_folder import RunFolder

UNCLEAN_START = (
    "transfer.start is a network that learned from people, and its run has not forgotten these."
)


class Retraining:
    """It also reads afresh each parent that has forgotten someone, and forgets those people too."""

    def __init__(self, folder: RunFolder, config: Config, known: Sequence[RunFolder] = ()) -> None:
        self._folder, self._config, self._runs = folder, config, seed_folders(folder, config)
        configs: Sequence[Config] = config.for_each_seed()
        self._step = min(map(require_as_checkpointed, self._runs, configs))
        if not all(own.checkpoint.exists() for own in self._runs):
            raise UserError(f"{folder.path} has no checkpoint yet: `resume` it first")
        self._demonstrators: list[str] = []
        named, outdated = parents_named(config), lineage.outdated_by(folder, known)
        self._parents = [
            parent
            for parent in lineage.find_parents(folder, known)
            if named.get(parent.link.key) == parent.link.given
        ]
        self._renewed = {
            link.key: parent for link, parent in self._parents if parent and link in outdated
        }
        for key, parent in self._renewed.items():
            if lineage.outdated_by(parent, known):
                raise UserError(f"{parent.path}, its {key}, is out of date too: rebuild that first")

    def recover_demonstrations(self, provided: Provided, cleanup: ExitStack) -> None:
        """A run from before version 0.3 has them without their owners, so the file is read."""
        config, has_copy = self._config, self._runs[0].demonstrations.exists()
        if isinstance(config, ActingConfig) and config.mentor.demonstrations and not has_copy:
            targets = Copies(provided.target_factory(config), "env", cleanup)
            shown = find_demonstrations(config, targets, all_but((), Forgotten()), None)
            self._demonstrators = shown.users if shown else []

    def knows(self, users: frozenset[str]) -> set[str]:
        theirs = [parent.read_forgotten() for parent in self._renewed.values()]
        known = {user for user in users if any(user in each for each in theirs)}
        known |= users.intersection(self._demonstrators)
        return known.union(*(people_in(own, self._config, users) for own in self._runs))

    def cost(self) -> str:
        """As a phrase, for the operator to agree to."""
        summary, seeds = self._runs[0].read_summary(), len(self._runs)
        metrics, phrase = summary["metrics"], f"{self._step:,} steps"
        phrase += f" for each of {seeds} seeds" * (seeds > 1)
        if speed := metrics.get("time/steps_per_second"):
            phrase += f", which took about {max(1, seeds * self._step / speed):,.0f} s"
        if questions := metrics.get("mentor/queries"):
            phrase += f", with about {seeds * questions:,.0f} new questions to the mentor"
        if (epsilon := summary.get("privacy", {}).get("budget")) is not None:
            phrase += f", and epsilon {epsilon:g} once more if the present model was released"
        return phrase

    def without(
        self, users: frozenset[str], provided: Provided, device: str | None, progress: bool
    ) -> dict[str, Any]:
        """Returns the receipt, with its path."""
        folder, before = self._folder, self._folder.read_forgotten()
        inherited = (parent.read_forgotten() for parent in self._renewed.values())
        forgotten = before.adding(users).joining(inherited)
        parents = [self._as_of_now(*parent) for parent in self._parents]
        found = {link.key: link.inside(parent).path for link, parent in parents if parent}
        with rewriting(folder, self._config, forgotten) as staged, ExitStack() as cleanup:
            _, config = open_run(staged.path)
            runs, admits = seed_folders(staged, config), all_but(config.exclude_users, forgotten)
            for old, new in zip(self._runs, runs, strict=True):
                self._stage_inputs(old, new, admits, found)
            for old, new in {folder: staged, **dict(zip(self._runs, runs, strict=True))}.items():
                lineage.record(parents, old, new)
            copies = {path.name: path for path in runs[0].parent_copies.glob("[!.]*")}
            used = with_paths(config, found | copies)
            used = used.model_copy(update={"device": device or config.device})
            cohort = assemble(
                config.for_each_seed(), provided, forgotten, cleanup, runs[0], used=used
            )
            train_through(cohort, runs, self._step, progress)
            receipt = self._receipt(forgotten, users, runs[0])
            name = receipts.write_receipt(receipt, folder, staged)
        lineage.register([each for each in parents if each.link.key in self._renewed], folder)
        return receipt | {"receipt": str(folder.receipts / name)}

    def _as_of_now(self, link: lineage.Link, parent: RunFolder | None) -> lineage.Parent:
        if parent and link.key in self._renewed:
            link = link.model_copy(update={"deletions": len(receipts.receipt_files(parent))})
        return lineage.Parent(link, parent)

    def _stage_inputs(
        self, old: RunFolder, new: RunFolder, admits: Admits, found: dict[str, Path]
    ) -> None:
        """What is left out is made again: from a parent, or by pretraining."""
        config, renewed = self._config, self._renewed
        new.make_private()
        logs = {old.log: new.log, old.demonstrations: new.demonstrations}
        if isinstance(config, AgentConfig):
            for number, source in enumerate(config.transfer.used.values()):
                if source.is_logged and f"{source_key(config, number)}.run" not in renewed:
                    logs[_present(old.source_log(number))] = new.source_log(number)
        for path, target in logs.items():
            if path.exists():
                save_log(target, _not_empty(load_log(path).only(admits), path))
        if isinstance(config, RewardConfig):
            for split, given in (("train", config.data.path), ("test", config.data.test_path)):
                if given is not None:
                    pairs = load_preferences(path := _present(old.pairs(split)))
                    save_preferences(new.pairs(split), _not_empty(pairs.only(admits), path))
            if config.reward.backbone is not None:
                shutil.copytree(_present(old.backbone), new.backbone)
        if old.start.exists() and "transfer.start" not in renewed:
            is_borrowed = "transfer.start" in parents_named(config)
            if is_borrowed or not _has_people(old.start):
                shutil.copyfile(old.start, new.start)
        for key in filter(pays_rewards, parents_named(config)):
            copy = old.parent_copies / key
            if key in renewed or copy.is_dir():
                lineage.copy_rewards({key: found[key] if key in renewed else copy}, new)

    def _receipt(self, forgotten: Forgotten, users: frozenset[str], new: RunFolder) -> State:
        hashes = forgotten.hashes - self._folder.read_forgotten().hashes
        claim: State = {"method": "retrain"}
        if "transfer.start" in parents_named(self._config) and _has_people(new.start):
            lender = next((p for link, p in self._parents if link.key == "transfer.start"), None)
            if users and not (lender and all(map(lender.read_forgotten().__contains__, users))):
                claim["reason"] = UNCLEAN_START
        if self._renewed:
            claim["rebuilt_for"] = list(self._renewed)
        summary = new.read_summary()
        if summary.get("privacy", {}).get("epsilon") is not None:
            earlier = self._runs[0].read_summary()["privacy"]
            claim["privacy"] = receipts.privacy_spent(self._folder, earlier, summary["privacy"])
        relative_to = "a run with the same config and seed that they never came to" + "".join(
            f"; {key} has no user ids, so any rows of theirs in it remain"
            for key in unowned_logs(new, self._config)
        )
        steps = len(self._runs) * summary["step"]
        cost = {"steps": steps, "steps_to_retrain": steps}
        outside = lineage.relatives(self._folder, self._config, self._renewed)
        return receipts.make_receipt(hashes, claim, relative_to, cost, outside)


def _has_people(start: Path) -> bool:
    return bool(load_state(start, tensors=False)["has_people"])


def _present(path: Path) -> Path:
    if not path.exists():
        raise UserError(f"{path} is missing")
    return path


def _not_empty(rest: Any, path: Path) -> Any:
    if not len(rest):
        raise UserError(f"no one would be left in {path}: delete the run, or train without that")
    return rest
