"""Erasing a labeller: with the model kept, by another private fit, or from saved embeddings."""

import dataclasses
import math

import numpy as np
import pytest
from helpers import contents, curves, model_bytes, stop_at, summary
from reward_helpers import FEATURE_CASES, SMALL, tiny_text, write_rows

from trl_unlearn import UserError, export, forget, resume, sweep
from trl_unlearn.core.errors import NeedsConsentError
from trl_unlearn.core.state import load_state
from trl_unlearn.privacy import accounting
from trl_unlearn.privacy.composition import group_privacy, total_of
from trl_unlearn.privacy.plan import Plan
from trl_unlearn.rewards.text import TextBody

pytestmark = pytest.mark.usefixtures("seeded_noise")

SECRET = "zebra crossing"


@pytest.fixture
def on_texts(train, tiny_model, tmp_path):
    rows = [{"chosen": "a" * n, "rejected": "b" * n, "user_id": f"p{n % 5}"} for n in range(1, 21)]
    rows += [{"chosen": SECRET, "rejected": "c" * n, "user_id": "annabel"} for n in (3, 4)]
    votes = write_rows(tmp_path / "annabel.jsonl", rows)
    keys = {"data": {"path": votes, "test_path": votes}, "batch_size": None}
    return lambda *more, **how: train(
        "reward_text", tiny_text(tiny_model("bert")), keys, *more, **how
    )


def test_a_private_model_is_kept_and_the_person_is_gone_from_every_file(on_texts):
    exported = export(run := on_texts())
    before = model_bytes(run), summary(run), curves(run)
    receipt = forget(run, "annabel")
    assert (model_bytes(run), summary(run), curves(run)) == before
    assert not any(b"annabel" in each or SECRET.encode() in each for each in contents(run).values())
    assert len(load_state(run / "private/checkpoint.safetensors")["job"]["signs"]) == 20
    assert '"pairs": 20' in (run / "private/counts.json").read_text()
    assert (receipt["guarantee"], receipt["weights_unchanged"]) == ("certified", True)
    assert (receipt["certified"]["epsilon"], receipt["certified"]["delta"]) == (2, 1e-7)
    assert receipt["exports_to_recall"] == []
    text = " ".join((run / "receipts/0001.txt").read_text().split())
    assert "weights are unchanged" in text
    assert "within epsilon 2 and delta 1e-07" in text
    assert "**1 certified**" in (export(run, out=exported.parent / "2") / "README.md").read_text()

    two = forget(run, "p1")["certified"]
    assert (two["people"], two["epsilon"], two["each"]["epsilon"]) == (2, 4, 2)
    assert two["delta"] == pytest.approx((1 + math.e**2) * 1e-7)

    exact = forget(run, "annabel", retrain=True)
    assert (exact["guarantee"], len(exact["exports_to_recall"])) == ("exact", 2)
    assert model_bytes(run) != before[0]
    assert forget(run, "annabel", retrain=True)["receipt"] == exact["receipt"]
    assert forget(run, "p2")["certified"]["people"] == 1


@pytest.mark.parametrize("case", ["pursuit", "paper", "dense by user"])
def test_a_stopped_run_goes_on_without_them_on_its_own_plan(train, case):
    keys = "reward_sparse", SMALL, *FEATURE_CASES[case], "privacy.unit=user", "seeds=[0,1]"
    plan = summary(run := train(*keys, callback=stop_at(2)))["privacy"]["noise"]
    assert forget(run, "3")["certified"]["epsilon"] == 2  # The folder holds two models, of 1 each.
    assert summary(resume(run))["finished"]
    assert summary(run)["privacy"]["noise"] == plan
    assert len(curves(run / "seed_0")["privacy/epsilon"]) == 6


@pytest.mark.parametrize("unit", ["pair", "label"])
def test_privacy_for_a_vote_certifies_nothing_of_a_person(train, unit):
    with pytest.raises(NeedsConsentError, match="epsilon 1 once more"):
        forget(train("reward_sparse", SMALL, f"privacy.unit={unit}"), "3")


def test_a_backbone_is_in_the_certificate_and_stays_up_to_date(on_texts):
    first = on_texts()
    second = on_texts({"reward.backbone": export(first)})
    assert forget(second, "p1")["certified"]["epsilon"] == pytest.approx(4, 1e-4)
    assert not forget(first, "p1")["out_of_date"]
    assert forget(first, "p1", retrain=True)["out_of_date"]
    plain = {"reward.backbone": export(on_texts("privacy.epsilon=null"))}
    with pytest.raises(UserError, match=r"budget of 2\. Delete the run, or raise"):
        forget(third := on_texts(plain, "privacy.lifetime_epsilon=2"), "p1")
    assert "only by training again" in (export(third) / "README.md").read_text()


def test_a_sweep_keeps_its_private_models_or_says_that_it_would_not(tmp_path):
    def swept(name, grid):
        sweep("reward_sparse", SMALL, grid=grid, out=tmp_path / name, workers=1)
        return tmp_path / name

    kept = swept("kept", {"privacy.unit": ["user"], "seed": [0, 1]})
    before = [model_bytes(run) for run in sorted(kept.glob("run_*"))]
    forget(kept, "3")
    assert [model_bytes(run) for run in sorted(kept.glob("run_*"))] == before != []
    with pytest.raises(NeedsConsentError, match="also fits 1 private ones again"):
        forget(swept("mixed", {"privacy.unit": ["user", "pair"]}), "3")


def test_a_stopped_run_keeps_the_scaling_that_it_has_paid_for(train, tmp_path):
    chosen, rejected = np.random.default_rng(0).normal(size=(2, 900, 2))
    np.savez(path := tmp_path / "votes.npz", chosen=chosen, rejected=rejected, user_id=range(900))
    run = train({"method": "reward", "steps": 4, "data.path": path}, callback=stop_at(2))
    before = (run / "private/scaling.safetensors").read_bytes()
    forget(run, "7")
    assert summary(resume(run))["finished"]
    assert (run / "private/scaling.safetensors").read_bytes() == before


def test_refits_compose_by_the_accountant_up_to_a_lifetime_budget(train):
    run = train("reward_sparse", SMALL, "reward.sparsity=null", "privacy.lifetime_epsilon=2")
    totals = [forget(run, n, retrain=True)["privacy"]["total_epsilon"] for n in (1, 2, 3)]
    assert totals == pytest.approx(np.sqrt([2, 3, 4]), rel=0.05)
    before = contents(run)
    with pytest.raises(UserError, match="past its lifetime budget of 2"):
        forget(run, 4, retrain=True)
    assert contents(run) == before
    assert forget(run, 4)["certified"]["each"]["total_epsilon"] == totals[-1]
    config = (run / "config.yaml").read_text()
    (run / "config.yaml").write_text(config.replace("lifetime_epsilon: 2", "lifetime_epsilon: 9"))
    (run / "private/receipts/fits.json").unlink()  # Without the account, budgets add up.
    assert forget(run, 5, retrain=True)["privacy"]["total_epsilon"] == pytest.approx(
        totals[-1] + 1, 0.01
    )


@pytest.mark.parametrize("rate", [1.0, 0.1])
def test_the_total_is_no_lower_than_another_accountants(rate):
    from dp_accounting import dp_event, pld

    plan = Plan("dp_sgd", "user", 2.0, 1e-7, 99, 20, rate, 1.0, None, 0, 0.08, "private")
    epsilon, delta = total_of([plan := plan.calibrated()] * 9)
    other = pld.PLDAccountant(value_discretization_interval=1e-2)
    other.compose(dp_event.PoissonSampledDpEvent(rate, dp_event.GaussianDpEvent(plan.noise)), 180)
    other.compose(dp_event.GaussianDpEvent(plan.held_out_noise), 9)
    assert 0.995 < epsilon / (other.get_epsilon(delta) + 9 * 0.08) < 1.1
    flipped = dataclasses.replace(plan, mechanism="randomised_response", delta=0.0)
    assert total_of([flipped] * 3) == (6, 0)


@pytest.mark.parametrize("people", [1, 2, 5, 10**4])
def test_group_privacy_holds_for_a_gaussian(people):
    epsilon, delta = group_privacy(accounting.gaussian_epsilon(5, 1, 1e-7), 1e-7, people)
    assert delta == 1 or accounting.gaussian_epsilon(5 / people, 1, delta) <= epsilon * (1 + 1e-9)


def test_a_head_without_privacy_is_refitted_exactly_from_its_embeddings(on_texts, monkeypatch):
    run, fresh = (
        on_texts("privacy.epsilon=null", f"exclude_users={at}") for at in ([], ["annabel"])
    )
    assert model_bytes(run) != model_bytes(fresh)
    monkeypatch.setattr(TextBody, "forward", None)
    assert forget(run, "annabel")["guarantee"] == "exact"
    assert model_bytes(run) == model_bytes(fresh)
    kept = "private/inputs/embeddings.safetensors"
    assert (run / kept).read_bytes() == (fresh / kept).read_bytes()


def test_a_model_under_a_trivial_rule_says_so(train, tiny_model, tmp_path, caplog):
    longer = [{"chosen": "a" * 2 * n, "rejected": "a" * n} for n in range(1, 30)]
    shorter = [{"chosen": row["rejected"], "rejected": row["chosen"]} for row in longer]
    keys = {"privacy.epsilon": None, "reward.length_feature": True, "batch_size": None}
    keys["data.test_path"] = write_rows(tmp_path / "test.jsonl", longer)
    for rows in (longer, shorter):
        keys["data.path"] = write_rows(tmp_path / "train.jsonl", rows)
        train("reward_text", tiny_text(tiny_model("bert")), keys)
        assert ('under that of "the longer text wins", 1.000' in caplog.text) == (rows is shorter)
