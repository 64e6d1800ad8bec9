"""Builds the job that a Bayesian config describes."""

import functools
import hashlib
import logging
import math
from collections.abc import Callable, Sequence

import numpy as np

from trl_unlearn.bayes.job import BayesJob
from trl_unlearn.bayes.learner import PosteriorLearner
from trl_unlearn.bayes.models import Fitted, Model
from trl_unlearn.bayes.pictures import is_planar, side_by_side
from trl_unlearn.bayes.tuning import FrameLearner
from trl_unlearn.bayes.unlearning import Unlearned, Unlearner
from trl_unlearn.configs.bayes import BayesConfig
from trl_unlearn.core.errors import UserError
from trl_unlearn.core.interfaces import Metrics, Phase
from trl_unlearn.core.people import UserFilter
from trl_unlearn.core.state import State, load_state
from trl_unlearn.core.table import Table, distinct
from trl_unlearn.data.ids import check_files, require_ids_in_both_or_neither
from trl_unlearn.data.learning_codes import looks_like_classes, require_known_labels
from trl_unlearn.methods.base import Context
from trl_unlearn.methods.bayes.data import RowReader, filtered, kinds_of, labelled, stored_splits
from trl_unlearn.methods.bayes.specs import plan
from trl_unlearn.ops.outliers import KEEP_THEM
from trl_unlearn.store.run_folder import RunFolder
from trl_unlearn.training.phase import Preparation
from trl_unlearn.training.runner import Setup
from trl_unlearn.training.trainer import Schedule

logger = logging.getLogger(__name__)

SCORED_ROWS = 2048


def build_bayes(context: Context[BayesConfig]) -> Setup:
    config, device, resumed = context.config, context.device, context.folder
    source = RowReader(config, device, resumed)
    plans = [
        plan(config.model_copy(update={"seed": seed}), context.user_objects, device)
        for seed in context.seeds
    ]
    is_started = resumed is not None and resumed.checkpoint.exists()
    if resumed and is_started and config.unlearning.keep_rows:
        read = stored_splits(config, resumed)
    else:
        read = _read_splits(config, source, context.user_filter, is_new=not is_started)
    rows = hashlib.blake2b(read["train"].prints.tobytes(), digest_size=16).hexdigest()
    if resumed and is_started:
        began_on = load_state(resumed.checkpoint, tensors=False)["job"].get("rows", rows)
        if began_on != rows:
            raise UserError(f"{config.data.path} has changed since {resumed.path} began on it")
    phase, embedded = source.embedding(read)

    @functools.cache
    def prepared() -> tuple[dict[str, Table], Table, list[PosteriorLearner]]:
        """Return the splits as features, the rows to fit, and a new run's learners."""
        splits = embedded()
        table = labelled(splits["train"])
        new = [
            PosteriorLearner(table, *FrameLearner(each.spec, table).frame(), each.settings)
            for each in (() if is_started else plans)
        ]
        if new:
            _tell_of_the_data(config, splits, new[0].fitted.model)
        return splits, table, new

    def embedding(folders: Sequence[RunFolder]) -> Phase:
        assert phase is not None
        for folder in folders:
            source.store_backbone(folder)
        return phase

    def start(folders: Sequence[RunFolder]) -> BayesJob:
        splits, table, new = prepared()
        for folder in folders:
            source.store(splits, folder)
            source.store_backbone(folder)
        members = [
            _resumed(folder, table, plans[at]) if folder.checkpoint.exists() else new[at]
            for at, folder in enumerate(folders)
        ]
        return BayesJob(members, config.updates, measurer(splits), count_rows(splits), rows)

    if phase is None:
        prepared()  # So that a fault in the rows shows before any file is written.
    preparation = Preparation(embedding) if phase else None
    schedule = bayes_schedule(config)
    return Setup(start, schedule, "posterior", libraries(config), preparation=preparation)


def _resumed(folder: RunFolder, table: Table, how: Unlearner) -> PosteriorLearner | Unlearned:
    state = load_state(folder.checkpoint)["job"]
    old = Fitted.from_state(state["fitted"], how.spec.make_network, how.spec.device)
    if "fit" not in state:  # It was killed between its last checkpoint and its summary.
        return Unlearned(old, "none", 0)
    frame, posterior = old.model.frame, old.model.posterior
    return PosteriorLearner(table, frame, old.tuning_visits, how.settings, posterior, state["fit"])


def bayes_schedule(config: BayesConfig) -> Schedule:
    usual = max(1, config.updates // 10) if config.model.posterior == "flow" else 5
    return Schedule(
        steps=config.updates,
        log_every=config.log.every,
        eval_every=usual if config.eval.every is None else config.eval.every,
        **config.checkpoint.for_schedule,
        is_timed=False,  # A fit that has converged skips its other steps.
    )


def libraries(config: BayesConfig) -> tuple[str, ...]:
    return ("pyro-ppl", *["transformers"] * bool(config.reward.backbone))


def _read_splits(
    config: BayesConfig, source: RowReader, user_filter: UserFilter, is_new: bool
) -> dict[str, Table]:
    train = source.split("train", is_new=is_new)
    assert train is not None
    test = source.split("test", kinds_of(train), is_new=is_new)
    if is_new:
        _check_ids(config, train, test, user_filter)
    splits = {"train": filtered(train, user_filter)}
    if not splits["train"].has_target.any():
        raise UserError("there is no row with a target to train on")
    if test is not None:
        splits["test"] = filtered(test, user_filter, is_test=True)
        task, targets = config.model.task, labelled(splits["train"]).target
        has_classes = task == "classification" or (task == "auto" and looks_like_classes(targets))
        if is_new and has_classes and config.data.test_path:
            # Those who are kept out count, so that this goes through whenever a deletion would.
            known = distinct(train.target)[0]
            require_known_labels(config.data.test_path, splits["test"].target, known)
    return splits


def _check_ids(
    config: BayesConfig, train: Table, test: Table | None, user_filter: UserFilter
) -> None:
    """Check the ids of both files against each other, and against those who are kept out."""
    data = config.data
    people = {(name := str(data.path or "the generated data")): set(train.users)}
    if test is not None:
        require_ids_in_both_or_neither(name, data.test_path, (train.is_named, test.is_named))
        if test.is_named:
            people[str(data.test_path or "its held-out rows")] = set(test.users)
    check_files(people, user_filter, train.is_named or data.path is None, data.user_column)


def _tell_of_the_data(config: BayesConfig, splits: dict[str, Table], model: Model) -> None:
    if config.data.path is None:
        logger.warning("there is no data.path, so the model trains on generated rows")
    elif not splits["train"].is_named and config.data.user_column is not None:
        logger.warning(
            "%s has no column %r, so each row is a person, whom `forget --by-row` takes by its "
            "number from 0",
            config.data.path,
            config.data.user_column,
        )
    for name, counts in count_rows(splits).items():
        if missing := counts.get("without_target"):
            logger.warning("%s rows without a target are left out: %d", name, missing)
    for remark in model.frame.encoder.remarks:
        logger.warning("%s", remark)
    encoder, train = model.frame.encoder, splits["train"]
    for remark in (*encoder.outliers(train), *encoder.outliers(train, in_target=True)):
        logger.warning("%s. %s", remark, KEEP_THEM)
    if "test" in splits and len(test := labelled(splits["test"])):
        for remark in (*encoder.outliers(test), *encoder.novelties(test)):
            logger.warning("%s", remark)


def count_rows(splits: dict[str, Table]) -> State:
    counts = {}
    for name, table in splits.items():
        missing = len(table) - int(table.has_target.sum())
        counts[name] = {"rows": len(table), "users": len(set(table.users))}
        counts[name] |= {"without_target": missing} if missing else {}
    return counts


def measurer(splits: dict[str, Table]) -> Callable[[Model, bool], Metrics]:
    """Return a function that scores a model on the splits. A ledger of hashes is skipped."""

    def measure(model: Model, is_last: bool) -> Metrics:
        metrics = Metrics()
        for name, table in scored.items():
            metrics.scalars |= {f"{name}/{key}": each for key, each in model.scores(table).items()}
        if is_last and "train" in scored and is_planar(model):
            picture = side_by_side({"predictions": model}, scored["train"])
            metrics.images["eval/predictions"] = picture
        return metrics

    scored = {
        "train" if name == "train" else "eval": labelled(table)
        for name, table in splits.items()
        if table.columns and table.has_target.any()
    }
    if "train" in scored:
        rows = len(scored["train"])
        scored["train"] = scored["train"].take(np.arange(rows) % math.ceil(rows / SCORED_ROWS) == 0)
    return measure
