"""Plans and carries out a deletion in one run, by unlearning, erasing or retraining."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from trl_unlearn.core.errors import UserError
from trl_unlearn.core.spellings import listed
from trl_unlearn.methods.base import ErasesRows, Erasure, KeepsItsModel, StoredRun, Unlearns
from trl_unlearn.methods.lookup import method_of
from trl_unlearn.store import lineage, receipts
from trl_unlearn.store.descendants import descendants
from trl_unlearn.store.export_records import exports_to_recall
from trl_unlearn.store.opening import require_as_checkpointed, seed_folders
from trl_unlearn.store.run_folder import RunFolder
from trl_unlearn.training.devices import select_device
from trl_unlearn.unlearning.budget import guarantee_for_each
from trl_unlearn.unlearning.by_method import Unlearning
from trl_unlearn.unlearning.erasing import Erasing
from trl_unlearn.unlearning.request import DeletionRequest
from trl_unlearn.unlearning.retraining import Retraining
from trl_unlearn.unlearning.subjects import resolve_request


class Deletion:
    """A planned deletion from a run that the caller has locked. Only `carry_out` changes the run.

    `asked` are the request's users, `users` those not yet forgotten, and `unknown` those whom the
    run has never seen. `price` describes the cost of retraining, if that is needed.
    """

    def __init__(self, run: StoredRun[Any], request: DeletionRequest, cleanup: ExitStack) -> None:
        folder, config = run.folder, run.config
        run.user_objects.require_named_in(config)
        # Read these now, so that a damaged record fails before any work.
        descendants(folder)
        exports_to_recall(folder)
        receipts.all_exact(folder)
        self._run, self._request, self.asked = run, request, request.asked
        forgotten = folder.read_forgotten()
        method: object = method_of(config)
        if isinstance(method, ErasesRows):
            device = select_device(config, cleanup, request.device)
            self.asked, method = method.read_request(run, self.asked, request.erasure, device)
        elif request.erasure != Erasure():
            raise UserError("rows, method and lambda are for Bayesian runs; others take --retrain")
        by_row = request.by_row if request.asked else None
        self._details = resolve_request(run, self.asked, by_row, request.exact_spelling)
        self.users = frozenset(user for user in self.asked if user not in forgotten)
        is_outdated = bool(lineage.outdated_by(folder))
        self._is_renewed = request.retrain and is_outdated
        # People who were erased with the model kept may be asked for again, with a new fit.
        erased = (user for each in receipts.since_last_fit(folder) for user in each["users"])
        self._is_refitted = request.retrain and not forgotten.hashes_of(self.asked).isdisjoint(
            erased
        )

        self._method: Unlearning | Erasing | Retraining | None = None
        self.price, self.unknown = "", frozenset[str]()
        if not (self.users or self._is_renewed or self._is_refitted):
            for seed in run.seeds():
                require_as_checkpointed(seed.folder, seed.config)
            return
        # A private model is fitted with secret noise, and Retraining accounts for another fit.
        is_private = config.value_of("privacy.epsilon") is not None
        if isinstance(method, Unlearns) and not self._is_renewed and not is_private:
            self._method = Unlearning(run, method, request, cleanup)
        elif (
            isinstance(method, KeepsItsModel)
            and not request.retrain
            and (guarantee := guarantee_for_each(run))
        ):
            self._method = Erasing(run, method, guarantee)
        else:
            self._method = Retraining(run, request)
            is_cheap = config.value_of("refits_cheaply") and not is_outdated
            self.price = "" if is_cheap else self._method.cost()
        self.unknown = self.users - set(config.exclude_users) - self._method.knows(self.users)

    @property
    def keeps_the_model(self) -> bool:
        return isinstance(self._method, Erasing) and bool(self.users - self.unknown)

    def carry_out(self, outside: Sequence[str] = ()) -> dict[str, Any]:
        """Forget the people whom the run knows, and return the operator's copy of the receipt.

        `outside` is what else the receipt lists as not reached.
        """
        folder, users = self._run.folder, self.users - self.unknown
        counts = {"forgotten": len(users), "already_forgotten": len(self.asked - self.users)}
        if self._method is None or not (users or self._is_renewed or self._is_refitted):
            hashes = folder.read_forgotten().hashes_of(self.asked)
            return receipts.earlier_receipt(folder, hashes) | counts
        outside = [*self._details.outside, *_inner_runs(self._run), *outside]
        details = self._details._replace(
            reference=self._request.reference, people=len(users), outside=outside
        )
        receipt = self._method.without(users, details)
        return (
            receipt | counts | {"was_out_of_date": self._is_renewed, "refitted": self._is_refitted}
        )


def _inner_runs(run: StoredRun[Any]) -> list[str]:
    """Name the other runs that were trained or copied into this one's folder."""
    folder, seeds = run.folder, seed_folders(run.folder, run.config)
    inner = (RunFolder(path.parent) for path in sorted(folder.path.rglob("config.yaml")))
    return [
        f"{each.path.relative_to(folder.path)}, another run inside this folder: forget there too"
        for each in inner
        if each not in (folder, *seeds) and each.private.is_dir()
    ]


def require_known(place: object, unknown: frozenset[str]) -> None:
    if unknown:
        raise UserError(f"{place} has no {listed(unknown)}; nothing has changed")
