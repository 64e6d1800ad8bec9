"""The method that learns a reward from votes, privately. It forgets by retraining."""

import shutil
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from trl_unlearn.configs.reward import RewardConfig
from trl_unlearn.core.personal import PersonalPart
from trl_unlearn.core.state import State
from trl_unlearn.core.stored import seal_folder
from trl_unlearn.core.table_source import TableSource
from trl_unlearn.data.responses import response_chunks
from trl_unlearn.data.stored import save_preferences
from trl_unlearn.exporting.cards import ModelDescription
from trl_unlearn.exporting.facts import UNSEEN, data_source, token_limit
from trl_unlearn.methods.base import EvalOptions, InputCopy, Method, Outputs, StoredRun
from trl_unlearn.methods.lookup import load_run
from trl_unlearn.methods.privacy_audit import audit_report
from trl_unlearn.methods.reward.audit import audit_rewards
from trl_unlearn.methods.reward.building import build_rewards
from trl_unlearn.methods.reward.data import remaining_pairs, vote_columns, voters
from trl_unlearn.methods.reward.export import export_rewards, write_classifier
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


class RewardMethod(Method[RewardConfig]):
    """What the commands call for a run with `method: reward`."""

    tags = TAGS

    build = staticmethod(build_rewards)
    run_distributed = staticmethod(run_distributed)
    audit = staticmethod(audit_rewards)
    audit_report = staticmethod(audit_report)
    export = staticmethod(export_rewards)
    users = staticmethod(voters)

    def load(self, run: StoredRun[RewardConfig]) -> RewardModel:
        run.user_objects.require_named_in(run.config)
        return RewardModel(run.folder, run.device)

    def evaluate(self, run: StoredRun[RewardConfig], options: EvalOptions) -> State:
        return evaluate_rewards(run, options.data)

    def evaluation_report(self, result: Mapping[str, Any]) -> Iterator[str]:
        yield from held_out_report(result, "pairs")
        if "longer_wins" in result:
            yield f'"The longer text wins" scores {result["longer_wins"]:.4g}.'

    def predict(self, run: StoredRun[RewardConfig], file: TableSource) -> Iterator[Outputs]:
        model = load_run(run.folder.path, UserObjects(), run.config.device)
        texts = run.config.reward.backbone is not None
        for sides in response_chunks(file, texts=texts, columns=vote_columns(run.config)):
            yield {
                f"{name}_reward" if len(sides) > 1 else "reward": model.score(responses).tolist()
                for name, responses in sides.items()
            }

    def describe(self, config: RewardConfig, model: State) -> ModelDescription:
        if config.reward.backbone:
            kind, limit = "texts", token_limit(model["max_length"])
        else:
            kind = "responses"
            limit = (
                f"A response is exactly {model['features']:,} finite numbers, in training's order."
            )
        source = data_source(f"votes between two {kind}", config.data.path)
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
        for split, given in (("train", config.data.path), ("test", config.data.test_path)):
            if given is not None:
                pairs = remaining_pairs(config, split, old, to.user_filter)
                save_preferences(new.pairs(split), pairs)
        if BACKBONE in to.stale:
            _export_again(to.stale[BACKBONE], new.backbone)
        elif config.reward.backbone is not None:
            shutil.copytree(require_file(old.backbone), new.backbone)


def _export_again(backbone: Parent, folder: Path) -> None:
    """Write what the backbone's run would export, now that it has forgotten someone."""
    link, run = backbone
    assert run is not None
    stated = link.model_dump(include={"token", "seed", "revision", "privacy"})
    origin = Origin(hints=hints_to(run, link.token), **stated)
    write_classifier(backbone.seed_folder, read_model(backbone.seed_folder), origin, folder)
    seal_folder(folder)
