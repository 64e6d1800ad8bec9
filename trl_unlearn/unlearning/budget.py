"""Keeps the account of a private run's fits, and holds it to the run's lifetime budget."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from trl_unlearn.core.errors import UserError
from trl_unlearn.core.format_1.privacy import public_statement
from trl_unlearn.core.guarantees import Guarantee, composed, for_each_person, guarantee_of
from trl_unlearn.core.state import State
from trl_unlearn.core.stored import read_json, write_json
from trl_unlearn.methods.base import StoredRun
from trl_unlearn.privacy.composition import total_of
from trl_unlearn.privacy.plan import Plan
from trl_unlearn.store import lineage
from trl_unlearn.store.origins import BACKBONE
from trl_unlearn.store.receipts import privacy_total
from trl_unlearn.store.run_folder import RunFolder

# The fits may together spend this many times one's epsilon, unless the config says otherwise.
LIFETIME_EPSILONS = 5


def _ledger(folder: RunFolder) -> Path:
    return folder.receipt_copies / "fits.json"


def _opaque(epsilon: float, delta: float) -> Plan:
    """Return a stand-in for fits of which only the total is known."""
    return Plan("unknown", "", epsilon, delta, 0, 0, 1.0, 0.0, None)


def _plan(stated: State) -> Plan:
    """Return what the account needs of a fit. Its count of people is left out."""
    if stated.get("count_is_public"):
        return _opaque(stated["budget"], stated["delta"])
    return dataclasses.replace(Plan.stated_in(stated), units=0)


def guarantee_for_each(run: StoredRun[Any]) -> Guarantee | None:
    """Return what the run's models and backbones together promise each person, if anything.

    Any other parent that learned from people, as a reward model in the simulator, voids it.
    """
    if any(link.revision and link.key != BACKBONE for link in lineage.built_from(run.folder)):
        return None
    refits = privacy_total(run.folder)
    stated = [seed.folder.read_summary().get("privacy") for seed in run.seeds()]
    own = [guarantee_of(each and each | {"epsilon": each["budget"]}, refits) for each in stated]
    return for_each_person([*own, *lineage.privacy_behind(run.folder, run.config)])


class Budget:
    """A private run's fits so far, for one seed. It refuses a run that has no room for another."""

    def __init__(self, run: StoredRun[Any]) -> None:
        self._run, privacy = run, run.config.privacy
        self._lifetime = privacy.lifetime_epsilon or LIFETIME_EPSILONS * privacy.epsilon
        stated = public_statement(run.seeds()[0].folder.read_summary()["privacy"])
        self._so_far = privacy_total(run.folder) or stated | {"fits": 1}
        self._plans = [_plan(stated)]
        if self._so_far["fits"] > 1:
            kept = read_json(_ledger(run.folder)) if _ledger(run.folder).exists() else {}
            self._plans = [_opaque(self._so_far["total_epsilon"], self._so_far["total_delta"])]
            if kept.get("fits") == self._so_far["fits"]:
                self._plans = [Plan(**each) for each in kept["plans"]]
        self.after_another = self._allowed([*self._plans, _plan(stated)])[0]

    def _allowed(self, plans: Sequence[Plan]) -> tuple[float, float]:
        epsilon, delta = total_of(plans)
        if epsilon > self._lifetime:
            may_erase = guarantee_for_each(self._run) and not lineage.outdated_by(self._run.folder)
            free = "`forget` without --retrain spends nothing. To fit it again, raise"
            raise UserError(
                f"another fit would take {self._run.folder.path} to epsilon {epsilon:.4g} in all, "
                f"past its lifetime budget of {self._lifetime:g}. "
                f"{free if may_erase else 'Delete the run, or raise'} "
                "privacy.lifetime_epsilon in its config.yaml"
            )
        return epsilon, delta

    def spend(self, new: State, staged: RunFolder) -> State:
        """Add the fit with this statement to the `staged` run, and return a receipt's figures.

        They are for one seed, with those for `all_seeds` and `with_backbones` beside them.
        """
        plans, fits = [*self._plans, _plan(new)], self._so_far["fits"] + 1
        spent = {
            "count_is_public": self._so_far.get("count_is_public", False),  # For any of the fits.
            "unit": new["unit"],
            "epsilon": new["budget"],
            "delta": new["delta"],
            "fits": fits,
            **dict(zip(("total_epsilon", "total_delta"), self._allowed(plans), strict=True)),
            "lifetime_epsilon": self._lifetime,
        }
        staged.make_private()
        staged.receipt_copies.mkdir(exist_ok=True)
        write_json(_ledger(staged), {"fits": fits, "plans": [*map(dataclasses.asdict, plans)]})
        if (seeds := len(self._run.seeds())) > 1:
            summed = ("epsilon", "delta", "total_epsilon", "total_delta")
            spent["all_seeds"] = {"seeds": seeds} | {key: seeds * spent[key] for key in summed}
        if behind := [each and Guarantee(**each) for each in new.get("backbones", ())]:
            whole = composed([guarantee_of(spent, spent), *behind])
            spent["with_backbones"] = whole and whole.model_dump()
        return spent
