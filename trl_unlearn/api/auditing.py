"""The `audit` command: tests what a run claims of privacy or deletion."""

import logging
import os
from typing import Any

from trl_unlearn.api.exporting import export
from trl_unlearn.api.training import train
from trl_unlearn.configs.common import RunConfig
from trl_unlearn.core.errors import RunError, UserError
from trl_unlearn.core.precision import usual_defaults
from trl_unlearn.methods.base import Auditable, AuditOptions, StoredRun
from trl_unlearn.methods.lookup import method_of
from trl_unlearn.methods.user_objects import UserObjects
from trl_unlearn.store.export_records import iso_date
from trl_unlearn.store.opening import open_run
from trl_unlearn.store.run_folder import RunFolder
from trl_unlearn.unlearning.filing import file_audit, model_hashes

logger = logging.getLogger(__name__)

TRIAL_LIMITS = (100, 10**6)


@usual_defaults()
def audit(
    run: str | os.PathLike[str],
    *,
    trials: int | None = None,
    data: Any = None,
    env: Any = None,
    source: Any = None,
    network: Any = None,
    mentor: Any = None,
) -> dict[str, Any]:
    """Test what a run claims. `refuted` says whether the claim fails.

    A reward run gets an empirical lower bound on its epsilon. A sharded run is compared with
    retraining, and gets a membership test before and after some of its people are forgotten.
    An aligned run is compared with retraining or, if it is private, attacked as a reward run is.
    A Bayesian run is compared with retraining too, and `data` is its training file as it was.
    If the model is that of the last deletion, the finding is added to its `receipt`.
    """
    if trials is not None and not TRIAL_LIMITS[0] <= trials <= TRIAL_LIMITS[1]:
        raise UserError("trials should be from {:,} to {:,}".format(*TRIAL_LIMITS))
    folder, config = open_run(run)
    method, audited = require_auditable(folder, config), model_hashes(folder)
    options = AuditOptions(trials, None if data is None else config.table(data), train, export)
    stored = StoredRun(folder, config, UserObjects(env, source, network, mentor))
    result, (passed, finding) = method.audit(stored, options)
    entry, filed = {"date": iso_date(), "passed": passed, "finding": finding}, None
    try:
        filed = file_audit(folder, audited, entry)
    except (OSError, UserError) as error:
        logger.warning("the finding is not on the receipt: %s", error)
    return result | {"audit": entry, "receipt": filed and str(filed)}


def audit_deletion(folder: RunFolder, user_objects: UserObjects) -> dict[str, Any]:
    """Audit a run that has just forgotten someone, and return the entry for its receipt."""
    try:
        entry: dict[str, Any] = audit(folder.path, **vars(user_objects))["audit"]
    except (UserError, RunError) as error:
        return {"date": iso_date(), "passed": None, "finding": f"It could not be made: {error}."}
    return entry


def require_auditable(folder: RunFolder, config: RunConfig) -> Auditable:
    if not isinstance(method := method_of(config), Auditable):
        raise UserError(
            f"{folder.path} is not a reward model, a sharded or aligned agent or a Bayesian model, "
            "and has no claim to audit that one run could show"
        )
    return method
