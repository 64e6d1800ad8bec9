"""The `export` command: writes a model and its card for use elsewhere."""

import json
import logging
import os
import secrets
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from trl_unlearn.api.checks import export_format
from trl_unlearn.configs.common import RunConfig
from trl_unlearn.core.errors import RunError, UserError
from trl_unlearn.core.files import replacing
from trl_unlearn.core.format_1.privacy import public_model, public_summary
from trl_unlearn.core.guarantees import Guarantee, composed, guarantee_of
from trl_unlearn.core.precision import usual_defaults
from trl_unlearn.core.state import State
from trl_unlearn.core.stored import seal_folder, write_json
from trl_unlearn.core.table_source import FROM_PYTHON
from trl_unlearn.core.version import VERSION
from trl_unlearn.exporting.cards import History, model_card
from trl_unlearn.exporting.writing import ExportTarget
from trl_unlearn.methods.base import Method, StoredRun
from trl_unlearn.methods.lookup import method_of
from trl_unlearn.methods.user_objects import UserObjects
from trl_unlearn.store import lineage
from trl_unlearn.store.export_records import MANIFEST, OvertakenError, before_any_receipt, recording
from trl_unlearn.store.opening import only_seed, open_run, parent_run, read_model
from trl_unlearn.store.origins import BACKBONE, Origin, hints_to, name_on_a_hub
from trl_unlearn.store.receipts import all_exact, privacy_total, read_receipt, receipt_files
from trl_unlearn.store.run_folder import RunFolder, enclosing

logger = logging.getLogger(__name__)

# An export that a deletion overtakes begins again, with the new model.
ATTEMPTS = 3


@usual_defaults()
def export(
    run: str | os.PathLike[str],
    *,
    out: str | os.PathLike[str] | None = None,
    format: str = "pt2",
    network: Any = None,
    with_personal_data: bool = False,
) -> Path:
    """Export a run's model, with a card in README.md, and return the folder.

    `out` is a new folder outside any run, by default the run's with `-export` added. The model is a
    `torch.export` program or an ONNX file, and a text reward model is a stock one-label sequence
    classifier. A language model is merged or, in the format `adapter`, is its LoRA weights alone.
    The run records the export, so that a later deletion's receipt can recall it.
    A model that cannot work without people's rows is exported only `with_personal_data`.
    Pass `network` again if the run was given one that cannot be imported.
    """
    format = export_format(format)
    target = None if out is None else Path(out).expanduser()
    for _ in range(ATTEMPTS):
        try:
            stored = StoredRun(*open_run(run, {"device": "cpu"}), UserObjects(network=network))
            return _export(stored, target, format, with_personal_data)
        except OvertakenError:
            continue
        except PermissionError as error:
            raise UserError(
                f"cannot read {error.filename}, and so cannot record this export: export as "
                "someone who may write to the run"
            ) from error
    raise UserError(f"{run} keeps being changed by another process: export it once that is done")


def _export(run: StoredRun[Any], out: Path | None, format: str, with_personal_data: bool) -> Path:
    folder, config = run.folder, run.config
    own = only_seed(folder, config)
    own.require_no_export()
    if format not in (formats := method_of(config).formats):
        raise UserError(f"a {config.method} run has no format {format}: use {' or '.join(formats)}")
    stored, whole = StoredRun(own, config, run.user_objects), parent_run(own) or own
    revision = lineage.revision_of(whole)  # First, so that any later deletion is noticed.
    model, method = public_model(stored.model()), method_of(config)
    about = method.describe(config, model)
    personal = [*dict(method.personal_parts(model)), *about.personal]
    history = _history(own, config, model)
    target = out or _default_place(folder)
    _require_free(target)
    if personal and not with_personal_data:
        raise UserError(
            f"an export of {own.path} would hold personal data, which the model cannot work "
            f"without: {'; '.join(personal)}. To export that, give --with-personal-data "
            "(with_personal_data=True in Python)"
        )
    origin = Origin(
        token=(token := secrets.token_hex(16)),
        hints=hints_to(whole, token),
        seed=None if whole == own else config.for_each_seed()[0].seed,
        revision=revision,
        privacy=list(history.privacy),
    )
    try:
        # The locks are let go after the folder has taken its place.
        with recording(own, target, token, revision) as date, ExitStack() as locks:
            target.parent.mkdir(parents=True, exist_ok=True)
            with replacing(target.resolve()) as staged:
                staged.mkdir()
                usage = method.export(stored, model, ExportTarget(staged, format, origin))
                if "privacy" in model:
                    account = json.dumps(_account(model["privacy"], history), indent=2)
                    (staged / "privacy.json").write_text(account + "\n")
                manifest = {"token": token, "date": date, "version": VERSION}
                write_json(staged / MANIFEST, manifest | {"has_personal_data": bool(personal)})
                seal_folder(staged)  # Before the card, which its owner may add to.
                card = model_card(model, about, history, usage, personal, date[:10], method.tags)
                (staged / "README.md").write_text(card, encoding="utf-8")
                locks.enter_context(before_any_receipt(own, whole, revision))
                if [link.key for link in lineage.outdated_by(whole)] != history.outdated:
                    raise OvertakenError
    except OSError as error:
        raise RunError(f"cannot write {target}: {error.strerror or error}") from error
    for warning in history.warnings:
        logger.warning("%s", warning)
    return target


def _require_free(target: Path) -> None:
    if target.suffix.lower()[1:] in Method.formats:
        raise UserError(f"{target} would be a folder: name one, and choose the file with --format")
    if around := enclosing(target):
        raise UserError(
            f"{target} is inside {around[-1].path}, which must hold no old model after a "
            "deletion: choose a folder outside every run and sweep"
        )
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise UserError(f"{target} exists and is not an empty folder: delete it, or choose another")


def _default_place(folder: RunFolder) -> Path:
    """Name a folder beside the whole run or sweep, as in `grid-run_3-seed_0-export`."""
    path = folder.path.resolve()
    top = around[-1].path if (around := enclosing(path)) else path
    return Path("-".join([str(top), *path.relative_to(top).parts, "export"]))


def _account(stated: State, history: History) -> State:
    """Add to a model's statement the totals over its fits and with its backbones."""
    account = stated | ({"refits": history.refits} if history.refits else {})
    if behind := history.privacy[1:]:
        whole = composed(history.privacy)
        account["backbones"] = [each and each.model_dump() for each in behind]
        account["with_backbones"] = whole and whole.model_dump()
    return account


def _paid_by(own: RunFolder, parents: Sequence[lineage.Parent]) -> Guarantee | None:
    """Return the guarantee of an agent's reward model, with its refits if its run is found."""
    copy = RunFolder(own.parent_copies / "reward.run")
    if not copy.model.exists():
        return None
    stated = public_model(read_model(copy, tensors=False)).get("privacy")
    run = next((run for link, run in parents if link.key == "reward.run"), None)
    return guarantee_of(stated, privacy_total(run) if run else None)


def _history(own: RunFolder, config: RunConfig, model: State) -> History:
    whole = parent_run(own) or own
    env = config.value_of("env.id")
    parents, backbone = lineage.find_parents(whole), lineage.backbone_of(whole, config)
    return History(
        public_summary(own.read_summary()),
        [read_receipt(path) for path in receipt_files(whole)],
        refits=privacy_total(whole),
        privacy=lineage.privacy_of(own, config, model),
        paid_by=_paid_by(own, parents),
        backbone=None if backbone else name_on_a_hub(config.value_of(BACKBONE)),
        is_exact=all_exact(whole),
        env=None if env == FROM_PYTHON else env,
        wrappers=[each.id for each in config.value_of("env.wrappers") or ()],
        built_from=[link.key for link, _ in parents],
        outdated=[link.key for link in lineage.outdated_by(whole)],
        not_found=[link.key for link, run in parents if not run and link.revision],
    )
