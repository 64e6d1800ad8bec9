"""The method that fits a posterior, and forgets by taking rows out of it."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from trl_unlearn.configs.bayes import BayesConfig
from trl_unlearn.core.errors import UserError
from trl_unlearn.core.personal import PersonalPart
from trl_unlearn.core.state import State
from trl_unlearn.exporting.cards import ModelDescription
from trl_unlearn.exporting.writing import ExportTarget
from trl_unlearn.methods.base import (
    AuditOptions,
    Context,
    Erasure,
    EvalOptions,
    Finding,
    InputCopy,
    Method,
    StoredRun,
    Unlearns,
    UserFile,
)
from trl_unlearn.methods.bayes import audit, export
from trl_unlearn.methods.bayes.building import build_bayes
from trl_unlearn.methods.bayes.data import row_owners
from trl_unlearn.methods.bayes.model import BayesModel, evaluate_bayes
from trl_unlearn.methods.bayes.request import read_request
from trl_unlearn.methods.bayes.unlearn import RowEraser
from trl_unlearn.methods.splits import held_out_report
from trl_unlearn.store.origins import BACKBONE
from trl_unlearn.store.tags import TAGS
from trl_unlearn.training.runner import Setup


class BayesMethod(Method[BayesConfig]):
    """What the commands call for a run with `method: bayes`."""

    tags = TAGS

    def build(self, context: Context[BayesConfig]) -> Setup:
        return build_bayes(context)

    def read_request(
        self,
        run: StoredRun[BayesConfig],
        asked: frozenset[str],
        erasure: Erasure,
        device: torch.device,
    ) -> tuple[frozenset[str], Unlearns]:
        request = read_request(run.config, run.seeds()[0].folder, device, asked, erasure)
        return request.users, RowEraser(request)

    def load(self, run: StoredRun[BayesConfig]) -> BayesModel:
        return BayesModel(run)

    def evaluate(self, run: StoredRun[BayesConfig], options: EvalOptions) -> State:
        return evaluate_bayes(run, options.data)

    def evaluation_report(self, result: Mapping[str, Any]) -> Iterator[str]:
        yield from held_out_report(result, "rows")
        if result["without_target"]:
            yield f"Rows without a target, and not scored: {result['without_target']:,}."

    def predict(self, run: StoredRun[BayesConfig], file: Path) -> dict[str, list[Any]]:
        return BayesModel(run)._predict_file(file)

    def audit(self, run: StoredRun[BayesConfig], options: AuditOptions) -> tuple[State, Finding]:
        result = audit.audit_bayes(run, options.data)
        return result, audit.finding(result)

    def audit_report(self, result: Mapping[str, Any]) -> Iterator[str]:
        return audit.report(result)

    def export(self, run: StoredRun[BayesConfig], model: State, target: ExportTarget) -> str:
        return export.export_bayes(run, model, target)

    def describe(self, config: BayesConfig, model: State) -> ModelDescription:
        return export.describe_bayes(config, model)

    def personal_parts(self, model: State) -> Iterable[PersonalPart]:
        return export.personal_parts(model)

    def users(self, run: StoredRun[BayesConfig], asked: frozenset[str]) -> Iterable[UserFile]:
        return row_owners(run.folder, run.config, asked)

    def copy_inputs(self, run: StoredRun[BayesConfig], to: InputCopy) -> None:
        """Refuse. It is retrained from files only if its backbone has forgotten someone."""
        raise UserError(
            f"{run.folder.path} keeps what its old {BACKBONE} made of the texts, and not the "
            f"texts: export {to.stale[BACKBONE].seed_folder.path} again, train a new run on that "
            "and on votes without these people, and delete this one"
        )
