"""However a run is stopped, `resume` ends where an unbroken run does."""

import errno
import itertools
import resource
import shutil
import signal
import time
from unittest.mock import Mock

import pytest
import yaml
from helpers import (
    TINY,
    TINY_PLANNER,
    TINY_TRANSFER,
    contents,
    curves,
    model_bytes,
    run_python,
    same_weights,
    slow,
    start_python,
    stop_at,
    summary,
)
from toys import Breaks, Counter, Restless

import trl_unlearn
from trl_unlearn import RunError, UserError, resume
from trl_unlearn.agents.learner import TargetNetwork
from trl_unlearn.agents.nn.optimiser import MemberAdam
from trl_unlearn.configs.common import CheckpointSection
from trl_unlearn.core import files
from trl_unlearn.data.replay import Replay
from trl_unlearn.rollout.env_runner import EnvRunner
from trl_unlearn.store.events import EventLog
from trl_unlearn.training import trainer

NOISY_GRID = ["env.kwargs.slip=0.3", "env.kwargs.reward_noise=0.1"]
SLIPPERY, RATIO = ["rwt_dqn_grid", NOISY_GRID], "transfer.density_ratio.method="
TWO_SOURCES = {"transfer.sources": [{"kwargs": {"slip": 0.6}}, {"kwargs": {"shift": 1}}]}
CASES = {
    "cartpole": ["dqn", TINY, "eval.keep_best=true"],
    "acrobot": ["dqn", TINY, "env.id=Acrobot-v1", "env.kwargs.max_episode_steps=45"],
    "mountain car": ["dqn", TINY, "env.id=MountainCar-v0"],
    "frozen lake": ["dqn", TINY, "env.id=FrozenLake-v1"],
    "rwt on the grid": ["rwt_dqn_grid", TINY_TRANSFER, NOISY_GRID],
    "rwt on cartpole": ["rwt_dqn_cartpole", TINY_TRANSFER],
    "pooled": ["rwt_dqn_cartpole", TINY_TRANSFER, "transfer.mode=pool"],
    "two sources": [*SLIPPERY, TINY_TRANSFER, TWO_SOURCES, RATIO + "classifier"],
    "darc": [
        *SLIPPERY,
        TINY_TRANSFER,
        "transfer.mode=darc",
        "transfer.pretrain=20",
        RATIO + "counts",
    ],
    "table": ["rwt_tabular_grid", TINY_PLANNER, NOISY_GRID, RATIO + "kernel"],
    "kernel": ["rwt_kernel_grid", TINY_PLANNER, "eval.keep_best=true", TWO_SOURCES],
    "own network": [TINY, "network.module=toys:Perceptron"],
}


def assert_same_run(run, unbroken):
    assert summary(run)["finished"]
    assert same_weights(run, unbroken)
    assert model_bytes(run) == model_bytes(unbroken)
    assert curves(run) == curves(unbroken)


@pytest.mark.parametrize("case", CASES)
def test_two_stops_and_a_move_change_nothing(train, tmp_path, case):
    run = train(*CASES[case], callback=stop_at(30))
    assert (summary(run)["step"], summary(run)["finished"]) == (30, False)
    moved = shutil.move(resume(run, callback=stop_at(90)), tmp_path / "moved")
    assert_same_run(resume(moved), train(*CASES[case]))


@pytest.mark.parametrize(
    ("part", "method", "forgetful"),
    [
        (MemberAdam, "load_member_state", lambda *_: None),
        (TargetNetwork, "load_member_state", lambda *_: None),
        (Replay, "load_member_state", lambda *_: None),
        (EnvRunner, "_replays", lambda *_: False),
    ],
)
def test_a_part_that_was_not_restored_would_be_noticed(train, monkeypatch, part, method, forgetful):
    run = train(TINY, callback=stop_at(40))
    monkeypatch.setattr(part, method, forgetful)
    assert not same_weights(resume(run), train(TINY))


@pytest.mark.parametrize(("owner", "write"), [(files, "flush_to_disk"), (EventLog, "_append")])
@pytest.mark.slow
def test_a_disk_that_fills_at_any_write(train, tmp_path, monkeypatch, owner, write):
    config = TINY | {"steps": 45, "seeds": [0, 1], "log": {"every": 20}}
    unbroken, real_write = train(config), getattr(owner, write)
    for allowed in itertools.count(1):
        writes, run = itertools.count(), tmp_path / f"full{allowed}"

        def filling(*args, writes=writes, allowed=allowed, **kwargs):
            if next(writes) >= allowed:
                raise OSError(errno.ENOSPC, "No space left on device")
            real_write(*args, **kwargs)

        with monkeypatch.context() as patch:
            patch.setattr(owner, write, filling)
            try:
                trl_unlearn.train(config, out=run)
                break
            except RunError as error:
                message = str(error)
        assert "No space left on device; once that is mended, `resume` continues" in message
        assert summary(resume(run))["finished"]
        for seed in ("seed_0", "seed_1"):
            assert_same_run(run / seed, unbroken / seed)
    assert allowed > 10


@pytest.fixture(scope="module")
def long_run(tmp_path_factory):
    return trl_unlearn.train(
        "rwt_dqn_cartpole",
        TINY_TRANSFER,
        {"steps": 2000, "dqn.buffer_size": 2000, "eval.every": 1000, "checkpoint.every": 133},
        out=tmp_path_factory.mktemp("unbroken"),
    )


@pytest.mark.parametrize("number", [signal.SIGINT, slow(signal.SIGTERM), slow(signal.SIGKILL)])
@pytest.mark.slow
def test_a_signal_to_a_real_process(long_run, tmp_path, number):
    run = tmp_path / "run"
    process = start_python(
        "-m", "trl_unlearn", "train", long_run / "config.yaml", "--out", run, "-q"
    )
    while not (run / "summary.json").exists():
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.005)

    process.send_signal(signal.SIGSTOP)
    try:
        with pytest.raises(UserError, match="being written by another process"):
            resume(run)
    finally:
        process.send_signal(number)
        process.send_signal(signal.SIGCONT)
    _, stderr = process.communicate()

    if number != signal.SIGKILL:
        assert (process.returncode, stderr) == (
            128 + number,
            f"stopped; `resume` continues {run}\n",
        )
    assert not summary(run)["finished"]
    assert_same_run(resume(run), long_run)


@pytest.mark.slow
def test_a_write_that_the_system_cuts_short(long_run, tmp_path):
    run, limit = tmp_path / "run", 100_000
    result = run_python(
        *("-m", "trl_unlearn", "train", long_run / "config.yaml", "--out", run, "-q"),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit)),
    )
    assert (result.returncode, result.stderr.count("\n")) == (1, 1), result.stderr
    assert 0 < summary(run)["step"] < 2000
    assert not list(run.rglob("*.partial"))
    assert_same_run(resume(run), long_run)


def test_an_environment_that_cannot_be_restored_starts_a_new_episode(train, caplog):
    run = train(TINY, "env.kwargs.length=7", env=Restless, callback=stop_at(30))
    assert summary(resume(run))["finished"]
    assert "cannot be put back in the middle of its episode" in caplog.text


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"reward": "nan"}, "at step 70, .* the reward is not finite"),
        ({"reward": 1e39}, "at step 70, .* the reward is not finite"),
        ({"observation": "inf"}, "at step 70, .* the observation is not finite"),
        ({"reward": 1e30}, r"at step 7\d, train/loss of seed 0 is not finite"),
    ],
)
def test_a_non_finite_number_stops_the_run_and_spares_the_checkpoint(
    train, tmp_path, fault, message
):
    settings = {"env.kwargs": {"at": 70, **fault}, "dqn.loss": "mse", "eval.every": 0}
    settings["standardise"] = False  # Or a reward of 1e30 would be scaled, and do no harm.
    with pytest.raises(RunError, match=message):
        trl_unlearn.train(TINY, settings, env=Breaks, out=tmp_path / "broken")
    sound = train(TINY, settings, "log.every=1", env=Breaks, callback=stop_at(66))
    assert summary(tmp_path / "broken")["step"] == 66
    assert model_bytes(tmp_path / "broken") == model_bytes(sound)


def test_a_finished_run_is_left_as_it_is(train):
    run = train(TINY, "seeds=[0,1]")
    before = contents(run)
    assert contents(resume(run)) == before


def test_weights_that_are_not_finite_are_never_saved(tmp_path):
    settings = {"lr": 1e39, "dqn.updates": 1, "checkpoint.every": 7}
    with pytest.raises(RunError, match="at step 14, the weights of seed 0 are not finite"):
        trl_unlearn.train(TINY, settings, out=tmp_path)
    assert summary(tmp_path)["step"] == 7


def test_a_shipped_model_is_not_trained_over(train):
    run = train(TINY)
    shutil.rmtree(run / "private")
    (run / "summary.json").unlink()
    before = contents(run)
    with pytest.raises(UserError, match="cannot be resumed"):
        resume(run)
    assert contents(run) == before


def test_the_summary_of_the_seeds_follows_an_interrupt(tmp_path, request):
    # A shell starts its background jobs with Ctrl-C ignored.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    with pytest.raises(KeyboardInterrupt):
        trl_unlearn.train(TINY, "seeds=[0,1]", out=tmp_path, callback=interrupt_once(signal.SIGINT))
    assert summary(tmp_path)["step"] == summary(tmp_path / "seed_0")["step"] > 0


def interrupt_once(number):
    return lambda report: signal.raise_signal(number) if report.seed == 0 else None


def test_another_environment_is_refused(train):
    with pytest.raises(UserError, match="is CartPole-v1, and cannot be replaced"):
        resume(train(TINY, callback=stop_at(30)), env=Counter())
    with pytest.raises(UserError, match="spaces are not those"):
        resume(train(TINY, env=Counter(), callback=stop_at(30)), env=Counter(first_action=5))


@pytest.mark.parametrize("step", [30, 120])
def test_a_changed_config_is_refused(train, step):
    run = train(TINY, callback=stop_at(step))
    config = yaml.safe_load((run / "config.yaml").read_text())
    (run / "config.yaml").write_text(yaml.safe_dump(config | {"lr": 0.5}))
    before = contents(run)
    with pytest.raises(UserError, match="lr changed in the config"):
        resume(run)
    assert contents(run) == before


def test_an_environment_from_python_must_be_passed_again(train):
    run = train(TINY, env=Counter(), callback=stop_at(30))
    with pytest.raises(UserError, match="`env=` again"):
        resume(run)
    assert_same_run(resume(run, env=Counter()), train(TINY, env=Counter()))


@pytest.mark.parametrize(
    ("every", "expected"), [(None, [10, 50, 90, 100]), (10_000, list(range(10, 101, 10)))]
)
def test_slow_checkpoints_come_less_often_unless_a_period_is_set(monkeypatch, every, expected):
    """On a clock of its own, 10,000 steps take 11 seconds and a checkpoint takes one."""
    now, saved = [0.0], []

    def advance(limit):
        now[0], job.step = now[0] + 11, limit

    def save(step, *_):
        now[0] += 1
        saved.append(step // 1000)

    monkeypatch.setattr(trainer, "time", Mock(perf_counter=lambda: now[0]))
    job, chosen = Mock(step=0, advance=advance), CheckpointSection(every=every)
    schedule = trainer.Schedule(100_000, 0, 0, **chosen.for_schedule)
    driver = trainer.Trainer(job, [Mock(owes_report=False, save=save)], schedule)
    list(driver.chunks(100_000))
    driver.save()
    assert saved == expected
