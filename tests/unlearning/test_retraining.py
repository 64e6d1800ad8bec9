"""`forget` on the runs that have no method of their own."""

import json
import re
import shutil

import numpy as np
import pytest
from forgetting_helpers import MARKED, ROSTER, logged_rows, traces, write_csv
from helpers import TINY, TINY_PLANNER, contents, curves, model_bytes, stop_at, summary
from reward_helpers import tiny_text, write_rows
from toys import Clinic

import trl_unlearn
from trl_unlearn import RunError, UserError
from trl_unlearn.core.log import Log
from trl_unlearn.core.preferences import Preferences

CLINIC = {"env.id": "toys:Clinic", "roster": ROSTER}
IMITATOR = {"method": "mentored", "steps": 40, "imitation.pretrain": 2, "network.hidden": [8]}


def settings_of(kind, folder):
    log = write_csv(folder / "log.csv", logged_rows())
    return {
        "seeds": TINY | CLINIC | {"seeds": [1, 2]},
        "pretrained": TINY | CLINIC | {"transfer": {"source.path": log, "pretrain": 20}},
        "kernel": TINY_PLANNER | CLINIC | {"method": "kernel", "transfer": {"source.path": log}},
        "imitator": IMITATOR | CLINIC | {"mentor": {"id": "toys:mentor", "demonstrations": log}},
    }[kind]


@pytest.mark.parametrize("kind", ["seeds", "pretrained", "kernel", "imitator"])
def test_an_agent_is_trained_again_from_its_own_copies(kind, train, tmp_path):
    settings = settings_of(kind, tmp_path)
    run, never = train(settings), train(settings, {"exclude_users": [MARKED]})
    (tmp_path / "log.csv").unlink()
    assert "observation" in traces(run)
    receipt = trl_unlearn.forget(run, MARKED, retrain=True)
    assert (receipt["guarantee"], receipt["method"]) == ("exact", "retrain")
    assert not traces(run)
    for seed in ["seed_1", "seed_2"] if kind == "seeds" else [""]:
        assert model_bytes(run / seed) == model_bytes(never / seed)
        assert curves(run / seed) == curves(never / seed)


def test_the_search_finds_a_person_who_was_left_in_a_copy(train, tmp_path, monkeypatch):
    run = train(settings_of("imitator", tmp_path))
    monkeypatch.setattr(Log, "only", lambda log, _user_filter: log)
    with pytest.raises(RunError, match="has kept their records"):
        trl_unlearn.forget(run, MARKED, retrain=True)
    monkeypatch.setattr("trl_unlearn.unlearning.retraining.require_gone", lambda *_: None)
    trl_unlearn.forget(run, MARKED, retrain=True)
    assert {"id", "observation"} <= traces(run)


def test_a_run_without_a_copy_of_its_demonstrations_reads_the_file(train, tmp_path):
    settings = settings_of("imitator", tmp_path) | {"roster": ["ann"]}
    run = train(settings)
    (run / "private" / "demonstrations.safetensors").unlink()
    trl_unlearn.forget(run, MARKED, retrain=True)
    assert model_bytes(run) == model_bytes(train(settings, {"exclude_users": [MARKED]}))


def test_a_stopped_run_is_trained_to_where_it_stood_and_resumes_without_them(train):
    run = train(TINY, CLINIC, callback=stop_at(50))
    trl_unlearn.forget(run, MARKED, retrain=True)
    assert summary(run)["step"] == 50
    trl_unlearn.resume(run)
    assert model_bytes(run) == model_bytes(train(TINY, CLINIC, {"exclude_users": [MARKED]}))


def test_the_cost_is_told_and_the_terminal_may_agree(train, command, monkeypatch):
    run = train(TINY)
    before = contents(run)
    status, _, error = command("forget", run, "--user", "9999", "--retrain")
    assert (status, "has no '9999'" in error) == (2, True)
    status, _, error = command("forget", run, "--user", "1")
    assert (status, "120 steps" in error, "--retrain" in error) == (2, True, True)
    monkeypatch.setattr("sys.stdin.isatty", lambda: True)
    monkeypatch.setattr("typer.confirm", lambda *_, **__: False)
    assert command("forget", run, "--user", "1")[0] == 2
    assert contents(run) == before
    monkeypatch.setattr("typer.confirm", lambda *_, **__: True)
    status, output, _ = command("forget", run, "--user", "1", "-q")
    assert (status, "120 steps again" in output) == (0, True)


def test_a_mentor_that_fails_leaves_the_run_as_it_was(train):
    answers = iter([0] * 40)
    run = train(IMITATOR, CLINIC, "gate.radius=0", mentor=lambda _seen: next(answers))
    before = contents(run)
    with pytest.raises(RunError, match=r"nothing in .* has changed"):
        trl_unlearn.forget(run, MARKED, retrain=True, mentor=lambda _seen: next(answers))
    assert contents(run) == before


def votes(path):
    chosen, rejected = np.random.default_rng(0).random((2, len(ROSTER), 3), np.float32)
    chosen[np.array(ROSTER) == MARKED, 0] = Clinic.SEEN
    rejected[10] = chosen[10]  # A pair that is stored, though it is not learned from.
    np.savez(path, chosen=chosen, rejected=rejected, user_id=ROSTER)
    return {"method": "reward", "steps": 4, "data": {"path": path, "test_path": path}}


def test_a_refitted_reward_model_adds_up_its_privacy(train, tmp_path, command):
    run = train(votes(tmp_path / "votes.npz"), "privacy={epsilon: 1.5, unit: user, delta: 1e-6}")
    (tmp_path / "votes.npz").unlink()
    assert traces(run) == {"id", "observation"}
    output = command("forget", run, "--user", MARKED, "--retrain")[1]
    assert re.search(r"comes to epsilon 2\.1\d+ and delta 2e-06", output)
    assert not traces(run)
    assert (
        json.loads((run / "private/counts.json").read_text())["train"]["users"]
        == len(set(ROSTER)) - 1
    )
    (run / "receipts" / "0001.json").rename(tmp_path / "handed to the person.json")
    trl_unlearn.forget(run, "ann", retrain=True)
    stored = json.loads((run / "receipts" / "0002.json").read_text())["privacy"]
    assert (stored["fits"], stored["total_epsilon"]) == (3, pytest.approx(2.65, abs=0.05))
    assert stored["total_delta"] == pytest.approx(3e-6)


def test_votes_that_are_merely_left_out_would_stay_in_the_folder(train, tmp_path, monkeypatch):
    def only(pairs, user_filter):
        rows = [row for row, user in enumerate(pairs.users) if user_filter(user)]
        users = [pairs.users[row] for row in rows]
        return Preferences(pairs.items, pairs.chosen[rows], pairs.rejected[rows], users)

    run = train(votes(tmp_path / "votes.npz"), "privacy.epsilon=null")
    monkeypatch.setattr(Preferences, "only", only)
    assert "privacy" not in trl_unlearn.forget(run, MARKED, retrain=True)
    assert traces(run) == {"observation"}


def test_a_text_model_needs_neither_its_file_nor_its_backbone(train, tmp_path, tiny_model):
    rows = [
        {"user_id": user, "chosen": f"{user} says yes", "rejected": "no" * (1 + at % 3)}
        for at, user in enumerate(ROSTER)
    ]
    backbone = shutil.copytree(tiny_model("bert"), tmp_path / "bert")
    path = write_rows(tmp_path / "votes.jsonl", rows)
    settings = "reward_text", tiny_text(backbone), {"data.path": path, "privacy.epsilon": None}
    run, never = train(*settings), train(*settings, {"exclude_users": [MARKED]})
    path.rename(tmp_path / "elsewhere")
    shutil.rmtree(backbone)
    trl_unlearn.forget(run, MARKED, retrain=True)
    assert (model_bytes(run), traces(run)) == (model_bytes(never), set())
    with pytest.raises(UserError, match="no one would be left"):
        trl_unlearn.forget(run, ROSTER, retrain=True)


def test_training_from_the_config_of_a_reward_run_keeps_them_out(train, tmp_path):
    run = train(votes(tmp_path / "votes.npz"), "privacy.epsilon=null")
    trl_unlearn.forget(run, MARKED, retrain=True)
    again = train(run / "config.yaml")
    assert (model_bytes(again), traces(again)) == (model_bytes(run), set())


def test_an_id_that_only_looks_the_same_is_explained(train):
    run = train(TINY, {"roster": ["zo\u00eb", "ann"], "steps": 20})
    with pytest.raises(UserError, match=r"zo\\u00eb', which the request spells another way"):
        trl_unlearn.forget(run, "zoe\u0308", retrain=True)
