"""A method from another package gets every command, and no other method's way of doing one."""

import json
import sys
from collections import Counter

import numpy as np
import pytest
import torch
from contract_helpers import SMALL
from helpers import ROOT, contents, curves, model_bytes

import trl_unlearn
from trl_unlearn import RunError, UserError, extend
from trl_unlearn.configs.agents import LearnedRewardSection
from trl_unlearn.configs.loading import METHODS
from trl_unlearn.methods import lookup
from trl_unlearn.store.run_folder import RunFolder


@pytest.fixture
def ridge(own_method):
    import ridge_method

    return ridge_method.RidgeMethod


def test_each_built_in_config_has_a_complete_method():
    assert lookup.BUILT_IN.keys() == METHODS.keys()
    for schema in METHODS.values():
        assert lookup.method_of(schema.model_construct()).build


def test_the_example_is_short():
    assert len((ROOT / "examples/own_method/ridge_method.py").read_text().splitlines()) < 100


def test_the_commands_work_on_it(own_method, command, tmp_path):
    (tmp_path / "ridge.yaml").write_text(json.dumps(own_method))
    table = own_method["data"]["path"]
    assert (
        command("train", "ridge.yaml", "seeds=[0,1]", "data.target=TARGET", "--out", "run")[0] == 0
    )
    (_, first), *_, (step, last) = curves(tmp_path / "run/seed_0")["train/rmse"]
    assert (step, last) == (40, pytest.approx(0.03, abs=0.02))
    assert last < first
    assert f"seed 0: rmse {last:.4g}" in command("eval", "run", "--data", table)[1]
    weights = trl_unlearn.load(tmp_path / "run/seed_1").weight
    assert torch.allclose(weights, torch.tensor([[3, -0.1]]), rtol=0.03)
    assert "train/rmse" in command("compare", "run")[1]
    assert "is exact" in command("forget", "run", "--user", "3", "--retrain")[1]
    card = (trl_unlearn.export(tmp_path / "run/seed_0") / "README.md").read_text()
    assert card.startswith("# Ridge regression")
    assert "`train/rmse`" in card


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("audit",), "no claim to audit"),
        (("predict", "table.csv"), "a ridge run does not predict"),
        (("add", "table.csv"), "is a ridge run"),
        (("eval", "--gif", "a.gif"), "plays no episodes"),
        (("forget", "--user", "3", "--method", "eubo"), "others take --retrain"),
        (("forget", "--user", "nobody", "--retrain"), "has no"),
    ],
)
def test_what_it_lacks_is_refused(own_method, train, command, arguments, message):
    run = train(own_method)
    before = contents(run)
    status, _, error = command(arguments[0], run, *arguments[1:])
    assert (status, contents(run)) == (2, before)
    assert message in error


def test_a_run_names_the_method_that_is_not_installed(own_method, train, monkeypatch):
    run = train(own_method)
    monkeypatch.undo()
    with pytest.raises(UserError, match="a package that is installed here; got 'ridge'") as refusal:
        trl_unlearn.load(run)
    assert "damaged" not in str(refusal.value)


def test_a_method_that_does_not_say_what_its_files_hold_is_refused(
    ridge, own_method, train, monkeypatch
):
    monkeypatch.setattr(ridge, "__abstractmethods__", frozenset({"personal_parts"}))
    with pytest.raises(UserError, match="incomplete: it has no personal_parts"):
        train(own_method)


def test_the_parts_that_it_calls_personal_stay_private(ridge, own_method, train, monkeypatch):
    monkeypatch.setattr(ridge, "personal_parts", lambda *_: [("a mean", ("layer", "bias"))])
    run = train(own_method)
    assert b"layer/bias" not in (run / "model.safetensors").read_bytes()
    with pytest.raises(UserError, match=r"personal data.*a mean"):
        trl_unlearn.export(run)
    card = trl_unlearn.export(run, with_personal_data=True) / "README.md"
    assert "no training rows" not in card.read_text()


def test_there_is_no_receipt_if_it_keeps_the_persons_rows(ridge, own_method, train, monkeypatch):
    run, copy_inputs = train(own_method), ridge.copy_inputs
    monkeypatch.setattr(
        ridge,
        "copy_inputs",
        lambda own, old, to: copy_inputs(own, old, to._replace(user_filter=bool)),
    )
    before = contents(run)
    with pytest.raises(RunError, match=r"has kept their records from data\.path"):
        trl_unlearn.forget(run, "3", retrain=True)
    assert contents(run) == before


def test_a_deletion_leaves_none_of_its_old_inputs(own_method, train):
    run = RunFolder(train(own_method))
    (run.inputs / "by" / "3").mkdir(parents=True)
    (run.inputs / "by" / "3" / "notes.txt").write_text("what person 3 said")
    receipt = trl_unlearn.forget(run.path, "3", retrain=True)
    assert any("from another package" in line for line in receipt["outside"])
    assert not list(run.inputs.glob("*"))


def test_its_card_and_curves_have_its_own_meanings(own_method, train):
    run = train(own_method)
    card = (trl_unlearn.export(run) / "README.md").read_text().encode()
    for text in (card, next(run.glob("events.out.*")).read_bytes()):
        assert b"error on the training rows" in text
        assert b"Bayesian" not in text


def test_its_inputs_are_private_however_it_makes_their_folder(
    ridge, own_method, train, monkeypatch
):
    def save(folder):
        folder.inputs.mkdir(parents=True)

    read = ridge.training_rows
    monkeypatch.setattr(ridge, "training_rows", lambda *given: (read(*given)[0], save))
    assert (train(own_method) / "private").stat().st_mode & 0o777 == 0o700


def test_there_is_no_receipt_if_the_person_still_visits(ridge, own_method, train, monkeypatch):
    monkeypatch.setattr(ridge, "visitors", lambda *_: Counter({"3": 1}))
    with pytest.raises(RunError, match="has kept their records from its episodes"):
        trl_unlearn.forget(train(own_method), "3", retrain=True)


def test_a_key_that_names_a_run_makes_it_a_parent():
    class Paid(extend.RunConfig):
        reward: LearnedRewardSection = LearnedRewardSection(run="votes")

    assert Paid(method="paid").parent_runs() == {"reward.run": "votes"}


@pytest.mark.parametrize(
    ("name", "answer", "message"),
    [
        ("member_state", {"adam": {0: torch.zeros(1)}}, r"member_state\.adam` has the key 0"),
        ("model", {"step": 1, "rows": np.zeros(1)}, r"model\.rows` is neither a tensor nor JSON"),
        ("model", {}, "should have the job's `step`"),
        ("model", {"step": 1, "privacy": "high"}, "reserved key 'privacy'"),
        ("take_metrics", [], "one Metrics for each seed"),
        ("personal_parts", ["layer"], "pairs of a description and a tuple"),
        ("personal_parts", [("the layer", "layer")], "pairs of a description and a tuple"),
        ("build", None, "should return a Setup"),
    ],
)
def test_an_authors_slip_is_named_at_once(
    ridge, own_method, train, monkeypatch, name, answer, message
):
    owner = ridge if hasattr(ridge, name) else sys.modules[ridge.__module__].RidgeJob
    monkeypatch.setattr(owner, name, lambda *_: answer)
    with pytest.raises(UserError, match=message):
        train(own_method, "steps=1000000000")


def test_row_numbers_are_not_carried_over_from_a_run_of_several_seeds(own_method, train):
    run = train(own_method, "seeds=[0,1]", "data.user_column=null")
    trl_unlearn.forget(run, "3", by_row=True, retrain=True)
    with pytest.raises(UserError, match="row"):
        train(run / "config.yaml")


@pytest.fixture
def paid_child(ridge, own_method, train, monkeypatch):
    """A reward run, and a run of the example method that names it in `reward.run`."""

    class Paid(ridge.config):
        reward: LearnedRewardSection = LearnedRewardSection()

    monkeypatch.setattr(ridge, "config", Paid)
    parent = train("reward_sparse", SMALL["reward_sparse"], "privacy.epsilon=null")
    return parent, train(own_method, {"reward.run": parent})


def test_a_rebuild_renews_its_copy_of_a_reward_model(paid_child):
    parent, child = paid_child
    assert trl_unlearn.forget(parent, "3", retrain=True, rebuild=True)["rebuilt"]
    assert model_bytes(child / "private/parents/reward.run") == model_bytes(parent)


def test_it_is_not_rebuilt_with_the_rows_of_whom_its_parent_forgot(ridge, paid_child, monkeypatch):
    (parent, child), copy_inputs = paid_child, ridge.copy_inputs
    monkeypatch.setattr(
        ridge,
        "copy_inputs",
        lambda own, old, to: copy_inputs(own, old, to._replace(user_filter=bool)),
    )
    result = trl_unlearn.forget(parent, "3", retrain=True, rebuild=True)
    assert "has kept their records" in result["out_of_date"][str(child)]
