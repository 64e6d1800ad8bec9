import json
import shutil

import pytest
from helpers import TINY, contents, run_python, stop_at, summary

import trl_unlearn

SHORT = ["steps=40", "dqn.warmup=10", "dqn.updates=1", "dqn.train_every=4", "eval.episodes=1"]
SHORTENED = {
    "dqn_pixels": [*SHORT, "eval.every=0", "eval.max_steps=5", "num_envs=2", "speed.workers=0"],
    "exact_aligned": [*SHORT, "eval.every=40", "transfer.survey=256", "data.generated_episodes=3"],
    "exact_dqn_logged": [*SHORT, "data.generated_episodes=30"],
    "exact_hills": ["steps=40", "encoder.episodes=20"],
    "exact_logged": ["steps=40", "eval.episodes=1", "data.generated_episodes=30"],
    "exact_riverswim": ["steps=40"],
    "exact_rwt_dqn_grid": [*SHORT, "unlearning.pretrain=20"],
    **{
        f"ask_for_help_{name}": ["steps=40", "eval.max_steps=5"]
        for name in ("cartpole", "paper", "track")
    },
    "rwt_kernel_grid": ["steps=40", "planner.every=20"],
    "rwt_tabular_grid": ["steps=40", "planner.every=20"],
    "sac": ["steps=40", "sac.warmup=10", "sac.updates=1", "eval.episodes=1"],
}


@pytest.mark.parametrize(
    "name",
    [
        name
        for name in trl_unlearn.configs()
        if not any(kind in name for kind in ("bayes", "reward", "dpo"))
    ],
)
def test_each_bundled_agent_trains_and_is_scored(command, tmp_path, name):
    status, out, progress = command("train", name, *SHORTENED.get(name, SHORT))
    (run,) = (tmp_path / "runs").iterdir()
    assert status == 0
    assert "40/40" in progress
    assert f"tensorboard --logdir runs/{run.name}" in out

    before = contents(run)
    status, out, _ = command("eval", run, "--episodes", 3, "--json")
    assert json.loads(out) == trl_unlearn.eval(run, episodes=3)
    assert len(json.loads(out)["runs"][0]["returns"]) == 3
    assert contents(run) == before


def test_resume_reports_as_json(command, train):
    run = train(TINY, "seeds=[0,1]", callback=stop_at(30))
    status, out, _ = command("resume", run, "--json")
    assert (status, json.loads(out)) == (0, {"run": str(run)} | summary(run))
    assert summary(run)["finished"]
    assert command("eval", run, "--episodes", 2)[1].count("seed ") == 2


def test_configs_lists_and_prints(command, tmp_path):
    assert json.loads(command("configs", "--json")[1]) == trl_unlearn.configs()
    assert command("configs")[1].count("\n") == len(trl_unlearn.configs())
    (tmp_path / "mine.yaml").write_text(command("configs", "dqn")[1])
    assert command("configs", "mine.yaml") == command("configs", "dqn")


def test_an_environment_in_the_working_folder(command, tmp_path):
    registering = "import gymnasium\ngymnasium.register('Local-v0', 'toys:Counter')"
    (tmp_path / "local_tasks.py").write_text(registering)
    status, out, _ = command("train", "dqn", "env.id=local_tasks:Local-v0", *SHORT, "--json")
    assert (status, json.loads(out)["metrics"]["eval/return"]) == (0, 5)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("dqn_cartpol", "did you mean 'dqn_cartpole'"),
        ("missing.yaml", "neither a file nor a bundled config"),
        ("dqn stpes=5", "unknown key 'stpes'; did you mean 'steps'"),
        ("dqn n_step=5", "did you mean 'dqn.n_step'"),
        ("dqn steps", "key=value"),
        ("dqn steps=-1", "steps: should be greater than or equal to 1"),
        ("dqn steps=true", "steps: should be a number"),
        ("dqn lr=fast", "lr: should be a valid number"),
        ("dqn lr=.nan", "lr: should be a finite number"),
        ("dqn gamma=1.5", "gamma: should be less than or equal to 1"),
        ("dqn seeds=[1,1]", "twice"),
        ("dqn seeds=[1", "cannot read the value of seeds"),
        ("dqn env=Acrobot-v1", "env: should hold keys (env.id, env.kwargs, env.wrappers)"),
        ("dqn device=gpu", "device: should be auto"),
        ("dqn device=cuda:99", "there is no cuda:99"),
        ("dqn env.id=CartPol-v1", "Did you mean: `CartPole`"),
        ("dqn env.id=nowhere:Task-v0", "No module named 'nowhere'"),
        ("dqn env.id=os:getpid", "cannot make env"),
        ("dqn env.kwargs.colour=red", "unexpected keyword argument 'colour'"),
        ("dqn env.id=Pendulum-v1", "the action space is continuous"),
        ("dqn transfer.mode=rwt", "needs transfer.source"),
        ("dqn transfer.source.id=Acrobot-v1", "need the same observation space"),
        ("rwt_dqn_grid transfer.source.kwargs.slip=2", "slip is a probability"),
        ("dqn network.module=os:getpid", "does not name an nn.Module"),
        ("dqn network.module=torch.nn:Identity", "turns 2 observations into (2, 4), not (2, 2)"),
        ("dqn steps=1e12 dqn.buffer_size=1e12", "replay (see dqn.buffer_size) needs"),
    ],
)
def test_a_mistake_gets_one_line_and_no_folder(command, tmp_path, arguments, cause):
    status, out, error = command("train", *arguments.split())
    assert (status, out, error.count("\n")) == (2, "", 1)
    assert cause in error
    assert not list(tmp_path.iterdir())


def test_a_users_text_cannot_steer_the_terminal(command):
    assert "\x1b" not in command("train", "dqn", "--out", "a\x1b[2J", *SHORT)[1]
    assert "a\\x1b[2J already holds a run" in command("train", "dqn", "--out", "a\x1b[2J")[2]


def test_nothing_is_overwritten(command, train, tmp_path):
    run = train(TINY)
    (tmp_path / "notes").write_text("mine")
    before = contents(tmp_path)
    taken = {
        run: "already holds a run",
        tmp_path: "not an empty folder",
        "notes": "not an empty folder",
        "notes/run": "cannot create",
    }
    for out, cause in taken.items():
        status, _, error = command("train", "dqn", "--out", out)
        assert status == 2
        assert cause in error
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("verb", "file", "content", "cause"),
    [
        ("eval", "model.safetensors", "junk", "model.safetensors is damaged"),
        ("eval", "summary.json", '{"format_version": 99}', "upgrade trl_unlearn"),
        ("eval", "summary.json", '{"format_version": 1}', "it has no 'step'"),
        ("eval", "config.yaml", "lr: fas", "config.yaml is damaged: lr"),
        ("resume", "summary.json", "[", "summary.json is damaged"),
        ("resume", "private/checkpoint.safetensors", "", "checkpoint.safetensors is damaged"),
        ("resume", "private/checkpoint.safetensors", None, "checkpoint.safetensors is missing"),
        ("resume", "config.yaml", None, "is not a run folder"),
    ],
)
def test_a_damaged_run_is_named_and_left_alone(command, train, verb, file, content, cause):
    run = train(TINY, callback=stop_at(30))
    (run / file).unlink()
    if content is not None:
        (run / file).write_text(content)
    before = contents(run)
    status, _, error = command(verb, run)
    assert (status, error.count("\n")) == (2, 1)
    assert cause in error
    assert contents(run) == before


def test_a_model_needs_nothing_private(train):
    run = train(TINY)
    scored = trl_unlearn.eval(run, episodes=2)
    shutil.rmtree(run / "private")
    assert trl_unlearn.eval(run, episodes=2) == scored


def test_load_asks_which_seed(train):
    with pytest.raises(trl_unlearn.UserError, match="seed_3"):
        trl_unlearn.load(train(TINY, "seeds=[3,4]"))


def imported_by(*arguments, **options):
    result = run_python("-X", "importtime", "-m", "trl_unlearn", *arguments, **options)
    assert result.returncode == 0, result.stderr
    return {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}


@pytest.mark.parametrize("arguments", ["--help", "train --help", "configs"])
def test_help_does_not_import_torch(arguments):
    modules = imported_by(*arguments.split())
    assert "typer" in modules
    assert "torch" not in modules


@pytest.mark.slow
def test_training_does_not_import_torchrl_which_changes_how_processes_start(tmp_path):
    modules = imported_by("train", "rwt_dqn_grid", *SHORT, cwd=tmp_path)
    assert "torch" in modules
    assert "torchrl" not in modules
