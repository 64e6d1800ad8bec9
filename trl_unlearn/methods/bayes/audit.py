"""Compares a Bayesian run with retraining."""

import logging
import math
import shlex
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np
import torch

from trl_unlearn.bayes.models import Fitted, Model
from trl_unlearn.bayes.pictures import is_planar, side_by_side
from trl_unlearn.bayes.removal import CollapseError
from trl_unlearn.bayes.thresholds import TOLERATED
from trl_unlearn.bayes.unlearning import Unlearner
from trl_unlearn.configs.bayes import BayesConfig
from trl_unlearn.core.errors import UserError
from trl_unlearn.core.interfaces import Metrics
from trl_unlearn.core.people import Forgotten, all_but
from trl_unlearn.core.seeding import derive_seed, generator
from trl_unlearn.core.state import State
from trl_unlearn.core.table import Table, find, sample_of
from trl_unlearn.core.table_source import TableSource
from trl_unlearn.core.text import printable, table_lines
from trl_unlearn.data.table_files import is_at_hand
from trl_unlearn.methods.base import AuditOptions, Finding, StoredRun
from trl_unlearn.methods.bayes.data import RowReader, filtered, labelled, stored_splits
from trl_unlearn.methods.bayes.request import model_kinds, rows_behind, with_its_task
from trl_unlearn.methods.bayes.specs import plan
from trl_unlearn.methods.bayes.unlearn import read_fitted
from trl_unlearn.store.events import EventLog
from trl_unlearn.store.opening import require_as_checkpointed
from trl_unlearn.store.run_folder import RunFolder
from trl_unlearn.training.devices import select_device

logger = logging.getLogger(__name__)

COMPARED_ROWS = 20_000
# A mean KL below this is rounding.
NEGLIGIBLE = 1e-9


class Case(NamedTuple):
    """The rows that an audit compares on. In a rehearsal, the erased ones are still in the run."""

    everyone: Table
    erased: Table
    remaining: Table
    is_rehearsal: bool


def audit_bayes(run: StoredRun[BayesConfig], options: AuditOptions) -> tuple[State, Finding]:
    """Measure how far each seed's model is from one that is trained without the erased rows."""
    run.user_objects.require_named_in(run.config)
    seeds, forgotten, runs = run.seeds(), run.folder.read_forgotten(), []
    with ExitStack() as cleanup:
        device = select_device(run.config, cleanup)
        seeds[0].folder.require_finished()
        case = _case(seeds[0], forgotten, device, options.data)
        for own, config in ((seed.folder, seed.config) for seed in seeds):
            require_as_checkpointed(own, config)
            own.require_finished()
            unlearner = plan(with_its_task(config, own), run.user_objects, device)
            fitted = read_fitted(own, unlearner)
            figures, models = _compare(unlearner, fitted, case, config.unlearning.keep_rows)
            if not case.is_rehearsal:  # It was fitted to people whom the folder has forgotten.
                del models["full"]
            picture = _draw(own, forgotten, models, case.remaining)
            runs.append({"seed": config.seed} | figures | {"picture": picture})
    result = {
        "rehearsal": case.is_rehearsal,
        "erased_rows": len(case.erased),
        "remaining_rows": len(case.remaining),
        "refuted": any(each["refuted"] for each in runs),
        "runs": runs,
    }
    return result, _finding(result)


def _case(
    seed: StoredRun[BayesConfig],
    forgotten: Forgotten,
    device: torch.device,
    data: TableSource | None,
) -> Case:
    """Find the rows to audit on. Those of forgotten people can come only from a file."""
    folder, config = seed.folder, seed.config
    stored = labelled(stored_splits(config, folder)["train"])
    source, path, filed = RowReader(config, device, folder), config.data.path, None
    if data is not None:
        filed = source.read(data, model_kinds(folder))
    elif (forgotten.hashes or not stored.columns) and (
        path is None or is_at_hand(config.table(path))
    ):
        filed = source.split("train", model_kinds(folder))
    if filed is not None:
        filed = labelled(filtered(filed, all_but(config.exclude_users, Forgotten())))
        # Without ids, a row's number means the same only while the file is as it was.
        is_erased = filed.owned_by(forgotten.__contains__)
        others = np.flatnonzero(~is_erased)
        places = find(stored.prints, filed.prints[others])
        if is_erased.any() and (places >= 0).all():
            is_used = is_erased | np.isin(np.arange(len(filed)), others[places])
            everyone, is_erased = source.ready(filed.take(is_used)), is_erased[is_used]
            # A backbone rounds differently on each device, so texts keep their stored features.
            remaining = stored if stored.columns else everyone.take(~is_erased)
            return Case(everyone, everyone.take(is_erased), remaining, False)
    if forgotten.hashes:
        logger.warning(
            "the training file as it was is not at hand (--data), so this is a rehearsal"
        )
    if not stored.columns:
        if filed is None:
            raise UserError("this run keeps no rows: give the training file with --data FILE")
        stored = source.ready(rows_behind(stored, filed))
    people = sorted(set(stored.users))
    if len(people) < 2:
        raise UserError("a rehearsal needs at least two people")
    shuffled = generator(0, "rehearsal").permutation(people).tolist()
    chosen = set(shuffled[: max(1, len(people) // 10)])
    is_erased = stored.owned_by(chosen.__contains__)
    return Case(stored, stored.take(is_erased), stored.take(~is_erased), True)


def _compare(
    unlearner: Unlearner, fitted: Fitted, case: Case, keeps_rows: bool
) -> tuple[dict[str, Any], dict[str, Model]]:
    if case.is_rehearsal:
        full, at_hand = fitted.model, case.remaining if keeps_rows else None
        try:
            fitted = unlearner.without(fitted, case.erased, at_hand).fitted
        except CollapseError as error:
            raise UserError(f"in the rehearsal, {error}") from error
    else:
        full = unlearner.train(case.everyone).model
    other = unlearner.with_seed(derive_seed(unlearner.settings.seed, "second retraining"))
    retrained = unlearner.train(case.remaining).model
    models = {
        "unlearned": fitted.model,
        "nothing": full,
        "noise_floor": other.train(case.remaining).model,
    }
    if fitted.kept:
        models["kept_settings"] = unlearner.train(case.remaining, fitted.model.frame).model
    kl: dict[str, dict[str, float]] = {name: {} for name in models}
    for where, rows in (("erased", case.erased), ("remaining", case.remaining)):
        some = sample_of(rows, COMPARED_ROWS, 0)
        for name, model in models.items():
            kl[name][where] = model.divergence_from(retrained, some)
    is_exact = fitted.is_refit and not fitted.all_kept
    refuted = any(
        found > NEGLIGIBLE + (0 if is_exact else _allowed({name: kl[name][where] for name in kl}))
        for where, found in kl["unlearned"].items()
    )
    result = {"guarantee": "exact" if is_exact else "approximate", "kl": kl, "refuted": refuted}
    return result, {"full": full, "unlearned": fitted.model, "retrained": retrained}


def _allowed(kl: dict[str, float]) -> float:
    """Return the KL of doing nothing plus what no method could remove. Roots add like distances."""
    floor = max(kl["noise_floor"], kl.get("kept_settings", 0))
    return (math.sqrt(TOLERATED * kl["nothing"]) + math.sqrt(floor)) ** 2


def _draw(
    folder: RunFolder, forgotten: Forgotten, models: dict[str, Model], rows: Table
) -> str | None:
    """Write the picture under `private/`, where the next `forget` removes it."""
    if not all(map(is_planar, models.values())):
        return None
    metrics = Metrics(images={"audit/predictions": side_by_side(models, rows)})
    try:
        with folder.locked():
            if folder.read_forgotten().hashes != forgotten.hashes:
                raise UserError("someone was forgotten meanwhile")
            folder.audit.mkdir(exist_ok=True)
            EventLog(folder.audit, {}).write(0, metrics)
    except (OSError, UserError) as error:
        logger.warning("the picture was not written: %s", error)
        return None
    return str(folder.audit)


def _finding(result: Mapping[str, Any]) -> Finding:
    if result["rehearsal"]:
        return Finding(
            None, "Inconclusive. Without the training file as it was, it was only a rehearsal."
        )
    kls = [each["kl"]["unlearned"] for each in result["runs"]]
    done = "The model's predictions were compared with those of one trained without these people"
    # The divergence on the erased rows would tell of them.
    gap = f"a KL divergence of {max(0, *(kl['remaining'] for kl in kls)):.1g}, where 0 is identical"
    if result["refuted"]:
        return Finding(
            False, f"FAILED. {done}, and are further from them than the receipt allows: {gap}."
        )
    if all(value <= NEGLIGIBLE for kl in kls for value in kl.values()):
        return Finding(True, f"Passed. {done}. They are the same but for rounding error ({gap}).")
    return Finding(
        True, f"Passed. {done}. They differ ({gap}), but no more than before the deletion."
    )


def audit_report(result: Mapping[str, Any]) -> Iterator[str]:
    if result["rehearsal"]:
        yield "A rehearsal: a copy of the model forgot a tenth of the people."
    names = {
        "unlearned": "unlearned",
        "nothing": "doing nothing",
        "noise_floor": "a second retraining",
        "kept_settings": "a refit with what was kept",
    }
    erased, remaining = (f"{result[f'{name}_rows']:,} {name}" for name in ("erased", "remaining"))
    for each in result["runs"]:
        cells = {
            f"  {names[name]}": f"{kl['erased']:<{len(erased)}.2e}  {kl['remaining']:.2e}"
            for name, kl in each["kl"].items()
        }
        yield from table_lines(
            {f"seed {each['seed']}: mean KL from retraining": f"{erased}  {remaining}"} | cells
        )
        if each["guarantee"] == "exact":
            yield "It DIFFERS from retraining." if each["refuted"] else "It equals retraining."
        else:
            verdict = "WORSE" if each["refuted"] else "no worse"
            yield f"Allowing for how retrainings differ, it is {verdict} than doing nothing."
        if each["picture"]:
            yield f"Picture: tensorboard --logdir {printable(shlex.quote(each['picture']))}"
