"""Erases people from a Bayesian run's model, in memory."""

import logging
from dataclasses import replace
from typing import NamedTuple

from trl_unlearn.bayes.job import BayesJob, Curves
from trl_unlearn.bayes.models import Fitted
from trl_unlearn.bayes.removal import CollapseError
from trl_unlearn.bayes.unlearning import Unlearned, Unlearner
from trl_unlearn.configs.bayes import BayesConfig
from trl_unlearn.core.errors import UserError
from trl_unlearn.core.interfaces import Array
from trl_unlearn.core.state import State, load_state
from trl_unlearn.core.table import Table, find, is_text
from trl_unlearn.data.cells import Cells
from trl_unlearn.data.learning_codes import looks_like_classes, shows_a_regression
from trl_unlearn.data.tables import column_name
from trl_unlearn.methods.base import Context, Revised
from trl_unlearn.methods.bayes.building import bayes_schedule, count_rows, libraries, measurer
from trl_unlearn.methods.bayes.data import labelled
from trl_unlearn.methods.bayes.request import Request
from trl_unlearn.methods.bayes.specs import plan
from trl_unlearn.store.receipts import INHERITED
from trl_unlearn.store.run_folder import RunFolder
from trl_unlearn.training.phase import Preparation
from trl_unlearn.training.runner import Setup, starting

logger = logging.getLogger(__name__)

REASONS = {
    "repair": "The model was fitted again to the other people's records, but starting from the old "
    "model, so some of the old one may remain in it.",
    **dict.fromkeys(
        ("sites", "eubo", "reverse_kl"),
        "The influence of the erased records was estimated from those records alone and taken "
        "out, so some of it may remain.",
    ),
}
CONVERGED = (
    "The model was fitted again to the other people's records, starting from the old model, until "
    "it stopped changing. Such a fit ends at the same model from any start, so the start shows "
    "only in differences far too small to matter to a prediction."
)


def read_fitted(folder: RunFolder, unlearner: Unlearner) -> Fitted:
    spec, state = unlearner.spec, load_state(folder.checkpoint)["job"]["fitted"]
    return Fitted.from_state(state, spec.make_network, spec.device)


class RowEraser(NamedTuple):
    """Opens each seed of a run for one request, which is read once for them all."""

    request: Request

    def revision(self, context: Context[BayesConfig]) -> "BayesRevision":
        return BayesRevision(context, self.request)


class BayesRevision:
    """One seed's model, from which a request's people can be erased."""

    def __init__(self, context: Context[BayesConfig], request: Request) -> None:
        config, folder = context.config, context.folder
        assert folder is not None
        folder.require_finished()
        self._request, self._is_task_guessed = request, config.model.task == "auto"
        self._config = config.model_copy(update={"model": request.config.model})
        self._unlearner = plan(self._config, context.user_objects, context.device)
        self._old = read_fitted(folder, self._unlearner)
        has_network = config.network.module or config.reward.backbone
        self.relative_to = (
            "training with the same config, seed and columns on the other people's rows"
            + (", under the same frozen network, whatever that has seen" * bool(has_network))
        )

    def knows(self, users: frozenset[str]) -> set[str]:
        known = set()
        for name, table in self._request.splits.items():
            listed = self._request.listed(name, users)
            known |= {listed[each] for each in listed.keys() & table.users}
        return known

    def without(self, users: frozenset[str]) -> Revised:
        config, request = self._config, self._request
        owned = {name: request.owned(name, users) for name in request.splits}
        splits = {name: each.take(~owned[name]) for name, each in request.splits.items()}
        if not len(remaining := labelled(splits["train"])):
            raise UserError("no row would be left: delete the run instead")
        erased, at_hand = request.erased(owned["train"]), remaining if remaining.columns else None
        if at_hand is None and len(erased):  # People are counted, and the file may name no one.
            listed = labelled(request.splits["train"].take(owned["train"]))
            owners = [listed.users[at] for at in find(erased.prints, listed.prints)]
            erased = replace(erased, users=owners)
        measure, schedule = measurer(splits), bayes_schedule(config)
        curves = Curves(measure, schedule.log_every, schedule.eval_every)
        try:
            new = replace(self._unlearner, watch=curves.add).without(
                self._old, erased, at_hand, request.method, request.threshold
            )
        except CollapseError as error:
            raise UserError(f"{error}; nothing has changed") from error
        fitted = replace(new.fitted, kept_guesses=self._kept_guesses(new.fitted, splits["train"]))
        new = replace(new, fitted=fitted, curves=curves.series | new.curves)
        before, after = (len(each.model.frame.encoder.classes) for each in (self._old, new.fitted))
        if after != before:
            logger.warning(
                "the model had %d classes and now has %d, so its predictions change shape",
                before,
                after,
            )
        to_retrain = round(new.fitted.passes * len(remaining)) + new.fitted.tuning_visits
        cost = {"rows_visited": new.rows_visited, "rows_visited_to_retrain": to_retrain}
        job = BayesJob([new], config.updates, measure, count_rows(splits))
        start = starting(job, lambda folder: request.source.store(splits, folder))
        setup = Setup(start, schedule, "forgetting", libraries(config))
        if config.reward.backbone:
            from trl_unlearn.rewards.embedding import FinishedEmbedding

            setup = setup._replace(preparation=Preparation(lambda _folders: FinishedEmbedding()))
        return Revised(
            setup, config.updates, [], cost, {}, _claim(new), counts_earlier_deletions=True
        )

    def _kept_guesses(self, fitted: Fitted, left: Table) -> tuple[str, ...]:
        """Name what the run keeps as it was, though a fresh one might guess it otherwise."""
        data, guesses = self._config.data, []
        if self._is_task_guessed and fitted.model.frame.is_conjugate:
            is_same = (
                not looks_like_classes(labelled(left).target)
                if left.columns
                else fitted.tallies and shows_a_regression(fitted.tallies.target_buckets)
            )
            guesses += ["that the task is a regression"] * (not is_same)
        if not self._config.has_votes:
            columns = left.columns | {column_name(data.target): left.target}
            guessed = columns.keys() - map(column_name, data.categories)
            if any(_would_be_numbers(columns[name]) for name in guessed):
                guesses.append("which columns are text")
        return tuple(guesses)


def _would_be_numbers(column: Array) -> bool:
    """Whether a column of texts would not be taken for one, if it were read as it is."""
    if not is_text(column):
        return False
    cells = Cells("")
    for cell in column:
        cells.add(cell, "")
    return not cells.looks_like_text()


def _claim(new: Unlearned) -> State:
    fitted = new.fitted
    reason = CONVERGED if new.has_converged else REASONS.get(new.method, INHERITED)
    reasons = [] if fitted.is_refit else [reason]
    if fitted.all_kept:
        reasons.append(
            "These were learned with the erased records among the others, and stay as they were: "
            f"{', '.join(fitted.all_kept)}."
        )
    return {
        **({"reason": " ".join(reasons)} if reasons else {}),
        "method": new.method,
        **({} if new.threshold is None else {"lambda": new.threshold}),
        "kept": fitted.all_kept,
    }
