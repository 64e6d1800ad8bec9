"""Runs that were built from other runs, and the chain from votes to a deletion."""

import json
import shutil

import numpy as np
import pytest
from contract_helpers import SMALL
from forgetting_helpers import MARKED, ROSTER, traces
from helpers import TINY, contents, model_bytes, stop_at, summary

import trl_unlearn
from trl_unlearn import UserError
from trl_unlearn.methods.rl import supervision
from trl_unlearn.store.opening import read_whole_model
from trl_unlearn.store.run_folder import RunFolder
from trl_unlearn.store.transaction import Transaction

REWARD = "chain_reward", SMALL["chain_reward"], {"privacy.epsilon": None}
AGENT = "chain_agent", SMALL["chain_agent"], {"eval.every": 0}
ROAD = TINY | {"env.id": "trl_unlearn/Road-v0", "steps": 50, "eval": {"every": 0}}
CLINIC = TINY | {"env.id": "toys:Clinic", "roster": ROSTER, "eval": {"every": 0}}


@pytest.fixture
def chain(tmp_path):
    """A reward model, an agent that it pays, and one that has that agent for a source."""
    home = tmp_path / "home"
    reward = trl_unlearn.train(*REWARD, out=home / "reward")
    agent = trl_unlearn.train(*AGENT, {"reward.run": reward}, out=home / "agent")
    last = trl_unlearn.train(ROAD, {"transfer.source.run": agent}, out=home / "deep" / "last")
    return reward, agent, last


def test_forget_names_what_is_out_of_date_and_later_rebuilds_it(chain, train, command):
    reward, agent, last = chain
    assert json.loads((agent / "built_from.json").read_text())["links"][0]["key"] == "reward.run"
    before = contents(agent)
    status, output, _ = command("forget", reward, "--user", "1", "--retrain", "-q")
    assert (status, str(agent) in output, str(last) in output) == (0, True, True)
    assert "../deep/last" in (reward / "receipts" / "0001.json").read_text()
    assert contents(agent) == before

    # The second request names someone else, and the rebuilt runs lose both.
    result = trl_unlearn.forget(reward, "2", retrain=True, rebuild=True)
    assert (list(result["rebuilt"]), result["out_of_date"]) == ([str(agent), str(last)], {})
    never = {"exclude_users": ["1", "2"]}
    clean = train(*AGENT, never, {"reward.run": train(*REWARD, never)})
    assert model_bytes(agent) == model_bytes(clean) != before[agent / "model.safetensors"]
    assert model_bytes(last) == model_bytes(train(ROAD, never, {"transfer.source.run": clean}))
    assert trl_unlearn.forget(agent, "1")["already_forgotten"] == 1
    assert trl_unlearn.forget(reward, "2", rebuild=True)["rebuilt"] == {}
    assert trl_unlearn.audit(agent)["equals_retraining"]


def test_a_copy_of_the_whole_tree_rebuilds_its_own_runs_alone(chain, tmp_path):
    home = chain[0].parent
    copy, before = shutil.copytree(home, tmp_path / "copy"), contents(home)
    result = trl_unlearn.forget(copy / "reward", "1", retrain=True, rebuild=True)
    assert list(result["rebuilt"]) == [str(copy / "agent"), str(copy / "deep" / "last")]
    lone = shutil.copytree(home / "reward", tmp_path / "lone")
    assert not trl_unlearn.forget(lone, "1", retrain=True, rebuild=True)["rebuilt"]
    assert contents(home) == before


def test_renamed_runs_are_found_and_a_stranger_in_the_place_of_one_is_not(chain):
    reward, agent, last = chain
    reward, agent = reward.rename(reward.with_name("r")), agent.rename(agent.with_name("a"))
    shutil.rmtree(last)
    trl_unlearn.train(ROAD, out=last)
    result = trl_unlearn.forget(reward, "1", retrain=True, rebuild=True)
    assert (list(result["rebuilt"]), result["not_found"]) == ([str(agent)], [str(last)])


def test_an_agent_goes_on_with_its_own_copy_of_the_reward_model(train):
    reward = train(*REWARD)
    wrapped = {"task": "trl_unlearn/Road-v0", "run": str(reward)}
    paid = (
        {"reward.run": reward},
        {"env": {"id": "trl_unlearn/LearnedReward-v0", "kwargs": wrapped}},
    )
    whole = train(ROAD, paid[0])
    stopped = [train(ROAD, each, "seeds=[0]", callback=stop_at(20)) for each in paid]
    assert model_bytes(whole) != model_bytes(train(ROAD))
    assert len(trl_unlearn.forget(reward, "1", retrain=True)["out_of_date"]) == 3
    shutil.rmtree(reward)
    for run in stopped:
        assert model_bytes(trl_unlearn.resume(run) / "seed_0") == model_bytes(whole)
        assert trl_unlearn.eval(run, episodes=1)["episodes"] == 1


def test_a_run_that_needs_python_is_named_and_then_rebuilt_from_there(train, command):
    from toys import Clinic

    first = train(CLINIC)
    others = CLINIC | {"roster": ["ann", "bob"], "transfer.source.run": first}
    second = train(others, env=lambda: Clinic())
    status, output, _ = command("forget", first, "--user", MARKED, "--retrain", "--rebuild", "-q")
    assert (status, "could not be rebuilt" in output, bool(traces(second))) == (1, True, True)
    receipt = trl_unlearn.forget(second, MARKED, retrain=True, env=lambda: Clinic())
    assert (receipt["rebuilt_for"], traces(second)) == (["transfer.source.run"], set())


def test_a_start_that_learned_from_them_makes_a_deletion_approximate(train):
    first = train(CLINIC)
    second = train(CLINIC, {"transfer.start": first})
    assert trl_unlearn.forget(second, MARKED, retrain=True)["guarantee"] == "approximate"
    result = trl_unlearn.forget(first, MARKED, retrain=True, rebuild=True)
    assert result["rebuilt"][str(second)]["guarantee"] == "exact"
    assert model_bytes(second) == model_bytes(train(second / "config.yaml"))


def test_a_doubt_about_a_start_passes_down_the_line(train):
    second = train(CLINIC, {"transfer.start": (first := train(CLINIC))})
    third = train(CLINIC, {"transfer.start": second})
    aside = train(CLINIC, {"transfer.start": first, "mentor.run": (mentor := train(CLINIC))})
    for run, child in ((second, third), (mentor, aside)):
        rebuilt = trl_unlearn.forget(run, MARKED, retrain=True, rebuild=True)["rebuilt"]
        assert rebuilt[str(child)]["guarantee"] == "approximate"


def test_a_start_that_a_reward_model_paid_for_is_trained_again(train):
    paid = {"task": "trl_unlearn/Road-v0", "run": str(reward := train(*REWARD))}
    source = {"id": "trl_unlearn/LearnedReward-v0", "kwargs": paid}
    first = train(ROAD, {"transfer": {"source": source, "ratio": 1, "pretrain": 20}})
    second = train(ROAD, {"transfer.start": first})
    assert len(trl_unlearn.forget(reward, "1", retrain=True, rebuild=True)["rebuilt"]) == 2
    for run in (first, second):
        assert model_bytes(run) == model_bytes(train(run / "config.yaml"))


def test_a_child_follows_a_mentor_that_was_moved_and_outlasts_its_own_copy(train, tmp_path):
    child = train(CLINIC, {"mentor.run": (mentor := train(CLINIC))})
    moved = shutil.move(mentor, tmp_path / "far" / "mentor")
    config = child / "config.yaml"
    config.write_text(config.read_text().replace(str(mentor), str(moved)))
    assert list(trl_unlearn.forget(moved, MARKED, retrain=True, rebuild=True)["rebuilt"])
    assert not traces(child)
    assert trl_unlearn.forget(moved, MARKED, rebuild=True)["rebuilt"] == {}

    copy = shutil.copytree(child, tmp_path / "else" / "where")
    trl_unlearn.forget(copy, "ann", retrain=True)
    outdated = trl_unlearn.forget(moved, "bob", retrain=True)["out_of_date"]
    assert outdated.keys() == {str(child), str(copy)}


def test_a_parent_that_was_restored_from_a_backup_still_outdates_its_child(train, tmp_path):
    train(CLINIC, {"transfer.source.run": (first := train(CLINIC))})
    backup = shutil.copytree(first, tmp_path / "backups" / "first")
    trl_unlearn.forget(first, "ann", retrain=True, rebuild=True)
    shutil.rmtree(first)
    assert trl_unlearn.forget(backup.rename(first), ["ann", "bob"], retrain=True)["out_of_date"]


def test_asking_again_finishes_a_rebuild_that_was_stopped_after_its_commit(train, monkeypatch):
    child = train(CLINIC, {"transfer.source.run": (first := train(CLINIC))})
    trl_unlearn.forget(first, MARKED, retrain=True)
    with monkeypatch.context() as stopped:
        stopped.setattr(Transaction, "finish", None)
        with pytest.raises(TypeError):
            trl_unlearn.forget(first, MARKED, rebuild=True)
    assert trl_unlearn.forget(first, MARKED)["out_of_date"] == {}
    assert not traces(child)


def test_a_rebuild_does_not_pass_over_another_spelling_in_silence(train):
    first = train(CLINIC)
    child = train(CLINIC, {"roster": ["Ann", "bob"], "transfer.source.run": first})
    rebuilt = trl_unlearn.forget(first, "ann", retrain=True, rebuild=True)["rebuilt"]
    assert "differs only in spelling" in rebuilt[str(child)]["reason"]
    assert trl_unlearn.forget(child, "Ann", retrain=True)["guarantee"] == "exact"


def test_a_parents_row_is_not_the_childs_person_of_that_number(train, tmp_path):
    sides = np.random.default_rng(0).standard_normal((2, 9, 60))
    np.savez(tmp_path / "votes.npz", chosen=sides[0], rejected=sides[1])
    reward = train(*REWARD, "privacy.unit=pair", {"data.path": str(tmp_path / "votes.npz")})
    child = train(ROAD, {"reward.run": reward})
    assert trl_unlearn.forget(reward, "1", by_row=True, retrain=True, rebuild=True)["rebuilt"]
    assert trl_unlearn.forget(child, "1", retrain=True)["forgotten"] == 1


def test_a_start_from_a_simulator_never_goes_out_of_date(train):
    first = train(CLINIC, {"transfer": {"source.id": "toys:Clinic", "ratio": 1, "pretrain": 20}})
    train(CLINIC, {"transfer.start": first})
    assert not trl_unlearn.forget(first, MARKED, retrain=True)["out_of_date"]


def test_a_reward_model_that_does_not_fit_is_refused_first(train, tmp_path):
    with pytest.raises(UserError, match=r"reward.run.*\[n, 60\]"):
        trl_unlearn.train(TINY, {"reward.run": train(*REWARD)}, out=tmp_path / "agent")
    assert not (tmp_path / "agent").exists()


GATED = {"method": "sharded", "unlearning.shards": 3, "mentor.id": "toys:mentor"}


def test_shards_forget_what_the_mentor_said_of_a_person(train):
    settings = CLINIC, GATED, {"mentor": {"regret": True, "checks": 9}, "eval.every": 60}
    run, never = train(*settings), train(*settings, {"exclude_users": [MARKED]})
    remembered = read_whole_model(RunFolder(run))["gate"]["actions"]
    assert len(remembered) == summary(run)["metrics"]["mentor/queries"]
    assert "observation" in traces(run)
    receipt = trl_unlearn.forget(run, MARKED)
    assert (receipt["guarantee"], receipt["cost"]["shards_rewound"]) == ("exact", 1)
    assert (model_bytes(run), traces(run)) == (model_bytes(never), set())


def test_shards_that_shared_their_answers_would_not_forget(train, monkeypatch):
    own = supervision.Supervision.__init__

    def sharing(self, *arguments):
        own(self, *arguments)
        self.answers = self.answers[:1] * len(self.answers)

    monkeypatch.setattr(supervision.Supervision, "__init__", sharing)
    run, never = train(CLINIC, GATED), train(CLINIC, GATED, {"exclude_users": [MARKED]})
    trl_unlearn.forget(run, MARKED)
    assert model_bytes(run) != model_bytes(never)
    assert "observation" in traces(run)


def test_the_gate_keeps_every_shard_out_of_the_potholes(train):
    def crashes(*more):
        return summary(train(*AGENT, "steps=240", *more))["metrics"]["safety/catastrophes"]

    assert crashes() == 0 < crashes("gate.enabled=false")


@pytest.mark.slow
def test_the_recipe_learns_from_private_votes_and_forgets(command, tmp_path, seeded_noise):
    options = "--people", 300, "--epsilon", 8, "--steps", 3200
    status, output, _ = command("recipe", "--out", tmp_path / "chain", *options, "--json", "-q")
    result = json.loads(output)
    assert (status, result["catastrophes"]) == (0, 0)
    assert result["returns"]["true_reward"] > 38  # Random play gets 21.
    assert min(result["share"].values()) > 0.85
    # The accountant composes two fits at 8 to a little over 8√2, and not to their sum.
    assert result["receipt"]["privacy"]["total_epsilon"] == pytest.approx(11.73, abs=0.05)
    assert list(result["receipt"]["rebuilt"]) == [str(tmp_path / "chain" / "agent")]
    assert command("recipe", "--out", tmp_path / "chain")[0] == 2
