"""The method that fits a posterior, and forgets by taking rows out of it."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from trl_unlearn.configs.bayes import BayesConfig
from trl_unlearn.core.errors import UserError
from trl_unlearn.core.table_source import TableSource
from trl_unlearn.methods.base import Erasure, InputCopy, Method, Outputs, StoredRun, Unlearns
from trl_unlearn.methods.bayes.audit import audit_bayes, audit_report
from trl_unlearn.methods.bayes.building import build_bayes
from trl_unlearn.methods.bayes.data import row_owners
from trl_unlearn.methods.bayes.export import describe_bayes, export_bayes, personal_parts
from trl_unlearn.methods.bayes.model import BayesModel, evaluate_bayes
from trl_unlearn.methods.bayes.request import read_request
from trl_unlearn.methods.bayes.unlearn import RowEraser
from trl_unlearn.methods.splits import held_out_report
from trl_unlearn.store.origins import BACKBONE
from trl_unlearn.store.tags import TAGS


class BayesMethod(Method[BayesConfig]):
    """What the commands call for a run with `method: bayes`."""

    tags = TAGS

    build = staticmethod(build_bayes)
    evaluate = staticmethod(evaluate_bayes)
    audit = staticmethod(audit_bayes)
    audit_report = staticmethod(audit_report)
    export = staticmethod(export_bayes)
    describe = staticmethod(describe_bayes)
    personal_parts = staticmethod(personal_parts)
    users = staticmethod(row_owners)

    def read_request(
        self, run: StoredRun[Any], asked: frozenset[str], erasure: Erasure, device: torch.device
    ) -> tuple[frozenset[str], Unlearns]:
        request = read_request(run, asked, erasure, device)
        return request.users, RowEraser(request)

    def load(self, run: StoredRun[BayesConfig]) -> BayesModel:
        return BayesModel(run)

    def evaluation_report(self, result: Mapping[str, Any]) -> Iterator[str]:
        yield from held_out_report(result, "rows")
        if result["without_target"]:
            yield f"Rows without a target, and not scored: {result['without_target']:,}."

    def predict(self, run: StoredRun[BayesConfig], file: TableSource) -> Iterator[Outputs]:
        return BayesModel(run)._predict_file(file)

    def copy_inputs(self, run: StoredRun[BayesConfig], to: InputCopy) -> None:
        """Refuse. It is retrained from files only if its backbone has forgotten someone."""
        raise UserError(
            f"{run.folder.path} keeps what its old {BACKBONE} made of the texts, and not the "
            f"texts: export {to.stale[BACKBONE].seed_folder.path} again, train a new run on that "
            "and on votes without these people, and delete this one"
        )
