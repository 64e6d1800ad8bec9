"""Erases people from a Bayesian run's model, in memory."""

import logging

import numpy as np
import torch

from trl_unlearn.api.bayes_assembly import bayes_setup, count_rows, measurer
from trl_unlearn.api.bayes_data import labelled
from trl_unlearn.api.bayes_plans import plan
from trl_unlearn.api.bayes_requests import Request, require_finished
from trl_unlearn.api.provided import Provided
from trl_unlearn.api.receipts import INHERITED
from trl_unlearn.api.revisions import Revised
from trl_unlearn.bayes.job import BayesJob
from trl_unlearn.bayes.models import Fitted
from trl_unlearn.bayes.removal import CollapseError
from trl_unlearn.bayes.unlearning import Unlearned, Unlearner
from trl_unlearn.configs.bayes import BayesConfig
from trl_unlearn.core.errors import UserError
from trl_unlearn.core.state import State, load_state
from trl_unlearn.training.run_folder import RunFolder

logger = logging.getLogger(__name__)

REASONS = {
    "repair": "The posterior was refitted to the remaining rows, starting from the old one.",
    **dict.fromkeys(
        ("sites", "eubo", "reverse_kl"), "The posterior was estimated from the erased rows alone."
    ),
}


def read_fitted(folder: RunFolder, unlearner: Unlearner) -> Fitted:
    blueprint, state = unlearner.blueprint, load_state(folder.checkpoint)["job"]["fitted"]
    return Fitted.from_state(state, blueprint.make_network, blueprint.device)


class BayesRevision:
    def __init__(
        self,
        config: BayesConfig,
        provided: Provided,
        device: torch.device,
        folder: RunFolder,
        request: Request,
    ) -> None:
        require_finished(folder)
        self._request = request
        self._config = config.model_copy(update={"model": request.config.model})
        self._unlearner = plan(self._config, provided, device)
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

    def without(self, users: frozenset[str], coins: np.random.Generator) -> Revised:
        config, request = self._config, self._request
        owned = {name: request.owned(name, users) for name in request.splits}
        splits = {name: each.take(~owned[name]) for name, each in request.splits.items()}
        if not len(remaining := labelled(splits["train"])):
            raise UserError("no row would be left: delete the run instead")
        erased, at_hand = request.erased(owned["train"]), remaining if remaining.columns else None
        try:
            new = self._unlearner.without(
                self._old, erased, at_hand, request.method, request.threshold
            )
        except CollapseError as error:
            raise UserError(f"{error}; nothing has changed") from error
        before, after = (len(each.model.frame.encoder.classes) for each in (self._old, new.fitted))
        if after != before:
            logger.warning(
                "the model had %d classes and now has %d, so its predictions change shape",
                before,
                after,
            )
        job = BayesJob([new], config.updates, measurer(splits), count_rows(splits))
        setup = bayes_setup(
            config, job, "forgetting", lambda own: request.source.store(splits, own)
        )
        to_retrain = round(new.fitted.passes * len(remaining)) + new.fitted.tuning_visits
        cost = {"rows_visited": new.rows_visited, "rows_visited_to_retrain": to_retrain}
        return Revised(setup, config.updates, [], cost, {}, _claim(new))


def _claim(new: Unlearned) -> State:
    fitted = new.fitted
    reasons = [] if fitted.is_refit else [REASONS.get(new.method, INHERITED)]
    if fitted.all_kept:
        reasons.append(f"Learned with the erased rows, and kept: {', '.join(fitted.all_kept)}.")
    return {
        **({"reason": " ".join(reasons)} if reasons else {}),
        "method": new.method,
        **({} if new.threshold is None else {"lambda": new.threshold}),
        "kept": fitted.all_kept,
    }
