"""Reward runs on features, from the config to the folder."""

import json
import shutil

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env
from helpers import LEARNS, contents, curves, job_state, model_bytes, stop_at, summary
from reward_helpers import DENSE, FEATURE_CASES, SMALL, tiny_text, weights_of, write_rows
from toys import Fork

import trl_unlearn
from trl_unlearn import RunError, UserError, load, resume
from trl_unlearn.data.generated import true_weights
from trl_unlearn.envs import LearnedReward
from trl_unlearn.privacy import accounting
from trl_unlearn.store import checkpoints
from trl_unlearn.training import trainer

pytestmark = pytest.mark.usefixtures("seeded_noise")


@pytest.mark.parametrize(
    ("settings", "most"),
    [
        ([], 0.05),
        (["privacy.unit=pair"], 0.05),
        (["privacy.unit=label"], 0.05),
        (["privacy.unit=label", "privacy.delta=0"], 0.2),
        (["privacy.unit=label", "reward.estimator=paper"], 0.2),
        (["reward.estimator=paper", "privacy.epsilon=4"], 1),
        (["data.generate.users=2000", "privacy.delta=1e-5"], 0.2),
        (["privacy.epsilon=null"], 0.05),
        ([DENSE, "privacy.clip=10", "privacy.unit=pair"], 1),
    ],
)
def test_the_true_reward_is_found(train, settings, most):
    run = train("reward_sparse", "device=cpu", "eval.every=0", *settings)
    found = weights_of(load(run), 200)
    assert np.square(found - true_weights(0, 200, 10)).sum() < most
    assert np.count_nonzero(found) == (200 if DENSE in settings else 10)


def test_weight_decay_shrinks_the_reward(train):
    config = ["reward_sparse", SMALL, *FEATURE_CASES["dense"], "steps=50"]
    plain, decayed = (
        np.linalg.norm(weights_of(load(train(*config, each))))
        for each in ([], "reward.weight_decay=1")
    )
    assert decayed < plain / 2


def test_an_mlp_learns_what_no_linear_reward_can(train, tmp_path):
    for name, seed in (("train", 0), ("test", 1)):
        responses = np.random.default_rng(seed).normal(size=(3000, 2, 2))
        ranked = np.take_along_axis(
            responses, np.square(responses).sum(-1, keepdims=True).argsort(1), 1
        )
        np.savez(tmp_path / name, chosen=ranked[:, 0], rejected=ranked[:, 1])
    data = {
        "data": {"path": tmp_path / "train.npz", "test_path": tmp_path / "test.npz"},
        "steps": 30,
    }
    linear, mlp = (
        train("reward_sparse", DENSE, data, {"network.hidden": each}) for each in ([], [16])
    )
    assert summary(linear)["metrics"]["eval/accuracy"] < 0.6
    assert summary(mlp)["metrics"]["eval/accuracy"] > 0.85


@pytest.mark.parametrize("case", FEATURE_CASES)
def test_the_account_survives_a_stop_and_ends_at_the_budget(train, monkeypatch, case):
    run = train("reward_sparse", SMALL, *FEATURE_CASES[case], callback=stop_at(3))
    before, signs = summary(run)["privacy"], job_state(run)["signs"].clone()
    monkeypatch.setattr(accounting, "calibrate", None)
    after = summary(resume(run))["privacy"]

    assert before["epsilon"] <= after["epsilon"]
    assert 0.98 < after["epsilon"] <= 1
    assert before | {"epsilon": 0, "accountant": 0} == after | {"epsilon": 0, "accountant": 0}
    assert {"delta", "unit", "neighbours", "accountant", "not_covered"} < set(after)
    assert torch.equal(job_state(run)["signs"], signs)
    logged = curves(run)
    assert set(logged) == {"privacy/epsilon", "eval/accuracy", "eval/accuracy_noise", "eval/loss"}
    for tag, points in logged.items():
        first = 0 if tag in ("eval/accuracy", "eval/loss") and "mlp" not in case else 1
        assert [step for step, _ in points] == list(range(first, 7))
    assert sorted(spent := [value for _, value in logged["privacy/epsilon"]]) == spent
    finished = contents(run)
    assert contents(resume(run)) == finished


def test_disjoint_batches_are_secret_and_kept(train):
    """From the public seed, a unit's batch would follow from its place among the others."""
    config = ["reward_sparse", SMALL, *FEATURE_CASES["paper"]]
    run, other = train(*config, callback=stop_at(2)), train(*config)
    batches = job_state(run)["estimator"]["step_of"].clone()
    assert not torch.equal(batches, job_state(other)["estimator"]["step_of"])
    assert torch.equal(batches, job_state(resume(run))["estimator"]["step_of"])


def shown_but_lost(tmp_path, monkeypatch):
    """How many evaluations a failed checkpoint leaves on show, of steps to be taken again."""
    real_save = checkpoints.save_state

    def failing(path, state):
        if state["step"] == 6:
            raise OSError("disk full")
        real_save(path, state)

    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "save_state", failing)
        with pytest.raises(RunError, match="disk full"):
            trl_unlearn.train("reward_sparse", SMALL, "checkpoint.every=2", out=tmp_path)
    return sum(step > summary(tmp_path)["step"] for step, _ in curves(tmp_path)["eval/accuracy"])


def test_nothing_is_shown_of_steps_that_a_crash_loses(tmp_path, monkeypatch):
    assert shown_but_lost(tmp_path, monkeypatch) == 0
    assert [step for step, _ in curves(resume(tmp_path))["eval/accuracy"]] == list(range(7))


def test_showing_before_saving_would_be_noticed(tmp_path, monkeypatch):
    monkeypatch.setattr(trainer.Schedule, "is_private", property(lambda _: False, lambda *_: None))
    assert shown_but_lost(tmp_path, monkeypatch) == 2


@pytest.mark.parametrize("case", ["pursuit", "dense by user", "mlp"])
def test_a_run_without_privacy_repeats_and_resumes_exactly(train, case):
    config = ["reward_sparse", SMALL, *FEATURE_CASES[case], "privacy.epsilon=null"]
    unbroken = train(*config, "seeds=[1,2]") / "seed_2"
    run = resume(train(*config, "seed=2", callback=stop_at(3)))
    assert model_bytes(run) == model_bytes(unbroken)
    assert curves(run) == curves(unbroken)
    assert "train/loss" in curves(run)
    assert summary(run)["privacy"]["epsilon"] is None


@pytest.fixture
def pairs_file(tmp_path):
    rng = np.random.default_rng(0)
    arrays = {name: rng.normal(size=(50, 12)) for name in ("chosen", "rejected")}
    np.savez(tmp_path / "pairs.npz", **arrays, user_id=np.repeat(["007", "7"], 25))
    return tmp_path / "pairs.npz"


def test_excluded_people_are_as_if_not_in_the_file(train, pairs_file, tiny_model, tmp_path):
    with np.load(pairs_file) as arrays:
        np.savez(tmp_path / "rest.npz", **{name: arrays[name][:25] for name in arrays})
    votes = [
        {"chosen": "yes" * n, "rejected": "no", "user_id": ["007", "7"][n % 2]} for n in range(9)
    ]
    texts = (
        write_rows(tmp_path / "all.jsonl", votes),
        write_rows(tmp_path / "rest.jsonl", votes[::2]),
    )
    for config, (everyone, rest) in (
        (["reward_sparse", SMALL], (pairs_file, tmp_path / "rest.npz")),
        (["reward_text", tiny_text(tiny_model("bert"))], texts),
    ):
        excluding, without, whole = (
            model_bytes(train(*config, "privacy.epsilon=null", {"data.path": path}, more))
            for path, more in ((everyone, "exclude_users=[7]"), (rest, {}), (everyone, {}))
        )
        assert excluding == without != whole


def test_a_run_needs_no_file_outside_its_folder(train, pairs_file, tmp_path):
    with np.load(pairs_file) as arrays:
        np.savez(held_out := tmp_path / "held_out.npz", **{key: arrays[key][1:] for key in arrays})
    data = {"data": {"path": pairs_file, "test_path": held_out, "test_is_public": True}}
    run = train("reward_sparse", SMALL, data, callback=stop_at(2))
    pairs_file.unlink()
    held_out.unlink()
    run = resume(shutil.move(run, tmp_path / "moved"))
    assert summary(run)["privacy"]["unit"] == "user"
    assert trl_unlearn.eval(run)["accuracy"] == summary(run)["metrics"]["eval/accuracy"]
    shutil.rmtree(run / "private")
    assert load(run).score(np.ones((3, 12))).shape == (3,)


def test_the_commands(command, pairs_file):
    status, out, _ = command("train", "reward_sparse", f"data.path={pairs_file}", "--out", "run")
    assert status == 0
    assert "for each user" in out
    assert "Not covered" in out
    assert "--data" in command("eval", "run")[2]
    assert "on 50 pairs" in command("eval", "run", "--data", pairs_file)[1]

    predicted = json.loads(command("predict", "run", pairs_file, "--json")[1])
    assert predicted["chosen_reward"] == load("run").score(np.load(pairs_file)["chosen"]).tolist()
    header, first, *rest = command("predict", "run", pairs_file)[1].splitlines()
    assert (header, len(rest)) == ("chosen_reward,rejected_reward", 49)
    assert float(first.split(",")[1]) == predicted["rejected_reward"][0]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("privacy.epsilon=0", "privacy.epsilon: should be greater"),
        ("privacy.epsilon=.inf", "privacy.epsilon: should be a finite"),
        ("epsilon=1", "did you mean 'privacy.epsilon'"),
        ("privacy.delta=0", "may be 0 only with privacy.unit=label"),
        ("privacy.unit=person", "'pair', 'label' or 'user'"),
        ("data.path=pairs.npz data.user_column=null privacy.unit=user", "needs ids"),
        ("data={path: pairs.npz, test_path: ./pairs.npz, test_is_public: true}", "file public"),
        ("network.hidden=[4]", "only a linear reward can be sparse"),
        ("batch_size=8", "batch_size=null"),
        ("reward.tune=lora", "needs reward.backbone"),
        (
            "method=ppo",
            "method: should be one of dqn, sac, tabular, kernel, mentored, hedge, sharded",
        ),
        ("data.path=gone.npz", "cannot read gone.npz: No such file"),
        ("data.path=pairs.csv", "is not an NPZ"),
        ("data.path=pairs.npz data.user_column=who", "has no column 'who'"),
        ("data.test_path=pairs.npz", "the test pairs have 12 features"),
        ("reward.backbone=./nowhere", "there is no such folder"),
        ("data.generate={pairs: 1e7, features: 1e6}", "data.generate needs"),
    ],
)
def test_a_mistake_gets_one_line_and_no_folder(command, pairs_file, arguments, cause):
    overrides = [arguments] if "{" in arguments else arguments.split()
    status, out, error = command("train", "reward_sparse", *overrides)
    assert (status, out, error.count("\n")) == (2, "", 1)
    assert cause in error
    assert list(pairs_file.parent.iterdir()) == [pairs_file]


@pytest.mark.parametrize(
    ("responses", "cause"),
    [
        (np.ones(12), r"\[n, 12\]"),
        (np.ones((2, 3)), r"\[n, 12\]"),
        (["a"], "numbers"),
        (np.full((1, 12), np.nan), "nan"),
    ],
)
def test_score_refuses_what_does_not_fit(train, responses, cause):
    with pytest.raises(UserError, match=cause):
        load(train("reward_sparse", SMALL)).score(responses)


@pytest.mark.filterwarnings("ignore:.*different from the unwrapped")
def test_an_agent_learns_from_a_learned_reward(train, tmp_path):
    """The task pays for room 1, and the people prefer room 2."""
    rooms = np.eye(3)
    np.savez(tmp_path / "votes", chosen=rooms[[2] * 500], rejected=rooms[[1] * 500])
    run = train("reward_sparse", {"data.path": tmp_path / "votes.npz"})
    agent = train(LEARNS, env=lambda: LearnedReward(Fork(), load(run)))
    assert load(agent).act(0) == 1

    by_id = gym.make("trl_unlearn/LearnedReward-v0", run=str(run), task="toys:ToyFork-v0")
    check_env(by_id.env.env, skip_render_check=True)
    by_id.reset(seed=0)
    by_id.step(0)
    _, reward, _, _, info = by_id.step(0)
    assert (reward, info["task_reward"]) == (load(run).score(rooms)[1], 1)
    with pytest.raises(UserError, match=r"\[n, 3\], not \[1, 5\]"):
        LearnedReward(Fork(), load(run), "observation_action")
