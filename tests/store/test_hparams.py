import pytest
from forgetting_helpers import MARKED, settings_of
from helpers import TINY, stop_at, summary
from tensorboard.backend.event_processing import data_provider, plugin_event_multiplexer
from tensorboard.context import RequestContext
from tensorboard.plugins.base_plugin import TBContext
from tensorboard.plugins.hparams import (
    api_pb2,
    backend_context,
    get_experiment,
    list_session_groups,
)

import trl_unlearn
from trl_unlearn.configs.loading import load_config
from trl_unlearn.core.people import Forgotten
from trl_unlearn.store.hparams import public_settings
from trl_unlearn.store.sweep_folder import SweepFolder


def tab(folder):
    """What TensorBoard serves: its runs, the keys that differ, and the rows by name."""
    runs = plugin_event_multiplexer.EventMultiplexer().AddRunsFromDirectory(str(folder)).Reload()
    provider = data_provider.MultiplexerDataProvider(runs, str(folder))
    asked = RequestContext(), backend_context.Context(TBContext(data_provider=provider)), ""
    experiment = get_experiment.Handler(*asked, api_pb2.GetExperimentRequest()).run()
    request = api_pb2.ListSessionGroupsRequest(allowed_statuses=["STATUS_UNKNOWN"], slice_size=99)
    rows = list_session_groups.Handler(*asked, request).run().session_groups
    differing = {each.name for each in experiment.hparam_infos if each.differs}
    return set(runs.Runs()), differing, {row.name: row for row in rows}


def test_a_sweep_has_a_row_for_each_point_with_its_seeds_together(tmp_path):
    configs = [load_config(TINY, "seeds=[0,1]", {"lr": lr}) for lr in (0.01, 0.02)]
    SweepFolder(tmp_path / "sweep").create(["lr"], configs, Forgotten())
    for run in (tmp_path / "sweep").glob("run_*"):
        trl_unlearn.resume(run)  # As a worker does, without the wait for a process.
    trl_unlearn.forget(tmp_path / "sweep", "1", retrain=True)
    runs, differing, rows = tab(tmp_path / "sweep")
    assert runs == {f"run_{at}/{own}" for at in (0, 1) for own in ("seed_0", "seed_1", "mean")}
    assert differing == {"lr"}
    assert list(rows) == ["run_0/mean", "run_1/mean"]
    assert set(rows["run_1/mean"].hparams) == {"lr", "method"}
    assert rows["run_1/mean"].hparams["lr"].number_value == 0.02
    shown = {each.name.tag: each.value for each in rows["run_1/mean"].metric_values}
    assert shown == pytest.approx(summary(tmp_path / "sweep" / "run_1")["metrics"])


def test_ordinary_runs_are_compared_as_they_now_stand(train, tmp_path):
    settings = settings_of("sharded", tmp_path)
    trl_unlearn.resume(train(settings, callback=stop_at(35)), steps=175)
    trl_unlearn.forget(train(settings, "dqn.double=true"), MARKED)
    runs, differing, rows = tab(tmp_path)
    assert runs == set(rows) == {"run0", "run1"}
    assert differing == {"steps", "unlearning.planned_steps", "dqn.double"}
    assert rows["run0"].hparams["steps"].number_value == 175


def test_nothing_that_may_name_people_is_shown():
    kwargs = {"file": "/ann/a.csv", "who": ["ann"], "path": "ann", "map": "4x4", "size": 3}
    config = load_config(
        {"method": "logged", "exclude_users": ["ann"], "env": {"id": "Some-v0", "kwargs": kwargs}},
        {"data": {"path": "ann.csv", "added": [{"path": "ann", "step": 1}]}},
        {"transfer": {"sources": [{"path": "ann"}, {"run": "ann"}], "start": "ann"}},
    )
    shown = public_settings(config)
    assert [key for key, value in shown.items() if "ann" in str(value)] == []
    assert not {"roster", "exclude_users", "data.added.0.step"} & set(shown)
    assert (shown["env.kwargs.map"], shown["env.kwargs.size"]) == ("4x4", 3)
    assert (shown["network.hidden"], shown["exploration.start"]) == ("[64, 64]", 1)
