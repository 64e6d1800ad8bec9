"""The methods that learn from votes, privately: a reward model, or a language model by DPO."""

import shutil
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from trl_unlearn.configs.reward import RewardConfig
from trl_unlearn.core.personal import PersonalPart
from trl_unlearn.core.state import State
from trl_unlearn.core.stored import seal_folder
from trl_unlearn.core.table_source import TableSource
from trl_unlearn.data.responses import response_chunks
from trl_unlearn.exporting.cards import BY_ERASING, ModelDescription
from trl_unlearn.exporting.facts import UNSEEN, data_source
from trl_unlearn.exporting.writing import ExportTarget
from trl_unlearn.methods.base import EvalOptions, InputCopy, Method, Outputs, StoredRun
from trl_unlearn.methods.lookup import load_run
from trl_unlearn.methods.privacy_audit import audit_report
from trl_unlearn.methods.reward.audit import audit_rewards
from trl_unlearn.methods.reward.building import build_rewards
from trl_unlearn.methods.reward.data import vote_columns, voters
from trl_unlearn.methods.reward.erasing import copy_pairs, erase_votes
from trl_unlearn.methods.reward.export import export_adapter, export_rewards, write_stock_model
from trl_unlearn.methods.reward.model import RewardModel, evaluate_rewards
from trl_unlearn.methods.reward.torchrun import run_distributed
from trl_unlearn.methods.splits import held_out_report
from trl_unlearn.methods.user_objects import UserObjects
from trl_unlearn.store.lineage import Parent
from trl_unlearn.store.opening import read_model, require_file
from trl_unlearn.store.origins import BACKBONE, Origin, hints_to
from trl_unlearn.store.tags import TAGS

SCALED = (
    "Features are in the units of the training data, and the model scales them. A value far "
    "outside a feature's usual range is read as missing."
)
READS = (
    "**It reads at most {:,} tokens** of a prompt and its reply: the prompt's start is cut off "
    "first, and then the reply's end."
)
TUNED_ON = "**It was tuned on at most {:,} tokens** of a prompt and its reply."


class RewardMethod(Method[RewardConfig]):
    """What the commands call for a run with `method: reward`."""

    tags = TAGS

    build = staticmethod(build_rewards)
    run_distributed = staticmethod(run_distributed)
    audit = staticmethod(audit_rewards)
    audit_report = staticmethod(audit_report)
    erase_rows = staticmethod(erase_votes)
    users = staticmethod(voters)

    def load(self, run: StoredRun[RewardConfig]) -> RewardModel:
        run.user_objects.require_named_in(run.config)
        return RewardModel.of_run(run.folder, run.device)

    def export(self, run: StoredRun[RewardConfig], model: State, target: ExportTarget) -> str:
        return export_rewards(run, model, target)

    def evaluate(self, run: StoredRun[RewardConfig], options: EvalOptions) -> State:
        return evaluate_rewards(run, options.data)

    def evaluation_report(self, result: Mapping[str, Any]) -> Iterator[str]:
        yield from held_out_report(result, "pairs")
        if "longer_wins" in result:
            yield f'"The longer text wins" scores {result["longer_wins"]:.4g}.'
        if "like_length_accuracy" in result:
            yield f"On pairs of like length, the accuracy is {result['like_length_accuracy']:.4g}."
        yield f"The calibration error is {result['calibration_error']:.3f}."

    def predict(self, run: StoredRun[RewardConfig], file: TableSource) -> Iterator[Outputs]:
        model = load_run(run.folder.path, UserObjects(), run.config.device)
        texts = run.config.reward.backbone is not None
        for sides in response_chunks(file, texts=texts, columns=vote_columns(run.config)):
            yield {
                f"{name}_reward" if len(sides) > 1 else "reward": model.score(responses).tolist()
                for name, responses in sides.items()
            }

    def describe(self, config: RewardConfig, model: State) -> ModelDescription:
        refitted = "exactly, by fitting it again without them"
        forgets = refitted if config.refits_cheaply else BY_ERASING
        return replace(self._description(config, model), forgets=forgets)

    def _description(self, config: RewardConfig, model: State) -> ModelDescription:
        if config.reward.backbone:
            source = data_source("votes between two texts", config.data.path)
            note = READS.format(model["max_length"])
            return ModelDescription("Reward model", [source], [UNSEEN], note=note)
        limit = f"A response is exactly {model['features']:,} finite numbers, in training's order."
        source = data_source("votes between two responses", config.data.path)
        if "scaling" not in model:
            return ModelDescription("Reward model", [source], [limit, UNSEEN])
        how = ", estimated privately" * bool(model["privacy"].get("scaling_noise"))
        return ModelDescription(
            "Reward model",
            [source],
            [limit, SCALED, UNSEEN],
            summaries=[f"each feature's centre and spread{how}"],
        )

    def personal_parts(self, model: State) -> Iterable[PersonalPart]:
        return ()

    def copy_inputs(self, run: StoredRun[RewardConfig], to: InputCopy) -> None:
        old, new, config = run.folder, to.folder, run.config
        copy_pairs(run, to)
        if BACKBONE in to.stale:
            _export_again(to.stale[BACKBONE], new.backbone)
        elif config.reward.backbone is not None:
            shutil.copytree(require_file(old.backbone), new.backbone)


class DpoMethod(RewardMethod):
    """What the commands call for a run with `method: dpo`. It scores by its implicit reward."""

    formats = (*Method.formats, "adapter")

    def export(self, run: StoredRun[RewardConfig], model: State, target: ExportTarget) -> str:
        write = export_adapter if target.format == "adapter" else export_rewards
        return write(run, model, target)

    def describe(self, config: RewardConfig, model: State) -> ModelDescription:
        about, note = super().describe(config, model), TUNED_ON.format(model["max_length"])
        return replace(about, title="Language model, tuned by DPO", note=note)


def _export_again(backbone: Parent, folder: Path) -> None:
    """Write what the backbone's run would export, now that it has forgotten someone."""
    link, run = backbone
    assert run is not None
    stated = link.model_dump(include={"token", "seed", "revision", "privacy"})
    origin = Origin(hints=hints_to(run, link.token), **stated)
    write_stock_model(backbone.seed_folder, read_model(backbone.seed_folder), origin, folder)
    seal_folder(folder)
