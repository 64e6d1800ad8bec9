"""The commands that use a trained model, and leave its run alone: `load`, `eval` and `predict`."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from trl_unlearn.api.checks import check_agent_options
from trl_unlearn.configs.common import RunConfig
from trl_unlearn.configs.loading import Overrides
from trl_unlearn.core.errors import UserError
from trl_unlearn.core.precision import usual_defaults
from trl_unlearn.core.table_source import TableSource
from trl_unlearn.methods.base import EvalOptions, StoredRun
from trl_unlearn.methods.lookup import load_run, method_of
from trl_unlearn.methods.user_objects import UserObjects
from trl_unlearn.store.opening import only_seed, open_run


@usual_defaults()
def load(run: str | os.PathLike[str], *, network: Any = None, device: str = "cpu") -> Any:
    """Load a run's or an export's `Agent`, `RewardModel` or `BayesModel`.

    Only a model that holds people's rows, as a gate does, needs the run's `private/`.
    Pass `network` again if the run was given one that cannot be imported.
    """
    return load_run(run, UserObjects(network=network), device)


@usual_defaults()
def evaluate(
    run: str | os.PathLike[str],
    *overrides: Overrides,
    episodes: int = 100,
    seed: int = 0,
    device: str = "cpu",
    env: Any = None,
    network: Any = None,
    mentor: Any = None,
    data: Any = None,
    column_names: Sequence[str] | None = None,
    gif: str | os.PathLike[str] | None = None,
    sample: bool = False,
) -> dict[str, Any]:
    """Score a run's model. An agent plays greedily, on episodes that it has not seen.

    `seed` chooses the episodes. The result has the mean `return`, and under `runs` each training
    seed's own figures. An agent with a mentor plays under its gate, and asks.
    Nothing is written but `gif`, a file that shows the first seed's first episode.
    `env`, or `overrides` of the keys under `env`, give it another environment. With `sample`, a
    `bc` or `iql` agent draws its actions from its probabilities.

    With `data`, an agent's return is estimated from those logged episodes, and `overrides` may say
    how to read them. The result has the file's own `logged_return`, and `estimate`, `low` and
    `high`, which are None with a `reason` where the log cannot support them. A run with no
    environment uses any people that it held out.

    A reward or Bayesian model is scored on the rows in `data`, or else on the run's held-out ones.
    `data` and `column_names` are as `file` and `column_names` of `predict`.
    """
    folder, config = open_run(run, {"device": device})
    method = method_of(config)
    plays = gif is not None or env is not None
    check_agent_options(
        config, method.plays_episodes, plays, bool(sample or overrides), data is not None, gif
    )
    table = None if data is None else _table(config, data, "data", column_names).with_split("test")
    gif_path = None if gif is None else Path(gif).expanduser()
    stored = StoredRun(folder, config, UserObjects(env=env, network=network, mentor=mentor))
    return method.evaluate(stored, EvalOptions(episodes, seed, table, gif_path, sample, overrides))


@usual_defaults()
def predict(
    run: str | os.PathLike[str],
    file: Any,
    *,
    column_names: Sequence[str] | None = None,
    device: str = "cpu",
    network: Any = None,
) -> dict[str, list[Any]]:
    """Return a reward, a prediction or an agent's `action` for each row of `file`, by column.

    `file` is whatever `data.path` takes, or a pandas table, an Arrow table or a `datasets.Dataset`.
    `column_names` names the columns of a file without a header, if they are not those of training.

    The column is `reward` or, for a file of pairs, one for each side, such as `chosen_reward`.
    A Bayesian model gives `mean`, `std` and any `class`. A gate may make an `action` "ask".
    """
    columns: dict[str, list[Any]] = {}
    for chunk in predict_in_chunks(run, file, column_names, device, network):
        for name, values in chunk.items():
            columns.setdefault(name, []).extend(values)
    return columns


def predict_in_chunks(
    run: str | os.PathLike[str],
    file: Any,
    column_names: Sequence[str] | None,
    device: str,
    network: Any = None,
) -> Iterator[Mapping[str, list[Any]]]:
    """Yield the result of `predict`, some rows at a time."""
    folder, config = open_run(run, {"device": device})
    stored = StoredRun(only_seed(folder, config), config, UserObjects(network=network))
    table = _table(config, file, "file", column_names).with_split(None)
    result = method_of(config).predict(stored, table)
    yield from [result] if isinstance(result, Mapping) else result


def _table(
    config: RunConfig, given: Any, argument: str, column_names: Sequence[str] | None
) -> TableSource:
    source = config.table(given, argument)
    if column_names is None:
        return source
    if isinstance(column_names, str) or not len(column_names):
        raise UserError(f"column_names should be a list of names, not {column_names!r:.60}")
    return replace(source, format=replace(source.format, column_names=[*map(str, column_names)]))
