"""`eval --data` for an agent: its return, estimated from logged episodes."""

import statistics
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from trl_unlearn.agents.masking import logits_of
from trl_unlearn.configs.common import RunConfig
from trl_unlearn.configs.from_log import LoggedDataSection
from trl_unlearn.configs.loading import Overrides, load_config
from trl_unlearn.core.codecs import Codecs
from trl_unlearn.core.errors import UserError
from trl_unlearn.core.log import Log
from trl_unlearn.core.state import State
from trl_unlearn.core.table_source import TableSource
from trl_unlearn.data.log_schema import COLUMNS, LogSchema, learn_schema
from trl_unlearn.data.logs import read_log
from trl_unlearn.data.mask_columns import warn_of_other_masks
from trl_unlearn.data.named_log import NamedLog
from trl_unlearn.data.named_reader import Expected
from trl_unlearn.data.placeholders import PlaceholderCheck
from trl_unlearn.data.unseen_logs import unseen_transitions
from trl_unlearn.estimation.estimator import ReturnEstimator, require_estimable
from trl_unlearn.methods.base import StoredRun
from trl_unlearn.methods.rl.stored import Acts, stored_policy
from trl_unlearn.training.devices import using_threads

TITLES = {
    "fitted_q": "fitted Q evaluation",
    "importance_sampling": "weighted importance sampling",
    "doubly_robust": "doubly robust",
}
HEADLINE = "estimate", "low", "high"
DIAGNOSTICS = "overlap", "effective_people", "agreement"
CONFOUNDING = (
    "This assumes that the features hold all that the log's actions were chosen by, and all of a "
    "person's past that matters. If they do not, it can be wrong by any amount."
)


def reading_keys(config: RunConfig, overrides: Sequence[Overrides]) -> LoggedDataSection:
    """Return the keys by which the run read its own log, if it had one, with any overrides."""
    data = config.value_of("data")
    own = data.model_dump(exclude={"path", "added", "test_path", "test_share"}) if data else {}
    plain: Any = load_config({"method": "logged", "data": own | {"path": "FILE"}})
    changed: Any = load_config(plain.model_dump(), *overrides) if overrides else plain
    unread = ("path", "test_path", "test_share", "history")
    is_reading = all(getattr(plain.data, key) == getattr(changed.data, key) for key in unread)
    if not is_reading or changed.model_copy(update={"data": plain.data}) != plain:
        raise UserError(
            "an estimate from --data plays no episodes, and takes only the keys that say how to "
            "read the file, such as data.columns.reward"
        )
    section: LoggedDataSection = changed.data
    return section


def read_episodes(file: TableSource, data: LoggedDataSection, model: State) -> Log:
    """Read a file's steps in the spaces of a model."""
    codecs, keys = Codecs.from_description(model["spaces"]), replace(data.keys, is_estimated=bool)
    names = file.format.column_names or data.column_names
    file = replace(file, format=replace(data.table(file).format, column_names=names))
    schema, like = LogSchema(**model[COLUMNS]) if COLUMNS in model else None, None
    if schema:
        fixed = [*map(str, schema.actions)] if schema.has_fixed_actions else None
        like = Expected(None, schema.encoder.kinds, schema.literal, fixed, schema.styles)
        keys = replace(keys, is_continuous=bool(schema.entries))
    log = read_log(
        file,
        user_column=data.user_column,
        user_filter=bool,
        codecs=None if schema else codecs,
        keys=keys,
        like=like,
        lost_rewards=data.lost_rewards,
        check=PlaceholderCheck("data.lost_rewards={}", bool),
    )
    if not isinstance(log, NamedLog):
        return log
    if schema:
        warn_of_other_masks(file, bool(log.mask_size), codecs.observations)
    if schema and len(log.entries) != len(schema.entries):
        raise UserError(f"{file} needs the {len(schema.entries)} action columns of the run's log")
    return unseen_transitions(file, log, schema or learn_schema([log], keys.history), codecs)


def estimate_agent(
    method: Acts,
    run: StoredRun[Any],
    episodes: Callable[[State], Log],
    samples: bool,
    trained_on: Collection[str] = (),
) -> State:
    """Estimate each seed's return on the `episodes` for its model, and their mean."""
    runs, estimator, shared = list[State](), None, 0
    for seed in run.seeds():
        if "gate" in (model := seed.model()):
            raise UserError(
                "an agent that asks a mentor is scored in its environment, not on a file"
            )
        policy, codecs = stored_policy(method, model, run.user_objects, run.device)
        if samples:
            logits_of(policy)
        with using_threads(run.config.threads):
            if estimator is None:
                require_estimable(codecs)
                estimator = ReturnEstimator(log := episodes(model), codecs, method.is_stationary)
                shared = len(set(log.users).intersection(trained_on)) if log.is_named else 0
            found = estimator.estimate(policy, samples)
        runs.append({"seed": seed.config.seed} | found)
    result = {name: value for name, value in runs[0].items() if name != "seed"}
    if len(runs) > 1:
        del result["estimators"], result["estimator"]
        result |= {name: _mean([each[name] for each in runs]) for name in (*HEADLINE, *DIAGNOSTICS)}
        result["reason"] = next(filter(None, (each["reason"] for each in runs)), None)
    return result | {"people_in_training": shared, "runs": runs}


def _mean(values: list[float | None]) -> float | None:
    return None if None in values else statistics.fmean(each or 0.0 for each in values)


def _shown(figures: Mapping[str, Any]) -> str:
    if figures["estimate"] is None:
        return f"not known, since {figures['reason']}"
    if figures["low"] is None:
        return f"roughly {figures['estimate']:.4g}, with no interval, since {figures['reason']}"
    return f"{figures['estimate']:.4g} (95% interval {figures['low']:.4g} to {figures['high']:.4g})"


def estimate_report(result: Mapping[str, Any]) -> Iterator[str]:
    own = {"estimate": result["logged_return"], "reason": "it is one person's"}
    own |= {"low": result["logged_low"], "high": result["logged_high"]}
    size = f"{result['episodes']:,} episodes of {result['people']:,} people"
    yield f"the log's own return: {_shown(own)}, over {size}"
    for each in result["runs"]:
        yield f"seed {each['seed']}: estimated return {_shown(each)}"
        for name, figures in each["estimators"].items():
            mark = " (the headline)" * (name == each["estimator"])
            yield f"  {TITLES[name]}{mark}: {_shown(figures)}"
        yield (
            f"  overlap {each['overlap']:.0%}, agreement with the logged actions "
            f"{each['agreement']:.0%}, effective sample size {each['effective_people']:,.0f} "
            f"people under {each['propensities']} propensities"
        )
    if len(result["runs"]) > 1:
        yield f"mean estimated return {_shown(result)}"
    if shared := result["people_in_training"]:
        yield f"The agent learned from {shared:,} of these people, so the estimate may flatter it."
    yield CONFOUNDING
