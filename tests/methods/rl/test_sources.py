"""Sources that are files or earlier runs, several at once, and forgetting the people in them."""

import shutil

import pytest
from forgetting_helpers import (
    MARKED,
    ROSTER,
    SETTINGS,
    logged_rows,
    settings_of,
    traces,
    write_csv,
)
from helpers import LEARNS, TINY, TINY_TRANSFER, contents, curves, model_bytes, stop_at
from toys import Clinic, Fork

import trl_unlearn
from trl_unlearn import UserError
from trl_unlearn.data.stored import load_log
from trl_unlearn.methods.sharded.partition import Sharding

OTHERS = [user for user in ROSTER if user != MARKED]
CROWD = [f"p{number}" for number in range(12)]
CLINIC = TINY | {"env.id": "toys:Clinic"}


@pytest.fixture
def source_file(tmp_path):
    """The marked person is only here. `ann` is in the target as well."""
    return write_csv(tmp_path / "source.csv", logged_rows([*CROWD, MARKED, "ann", MARKED]))


def fork_rows(pay):
    def row(left, action, reached):
        cells = {"obs_0": left, "action": action, "next_obs_0": reached}
        return cells | {"reward": [0, *pay][left], "terminated": left > 0}

    return [row(left, action, left or 1 + action) for left in range(3) for action in range(2)]


@pytest.mark.parametrize(
    "learner",
    [
        LEARNS | {"transfer": {"mode": "rwt", "correction.lr": 1e-9}},
        {"method": "tabular", "steps": 64, "planner.ridge": 1e-6, "transfer.correction.ridge": 1e9},
    ],
)
def test_the_base_learns_from_a_file(train, tmp_path, learner):
    path = write_csv(tmp_path / "fork.csv", fork_rows([3, 5]))
    run = train(learner, {"env.id": "ToyFork-v0", "gamma": 1, "transfer.source.path": path})
    assert trl_unlearn.load(run).q_values(0) == pytest.approx([3, 5], abs=0.1)


def test_pooling_takes_as_many_rows_from_each_source(train, tmp_path):
    sources = [{"path": write_csv(tmp_path / "fork.csv", fork_rows([2, 0]))}, lambda: Fork((6, 0))]
    settings = {"env.id": "ToyFork-v0", "transfer.mode": "pool", "transfer.exploration": 1}
    run = train(LEARNS, settings, "dqn.loss=mse", "batch_size=256", source=sources)
    # The file has room 1 in a third of its rows, and random play in a quarter.
    mean = (1 / 4 + 2 / 3 + 6 / 4) / (1 / 4 + 1 / 3 + 1 / 4)
    assert trl_unlearn.load(run).q_values(1) == pytest.approx([mean, mean], abs=0.3)


@pytest.mark.parametrize("kind", ["dqn", "sharded", "logged"])
def test_an_earlier_run_lends_each_step_with_its_owner(train, tmp_path, kind):
    settings = CLINIC | {"roster": ROSTER} if kind == "dqn" else settings_of(kind, tmp_path)
    earlier = train(settings, "exclude_users=[ann]")
    run = train(CLINIC, {"transfer.source.run": earlier}, "exclude_users=[bob]")
    log = load_log(run / "private" / "source_0.safetensors")
    assert set(log.users) == set(ROSTER) - {"ann", "bob"}
    is_marked = log.steps["user"] == log.users.index(MARKED)
    assert ((log.steps["reward"] == Clinic.PAID) == is_marked).all()


def test_a_run_needs_its_sources_only_once(train, tmp_path, source_file):
    earlier = train(CLINIC)
    sources = [{"path": source_file}, {"run": earlier}, {"id": "toys:Clinic"}]
    settings = [CLINIC, {"transfer": {"sources": sources, "ratio": 2, "guard": True}}]
    unbroken, run = train(*settings), train(*settings, callback=stop_at(40))
    shutil.rmtree(earlier)
    (tmp_path / "source.csv").unlink()
    run = trl_unlearn.resume(run.rename(tmp_path / "moved"))
    assert (model_bytes(run), curves(run)) == (model_bytes(unbroken), curves(unbroken))


def test_sources_from_python_must_be_passed_again(train, source_file):
    sources = [{"path": source_file}, lambda: Clinic()]
    run = train(CLINIC, source=sources, callback=stop_at(40))
    with pytest.raises(UserError, match="`source=` again"):
        trl_unlearn.resume(run)
    with pytest.raises(UserError, match="cannot be replaced"):
        trl_unlearn.resume(run, source=sources[::-1])
    assert model_bytes(trl_unlearn.resume(run, source=sources)) == model_bytes(
        train(CLINIC, source=sources)
    )


@pytest.mark.parametrize(
    ("kind", "how"),
    [
        ("sharded", {"guard": True, "density_ratio.method": "classifier", "pretrain": 14}),
        ("sharded", {"mode": "darc", "density_ratio.method": "kernel"}),
        ("logged", {"guard": True, "density_ratio.method": "kernel"}),
        ("logged", {"mode": "pool"}),
    ],
)
@pytest.mark.slow
def test_people_in_a_source_are_forgotten_like_any_others(train, tmp_path, source_file, kind, how):
    sources = [{"id": "toys:Clinic"}, {"path": source_file}]
    transfer = how | {"sources": sources, "ratio": 2}
    settings = settings_of(kind, tmp_path, OTHERS) | {"transfer": transfer, "dqn.n_step": 1}
    run, gone = train(settings), []
    assert traces(run) == {"id", "observation", "reward"}
    for request in ([MARKED], ["ann", "p3", "p7"]):
        before, gone = model_bytes(run), gone + request
        receipt = trl_unlearn.forget(run, request)
        assert receipt["guarantee"] == "exact"
        assert "is still in the log" in receipt["relative_to"]
        fresh = train(settings, {"exclude_users": gone})
        assert before != model_bytes(run) == model_bytes(fresh)
        assert curves(run) == curves(fresh)
        assert not traces(run)
    assert trl_unlearn.audit(run)["equals_retraining"]


def test_a_shard_that_loses_its_last_source_row_goes_on_without(train, tmp_path, caplog):
    path = write_csv(tmp_path / "two.csv", logged_rows([MARKED, "ann"]))
    settings = SETTINGS["sharded"] | {"roster": OTHERS, "transfer.source.path": path}
    run = train(settings)
    assert "1 of 3 shards get no rows from transfer.source" in caplog.text
    trl_unlearn.forget(run, MARKED)
    assert model_bytes(run) == model_bytes(train(settings, {"exclude_users": [MARKED]}))
    before = contents(run)
    with pytest.raises(UserError, match=r"no one would be left in transfer\.source"):
        trl_unlearn.forget(run, "ann")
    assert contents(run) == before


def test_source_rows_that_reached_other_shards_would_be_caught(train, source_file, monkeypatch):
    shares = Sharding.shares

    def everyones(sharding, seed, source=None):
        own = shares(sharding, seed, source)
        return dict.fromkeys(own, next(iter(own.values()))) | dict(list(own.items())[-1:])

    monkeypatch.setattr(Sharding, "shares", everyones)
    settings = SETTINGS["sharded"] | {"roster": OTHERS, "transfer.source.path": source_file}
    run = train(settings)
    first = load_log(run / "private" / "source_0.safetensors")
    user = min(first.users, key=lambda each: trl_unlearn.core.people.deal(0, "shard", each, 3))
    trl_unlearn.forget(run, user)
    assert model_bytes(run) != model_bytes(train(settings, {"exclude_users": [user]}))


def test_a_file_without_ids_is_no_ones(train, tmp_path, caplog):
    rows = [{key: row[key] for key in list(row)[1:]} for row in logged_rows(CROWD)]
    source = {"source.path": write_csv(tmp_path / "simulated.csv", rows), "pretrain": 14}
    settings = SETTINGS["sharded"] | {"roster": None, "transfer": source}
    run = train(settings)
    assert "its rows are no one's" in caplog.text
    assert "transfer.source has no user ids" in str(trl_unlearn.forget(run, "3")["outside"])
    assert len(load_log(run / "private" / "source_0.safetensors")) == len(rows)
    assert model_bytes(run) == model_bytes(train(settings, "exclude_users=[3]"))


def test_one_person_has_one_spelling_in_the_target_and_its_sources(train, tmp_path):
    path = write_csv(tmp_path / "floats.csv", logged_rows(["7.0", "8.0"]))
    with pytest.raises(UserError, match=r"'7' and '7\.0'"):
        train(SETTINGS["sharded"], {"roster": ["7", "9"], "transfer.source.path": path})


def test_source_people_without_a_shard_are_counted(train, source_file, caplog):
    train(SETTINGS["sharded"], {"roster": ["ann"], "transfer.source.path": source_file})
    assert "of the people in transfer.source are not learned from" in caplog.text


def test_keys_that_yield_to_others_are_named(train, source_file, caplog):
    how = {"mode": "pool", "source.id": "toys:Clinic", "density_ratio.method": "kernel"}
    train(CLINIC, {"transfer": how, "steps": 1}, source={"path": source_file, "id": "Other-v0"})
    train(CLINIC, "transfer.pretrain=50", "steps=1")
    for note in ("transfer.source is not", "id and kwargs are not", "ratio is not", "no start"):
        assert note in caplog.text
    for listed, cause in (
        ("[a.csv]", r"keys \(.*transfer.sources.0.id, "),
        ("[{pth: a.csv}]", "did you mean 'transfer.sources.0.path'"),
    ):
        with pytest.raises(UserError, match=cause):
            train(CLINIC, f"transfer.sources={listed}")


def test_a_source_that_does_not_fit_is_refused_before_any_folder(train, tmp_path, source_file):
    cartpole, seeds = train(TINY), train(CLINIC, "seeds=[0,1]")
    for source, cause in (
        ({"path": tmp_path / "absent.csv"}, "absent.csv"),
        ({"path": source_file, "user_column": "who"}, r"sources\[1\].user_column"),
        ({"path": write_csv(tmp_path / "fork.csv", fork_rows([0, 1]))}, "has 1 obs columns"),
        ({"run": tmp_path / "absent"}, r"sources\[1\].run: .* is not a run folder"),
        ({"run": cartpole}, "need the same observation space"),
        ({"run": seeds}, "holds a run for each seed"),
        ({"id": "CartPole-v1"}, "need the same observation space"),
        ({}, "needs an id, kwargs, a path or a run"),
    ):
        settings = TINY_TRANSFER | {
            "env.id": "toys:Clinic",
            "transfer.sources": [{"id": "toys:Clinic"}, source],
        }
        with pytest.raises(UserError, match=cause):
            trl_unlearn.train(settings, out=tmp_path / "refused")
    assert not (tmp_path / "refused").exists()
