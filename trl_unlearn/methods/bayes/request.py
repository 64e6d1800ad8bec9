"""Works out whom a deletion request to a Bayesian run is about, and which rows are theirs."""

import logging
from dataclasses import dataclass

import numpy as np
import torch

from trl_unlearn.configs.bayes import BayesConfig
from trl_unlearn.core.errors import UserError
from trl_unlearn.core.interfaces import Array
from trl_unlearn.core.table import Table, find
from trl_unlearn.data.encoding import Encoder
from trl_unlearn.data.ledger import as_listed
from trl_unlearn.methods.base import Erasure, StoredRun
from trl_unlearn.methods.bayes.data import RowReader, Trained, labelled, names_people, stored_splits
from trl_unlearn.store.opening import read_model
from trl_unlearn.store.run_folder import RunFolder

logger = logging.getLogger(__name__)

METHODS = ("auto", "repair", "retrain", "subtract", "sites", "eubo", "reverse_kl")


@dataclass(frozen=True)
class Request:
    """A checked deletion request. `given` has the rows of its file, and `splits` the run's.

    `config` is the run's, with its task fixed.
    """

    config: BayesConfig
    users: frozenset[str]
    method: str
    threshold: float | None
    splits: dict[str, Table]
    given: Table | None
    source: RowReader

    def listed(self, split: str, users: frozenset[str]) -> dict[str, str]:
        table = self.splits[split]
        return as_listed(table, users) if names_people(table, split != "train") else {}

    def owned(self, split: str, users: frozenset[str]) -> Array:
        """Return a mask of these people's rows."""
        return self.splits[split].owned_by(self.listed(split, users).__contains__)

    def erased(self, marks: Array) -> Table:
        """Return those of the marked training rows that have a target."""
        stored = labelled(self.splits["train"].take(marks))
        if stored.columns or not len(stored):
            return stored
        if self.given is None:
            raise UserError("this run keeps no rows: give these people's rows with --rows FILE")
        return self.source.ready(rows_behind(stored, self.given))


def rows_behind(ledger: Table, given: Table) -> Table:
    """Find a ledger's rows in `given`, exactly: taking out a changed row would spoil the model."""
    places = find(ledger.prints, given.prints)
    if missing := int((places < 0).sum()):
        raise UserError(
            f"the file lacks {missing:,} of the {len(ledger):,} rows that are needed, or a cell "
            "in them has changed since training"
        )
    return given.take(np.isin(np.arange(len(given)), places))


def model_kinds(folder: RunFolder) -> Trained:
    encoder = Encoder(**read_model(folder, tensors=False)["frame"]["encoder"])
    return Trained(encoder.kinds, encoder.target["is_text"], encoder.styles)


def with_its_task(config: BayesConfig, folder: RunFolder) -> BayesConfig:
    """Fix the run's task in its config. Guessed again from fewer rows, it could change."""
    task = folder.read_summary()["unlearning"]["task"]
    return config.model_copy(update={"model": config.model.model_copy(update={"task": task})})


def read_request(
    run: StoredRun[BayesConfig], asked: frozenset[str], erasure: Erasure, device: torch.device
) -> Request:
    """Check a request against the run's rows. If no one is `asked`, its file says who is meant."""
    config, folder = run.config, run.seeds()[0].folder
    rows, method, threshold = erasure
    method = _known_method(config, method, threshold)
    folder.require_finished()
    splits, source, given = stored_splits(config, folder), RowReader(config, device, folder), None
    if rows is not None:
        given = source.read(rows, model_kinds(folder), "erased")
        asked = asked or _owners(config, splits["train"], given, rows)
    elif config.data.path is None and not config.unlearning.keep_rows:
        given = source.split("train")
    return Request(with_its_task(config, folder), asked, method, threshold, splits, given, source)


def _known_method(config: BayesConfig, method: str, threshold: float | None) -> str:
    method = str(method).lower().replace("-", "_")
    if method not in METHODS:
        raise UserError(f"method should be one of {', '.join(METHODS)}; got {method!r:.40}")
    if method in ("repair", "retrain") and not config.unlearning.keep_rows:
        raise UserError(f"{method} needs the remaining rows, and this run keeps none")
    if threshold is not None and method not in ("eubo", "reverse_kl"):
        raise UserError("lambda is for the methods eubo and reverse_kl")
    if threshold is not None and not 0 <= threshold < 1:
        raise UserError(f"lambda should be at least 0 and below 1; got {threshold}")
    return method


def _owners(config: BayesConfig, stored: Table, given: Table, file: object) -> frozenset[str]:
    if stored.is_named:
        if not given.is_named:
            raise UserError(
                f"{file} has no column {config.data.user_column!r}, as the run's rows do"
            )
        return frozenset(given.users)
    places = find(given.prints, stored.prints)
    if len(unknown := np.flatnonzero(places < 0)):
        raise UserError(
            f"{file}: {len(unknown):,} of its {len(given):,} rows are not among the run's, "
            f"first row {unknown[0]} (from 0). They have changed, or are already forgotten"
        )
    if twins := np.isin(stored.prints, given.prints).sum() - len(given):
        logger.warning(
            "%d more rows equal these and stay; the same request again would erase some", twins
        )
    return frozenset(stored.users[at] for at in places.tolist())
