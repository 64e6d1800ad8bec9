"""Run folders that releases wrote. They must open in every later one: never regenerate them."""

import shutil

import bayes_helpers
import numpy as np
import pytest
from forgetting_helpers import MARKED, traces, write_csv
from helpers import TESTS, TINY, curves, summary

import trl_unlearn
from trl_unlearn.configs.loading import METHODS
from trl_unlearn.core.state import load_state
from trl_unlearn.store.opening import open_run


@pytest.fixture
def stored(tmp_path):
    return lambda name: shutil.copytree(TESTS / "stored_runs" / name, tmp_path / name)


def test_an_agent_of_format_1_acts_and_resumes(stored):
    run = stored("format_1_rwt_dqn")
    q_values = trl_unlearn.load(run / "seed_1").q_values([0.1, 0, -0.05, 0.2])
    assert q_values == pytest.approx([0.4310602843761444, 0.45599251985549927], rel=1e-4)
    assert len(trl_unlearn.eval(run, episodes=1)["runs"]) == 2

    before = curves(run / "seed_1")["train/base_loss"]
    assert summary(trl_unlearn.resume(run))["finished"]
    after = curves(run / "seed_1")["train/base_loss"]
    assert after[: len(before)] == before
    assert (before[-1][0], after[-1][0]) == (50, 120)


@pytest.mark.parametrize(
    ("name", "responses", "rewards"),
    [
        ("format_1_reward_lora", [["yes", "no"], "Well?"], [0.021287, 0.009282]),
        ("format_1_reward_sparse", [np.eye(4)], [10.729107, 0.0, 9.221607, 0.0]),
    ],
)
def test_a_reward_model_of_format_1_scores_and_resumes(stored, name, responses, rewards):
    run = stored(name)
    assert trl_unlearn.load(run).score(*responses) == pytest.approx(rewards, abs=1e-5)
    before = summary(run)
    assert trl_unlearn.eval(run)["loss"] == pytest.approx(before["metrics"]["eval/loss"], rel=1e-4)
    after = summary(trl_unlearn.resume(run))["privacy"]
    assert after["noise"] == before["privacy"]["noise"]
    assert before["privacy"]["epsilon"] < after["epsilon"] <= after["budget"]


@pytest.mark.parametrize(
    ("name", "q_values"),
    [
        ("format_1_sharded", [0.250561, 0.174607]),
        ("format_1_logged", [-0.096107, -0.396699]),
        ("format_1_noisy", [0.794176, 1.444245]),
    ],
)
def test_a_run_of_format_1_that_forgot_someone_forgets_again_and_goes_on(stored, name, q_values):
    run = stored(name)
    assert trl_unlearn.load(run).q_values([0.2, 0.6]) == pytest.approx(q_values, abs=1e-5)
    assert "observation" in traces(run)
    receipt = trl_unlearn.forget(run, ["bob", MARKED])
    assert (receipt["guarantee"], receipt["already_forgotten"]) == ("exact", 1)
    assert summary(trl_unlearn.resume(run, steps=200))["step"] == 200
    assert not traces(run)


def test_a_bayesian_flow_of_format_1_predicts_resumes_and_forgets(stored):
    run = stored("format_1_bayes_flow")
    (chances,) = trl_unlearn.load(run).predict([[0.5, 5e4, "York"]])
    assert chances == pytest.approx([0.050283, 0.636526, 0.034076, 0.279115], abs=1e-5)
    assert summary(trl_unlearn.resume(run))["finished"]
    trl_unlearn.forget(run, bayes_helpers.MARKED, method="sites")
    assert not bayes_helpers.traces(run)


def test_a_bayesian_run_of_format_1_without_rows_still_knows_them(stored, tmp_path):
    run = stored("format_1_bayes_no_rows")
    (chances,) = trl_unlearn.load(run).predict([[0.5, 5e4, "York"]])
    assert chances == pytest.approx([0.00638, 0.943849, 0.006344, 0.043428], abs=1e-5)
    rows = write_csv(tmp_path / "people.csv", bayes_helpers.people(30))
    receipt = trl_unlearn.forget(run, ["p0", bayes_helpers.MARKED], rows=rows)
    assert (receipt["forgotten"], receipt["already_forgotten"]) == (1, 1)
    assert not bayes_helpers.traces(run)


def test_a_language_model_of_format_2_scores_resumes_and_keeps_its_account(stored):
    run = stored("format_2_dpo")
    scores = trl_unlearn.load(run).score(["yes", "no"], "well")
    assert scores == pytest.approx([0.005515, -0.009695], abs=1e-5)
    assert summary(trl_unlearn.resume(run))["finished"]
    assert trl_unlearn.forget(run, "p2")["certified"]["people"] == 2
    spent = trl_unlearn.forget(run, "p3", retrain=True)["privacy"]
    assert (spent["fits"], spent["total_epsilon"]) == (3, pytest.approx(15, abs=0.5))


def test_every_method_has_a_stored_run():
    configs = (TESTS / "stored_runs").glob("format_*/**/summary.json")
    assert {summary(path.parent)["method"] for path in configs} == set(METHODS)


@pytest.mark.parametrize(
    ("name", "observation", "q_values"),
    [
        ("format_1_tabular", [1, 0], [2.029345, 2.08128]),
        ("format_1_kernel", [0.2, 0.6], [1.624744, 0.224347]),
        ("format_1_mentored", [0.2, 0.6], [0.038896, 0.672957, 0.489336]),
        ("format_1_hedge", [0.2, 0.6], [0.003465, 0.992826, 0.002382]),
        ("format_1_gated_dqn", [0.2, 0.6], [-0.16892, -0.179497, -0.010845]),
    ],
)
def test_a_planner_or_imitator_of_format_1_acts_resumes_and_forgets(
    stored, name, observation, q_values
):
    run = stored(name)
    assert trl_unlearn.load(run).q_values(observation) == pytest.approx(q_values, abs=1e-5)
    assert summary(run)["step"] < summary(trl_unlearn.resume(run))["step"] == 120
    assert "id" in traces(run)
    assert trl_unlearn.forget(run, MARKED, retrain=True)["guarantee"] == "exact"
    assert not traces(run)


def test_a_gp_and_a_bayesian_reward_of_format_1_predict_and_forget(stored):
    gp, reward = stored("format_1_bayes_gp"), stored("format_1_bayes_reward")
    assert trl_unlearn.load(gp).predict([[0.2, 0.6]]) == pytest.approx([0.124841], abs=1e-5)
    assert trl_unlearn.load(reward).score([[1] * 20]) == pytest.approx([-1.430698], abs=1e-5)
    for run in (gp, reward):
        assert trl_unlearn.forget(run, "1", method="sites")["forgotten"] == 1


def test_a_run_of_format_1_with_an_added_batch_forgets_someone_in_it(stored):
    run = stored("format_1_added")
    q_values = trl_unlearn.load(run).q_values([0.2, 0.6])
    assert q_values == pytest.approx([-0.015988, 0.561399], abs=1e-5)
    assert trl_unlearn.forget(run, MARKED)["cost"]["shards_rewound"] == 1
    assert not traces(run)


def test_a_chain_of_format_1_keeps_its_links_and_its_privacy_account(stored):
    chain = stored("format_1_chain")
    q_values = trl_unlearn.load(chain / "agent").q_values(7)
    assert q_values == pytest.approx([0.195961, 0.70833, 0.304244], abs=1e-5)
    assert trl_unlearn.forget(chain / "agent", "0")["already_forgotten"] == 1
    receipt = trl_unlearn.forget(chain / "reward", "1", retrain=True, rebuild=True)
    assert receipt["privacy"]["total_epsilon"] == pytest.approx(6, abs=0.01)
    assert list(receipt["rebuilt"]) == [str(chain / "agent")]


def test_a_run_of_format_2_keeps_its_receipt_and_its_exclusions(stored):
    run = stored("format_2_logged")
    q_values = trl_unlearn.load(run).q_values([0.2, 0.6])
    assert q_values == pytest.approx([-0.144905, -0.485022], abs=1e-5)
    assert open_run(run)[1].exclude_users == ["hal"]
    receipt = trl_unlearn.forget(run, ["bob", MARKED])
    assert (receipt["guarantee"], receipt["already_forgotten"]) == ("exact", 1)
    assert "Reference: R-1" in (run / "receipts" / "0001.txt").read_text()
    assert not traces(run)


def test_a_model_of_format_2_with_private_rows_acts_resumes_and_forgets(stored):
    run = stored("format_2_kernel")
    q_values = trl_unlearn.load(run).q_values([0.2, 0.6])
    assert q_values == pytest.approx([2.426436, 0.736573], abs=1e-5)
    assert summary(trl_unlearn.resume(run))["finished"]
    assert trl_unlearn.forget(run, MARKED, retrain=True)["guarantee"] == "exact"
    assert not traces(run)


def test_a_reward_model_of_format_2_keeps_its_noisy_count(stored):
    run = stored("format_2_reward")
    rewards = trl_unlearn.load(run).score(np.eye(3))
    assert rewards == pytest.approx([0.031618, 0.034871, -0.034857], abs=1e-5)
    before, after = summary(run)["privacy"], summary(trl_unlearn.resume(run))["privacy"]
    assert (after["units"], after["noise"]) == (before["units"], before["noise"])
    assert trl_unlearn.forget(run, MARKED, retrain=True)["privacy"]["fits"] == 2


@pytest.mark.parametrize(
    ("name", "env", "key"),
    [
        ("format_1_gated_dqn", "trl_unlearn/Track-v0", "transfer.start"),
        ("format_1_gated_dqn", "trl_unlearn/Track-v0", "transfer.source.run"),
        ("format_1_sharded", "toys:Clinic", "transfer.source.run"),
        ("format_2_logged", "toys:Clinic", "transfer.source.run"),
        ("format_1_sharded", "toys:Clinic", "mentor.run"),
        ("format_2_kernel", "toys:Clinic", "mentor.run"),
    ],
)
def test_a_run_without_bounds_is_a_start_a_source_or_a_mentor(stored, train, name, env, key):
    older = stored(name)
    keys = {"env.id": env, key: older, "steps": 20, "eval.every": 0}
    if key == "transfer.start":  # Its weights are for unscaled inputs.
        with pytest.raises(trl_unlearn.UserError, match="has standardise=False"):
            train(TINY, keys)
        keys["standardise"] = False
    run = train(TINY, keys)
    assert summary(run)["finished"]
    spaces = [load_state(each / "model.safetensors")["spaces"] for each in (older, run)]
    assert ["low" in each["observations"] for each in spaces] == [False, True]


def test_a_sac_agent_of_format_2_acts_resumes_and_forgets(stored):
    run = stored("format_2_sac")
    assert trl_unlearn.load(run).act([0.8, -0.5]).ravel() == pytest.approx(
        [0.179075, -0.00411], abs=1e-5
    )
    assert summary(run)["step"] < summary(trl_unlearn.resume(run))["step"] == 120
    assert trl_unlearn.forget(run, "0", retrain=True)["guarantee"] == "exact"


def test_an_iql_agent_of_format_2_acts_is_estimated_forgets_and_goes_on(stored):
    run = stored("format_2_iql")
    assert trl_unlearn.load(run).act({"level": 0.5}) == pytest.approx(
        {"action_0": 0.4686, "action_1": -487.5316}, rel=1e-3
    )
    assert trl_unlearn.eval(run)["logged_return"] == summary(run)["metrics"]["eval/logged_return"]
    assert trl_unlearn.forget(run, "p3")["guarantee"] == "exact"
    assert summary(trl_unlearn.resume(run, steps=16))["step"] == 16


@pytest.mark.parametrize(
    ("name", "q_values", "person"),
    [
        ("format_2_align", [0.036019, -0.007775, -0.009163], "0"),
        ("format_2_aligned", [0.093044, 0.004798, -0.11854], "p2"),
        ("format_2_aligned_private", [0.078333, 0.00369, -0.107313], "p2"),
    ],
)
def test_an_aligned_agent_of_format_2_acts_resumes_and_forgets(stored, name, q_values, person):
    run = stored(name)
    assert trl_unlearn.load(run).q_values([0.2, -0.1]) == pytest.approx(q_values, abs=1e-5)
    assert not summary(run)["finished"]
    assert summary(trl_unlearn.resume(run))["finished"]
    assert trl_unlearn.forget(run, person, retrain=True)["guarantee"] == "exact"


def test_an_image_agent_of_format_2_acts_and_resumes_from_its_blocks_of_replay(stored):
    run = stored("format_2_boards")
    q_values = trl_unlearn.load(run).q_values(np.dstack([np.eye(5, dtype=bool)] * 2))
    assert q_values == pytest.approx([-0.024384, -0.352775, -0.477042], abs=1e-5)
    (block,) = (run / "private" / "blocks").iterdir()
    before = block.read_bytes()
    assert summary(run)["step"] < summary(trl_unlearn.resume(run))["step"] == 2200
    assert block.read_bytes() == before
    assert trl_unlearn.forget(run, "bob", retrain=True)["guarantee"] == "exact"
    assert block.read_bytes() != before
