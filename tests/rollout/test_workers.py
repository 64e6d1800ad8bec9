"""Environments that are stepped in other processes."""

import multiprocessing

import pytest
from forgetting_helpers import MARKED, SETTINGS, traces
from helpers import TINY, TINY_TRANSFER, curves, model_bytes, stop_at
from toys import Counter, Doomed

import trl_unlearn
from trl_unlearn import RunError, UserError


@pytest.fixture(autouse=True)
def forking():
    """TorchRL may have set `spawn`, under which each worker takes seconds to start."""
    method = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method("fork", force=True)
    before = set(multiprocessing.active_children())
    yield
    multiprocessing.set_start_method(method, force=True)
    assert set(multiprocessing.active_children()) <= before


def test_workers_change_nothing_even_across_a_stop(train):
    config = [TINY_TRANSFER, "env.id=FrozenLake-v1", "seeds=[0,1,2]", "transfer.source.id=null"]
    config += [{"transfer.mode": "rwt", "transfer.source.kwargs": {"is_slippery": False}}]
    run = trl_unlearn.resume(train(*config, "speed.workers=2", callback=stop_at(50)))
    here = train(*config)
    for seed in ("seed_0", "seed_2"):
        assert model_bytes(run / seed) == model_bytes(here / seed)
        assert curves(run / seed) == curves(here / seed)


def test_a_deletion_is_exact_with_workers(train):
    run = train(SETTINGS["sharded"], "speed.workers=2")
    assert trl_unlearn.forget(run, MARKED)["guarantee"] == "exact"
    assert model_bytes(run) == model_bytes(train(SETTINGS["sharded"], {"exclude_users": [MARKED]}))
    assert not traces(run)


def test_a_worker_that_dies_leaves_a_run_that_resumes(tmp_path):
    def env():
        return Doomed(tmp_path / "marker")

    config = [TINY, "seeds=[0,1]", "speed.workers=2"]
    with pytest.raises(RunError, match="at step 40, a worker process has died"):
        trl_unlearn.train(*config, env=env, out=tmp_path / "run")
    run = trl_unlearn.resume(tmp_path / "run", env=env)
    unbroken = trl_unlearn.train(*config, env=env, out=tmp_path / "unbroken")
    assert model_bytes(run / "seed_1") == model_bytes(unbroken / "seed_1")


def test_an_error_in_a_worker_is_one_message(train, capfd):
    class Raises(Counter):
        def step(self, action):
            raise KeyError("lever")

    with pytest.raises(RunError, match=r"at step 1, .* raised KeyError: 'lever'"):
        train(TINY, "speed.workers=1", "eval.every=0", env=lambda: Raises())
    assert "Traceback" not in capfd.readouterr().err


def test_pretraining_lets_its_workers_go(train):
    def count(_):
        counts.append(len(multiprocessing.active_children()) - before)

    counts, before = [], len(multiprocessing.active_children())
    train(SETTINGS["transfer"], "speed.workers=1", callback=count)
    assert set(counts) == {2}


def test_a_mentor_is_refused(train):
    with pytest.raises(UserError, match="a mentor is asked between steps"):
        train(TINY, "speed.workers=2", mentor=lambda _: 0)
