"""Bayesian and reward models learn the same task in any units, and past placeholders."""

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import stop_at, summary

import trl_unlearn
from trl_unlearn.core import seeding
from trl_unlearn.core.state import load_state

pytestmark = pytest.mark.usefixtures("seeded_noise", "brief_tuning")

# Each column's scale and offset. The second is a timestamp whose spread float32 cannot hold.
SAME, OTHER = np.array([[1.0] * 3, [0.0] * 3]), np.array([[1e-4, 20, 1e6], [5, 1.7e9, -3e7]])
WEIGHTS, COLUMNS = np.array([2.0, -1.0, 0.0]), ["a", "b", "c"]
PROBES = np.random.default_rng(1).normal(size=(2, 1000, 3))
GP = ["bayes_gp", "kernel.inducing=12"]
MODELS = {"linear": ["bayes_logistic"], "gp": GP}
DENSE, MLP = (
    ["reward.sparsity=null"],
    ["reward.sparsity=null", "network.hidden=[16]", "lr=0.06", "steps=30"],
)
EXACT = {
    "bayes": ["bayes_reward"],
    "sparse": ["reward_sparse", "privacy.epsilon=null"],
    "mlp": ["reward_sparse", "privacy.epsilon=null", *MLP],
    "pursuit by label": ["reward_sparse", "privacy.unit=label"],
    "flipped labels": ["reward_sparse", "privacy.unit=label", "privacy.epsilon=3", *DENSE],
}
PRIVATE = {
    "pursuit": ["reward_sparse"],
    "paper": ["reward_sparse", "reward.estimator=paper", "reward.sparsity=3", "privacy.epsilon=3"],
    "dense by pair": ["reward_sparse", "privacy.unit=pair", *DENSE],
    "private mlp": ["reward_sparse", "privacy.epsilon=2", *MLP],
}
VOTE_MODELS = EXACT | PRIVATE


def in_units(rows, units):
    return rows * units[0] + units[1]


def table(count=200, units=SAME, task="classification"):
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(count, 3))
    amount = rows @ WEIGHTS + 0.05 * rng.normal(size=count)
    target = amount if task == "regression" else (amount > 0) * 1
    frame = pd.DataFrame(in_units(rows, units), columns=COLUMNS)
    return frame.assign(target=target, user_id=[f"p{at}" for at in range(count)])


def votes(count=4000, units=SAME):
    sides = np.random.default_rng(0).normal(size=(2, count, 3))
    wins = ((sides[0] - sides[1]) @ WEIGHTS > 0)[:, None]
    chosen, rejected = in_units(np.where(wins, sides, sides[::-1]), units)
    return {"chosen": chosen, "rejected": rejected, "user_id": np.arange(count) % 3000}


@pytest.fixture
def fit(train, tmp_path):
    def fit(config, data, *overrides, **options):
        path = tmp_path / f"data_{len(list(tmp_path.glob('data_*')))}"
        if isinstance(data, dict):
            np.savez(path := path.with_suffix(".npz"), **data)
        else:
            data.to_csv(path := path.with_suffix(".csv"), index=False)
        return train(*config, {"data.path": str(path), "device": "cpu"}, *overrides, **options)

    return fit


def predictions(run, units=SAME):
    return np.array(trl_unlearn.load(run).predict(in_units(PROBES[0], units), return_std=True))


def margins(run, units=SAME):
    first, second = map(trl_unlearn.load(run).score, in_units(PROBES, units))
    return first - second


def vote_accuracy(run, units=SAME):
    return np.mean(margins(run, units) * ((PROBES[0] - PROBES[1]) @ WEIGHTS) > 0)


def exported(run, out):
    (path,) = trl_unlearn.export(run, out=out).glob("*.pt2")
    return torch.export.load(path).module()


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("task", ["classification", "regression"])
def test_a_table_gives_the_same_predictions_in_any_units(fit, model, task):
    config, other = [*MODELS[model], f"model.task={task}"], table(100, OTHER, task)
    scale, offset = (1e-2, 1.7e9) if task == "regression" else (1, 0)
    other["target"] = other.target * scale + offset
    mean, std = predictions(fit(config, other), OTHER)
    expected = predictions(fit(config, table(100, SAME, task)))
    np.testing.assert_allclose([(mean - offset) / scale, std / scale], expected, atol=2e-3)


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(("value", "count"), [(999_999, 1), (-9999, 4), (-9999, 80)])
def test_placeholders_in_a_column_are_named_and_do_no_harm(fit, caplog, model, value, count):
    rows = table(400)
    rows.loc[7 : 6 + count, "a"] = value
    run = fit(MODELS[model], rows)
    assert np.mean((predictions(run)[0] > 0.5) == (PROBES[0] @ WEIGHTS > 0)) > 0.95
    assert f"'a' has outliers, which are read as missing: {value} in {count} cell" in caplog.text
    assert ("(row 7," if count == 1 else "(rows 7, 8, 9, ...,") in caplog.text


@pytest.mark.parametrize("count", [1, 40])
def test_placeholders_in_a_target_are_left_out_of_the_fit_and_the_score(fit, caplog, count):
    rows, config = table(task="regression"), ["bayes_logistic", "model.task=regression"]
    clean = fit(config, rows[count:])
    rows.loc[: count - 1, "target"] = -9999
    run = fit(config, rows)
    assert f"the target has outliers, whose rows are left out: -9999 in {count} " in caplog.text
    np.testing.assert_allclose(predictions(run), predictions(clean), atol=0.01)
    assert summary(run)["metrics"]["train/rmse"] < 0.1
    trl_unlearn.forget(run, users=["p0"], method="subtract")
    np.testing.assert_allclose(predictions(run), predictions(clean), atol=0.01)


def test_a_placeholder_that_training_never_saw_reads_as_missing(fit, caplog, tmp_path):
    run, rows = fit(["bayes_logistic"], table()), np.array([[-9999, -1, 0], [np.nan, -1, 0]])
    chances = trl_unlearn.load(run).predict(rows)
    assert chances[0] == chances[1] > 0.9
    assert "-9999 in 1 cell (row 0," in caplog.text
    np.testing.assert_allclose(exported(run, tmp_path / "out")(torch.tensor(rows))[0], chances)


def test_a_long_tail_is_kept_and_a_rare_large_dose_is_learned(fit, caplog, tmp_path):
    rows, config = table(400), ["bayes_logistic", "model.task=regression"]
    rows["a"], rows["b"] = np.exp(2 * rows.a), np.where(rows.index < 8, 500, rows.b)
    rows["target"] = rows.a + 30 * (rows.b == 500) + 0.01 * rows.c**2
    run = fit(config, rows)
    assert "'a' has outliers" not in caplog.text
    assert "target has outliers" not in caplog.text
    np.testing.assert_allclose(trl_unlearn.load(run).predict(rows), rows.target, atol=0.3)
    mean, _ = exported(run, tmp_path / "out")(torch.tensor(rows[COLUMNS].to_numpy()))
    np.testing.assert_allclose(mean, rows.target, atol=0.3)


def test_a_model_holds_no_one_s_extreme_value_and_forgets_an_outlier(fit):
    rows = table()
    rows.loc[:2, "a"] = 999_999
    run = fit(["bayes_logistic"], rows)
    codes = load_state(run / "model.safetensors")["frame"]["encoder"]["columns"]
    assert codes["a"]["marks_outliers"]
    assert {*codes["a"]["reach"], *codes["b"]["reach"]} == {16}
    trl_unlearn.forget(run, users=["p0"], method="retrain")
    model, fresh = (
        load_state(each / "model.safetensors") for each in (run, fit(["bayes_logistic"], rows[1:]))
    )
    assert model["frame"]["encoder"] == fresh["frame"]["encoder"]
    # The other two could read each other's rows off an input that marked them alone.
    assert "marks_outliers" not in model["frame"]["encoder"]["columns"]["a"]


@pytest.mark.parametrize("model", EXACT)
def test_votes_give_the_same_margins_in_any_units(fit, monkeypatch, model):
    monkeypatch.setattr(seeding, "secret_generator", lambda: np.random.default_rng(0))
    same, other = (fit(EXACT[model], votes(1000, units)) for units in (SAME, OTHER))
    assert vote_accuracy(other, OTHER) > 0.95
    np.testing.assert_allclose(margins(other, OTHER), margins(same), rtol=1e-3, atol=1e-2)


@pytest.mark.parametrize("model", PRIVATE)
def test_a_private_run_learns_in_any_units_within_its_budget(fit, model):
    run = fit(PRIVATE[model], votes(units=OTHER))
    stated = summary(run)["privacy"]
    assert vote_accuracy(run, OTHER) > 0.95
    assert stated["scaling_noise"] > 0
    assert stated["epsilon"] == pytest.approx(stated["budget"], rel=0.01)


@pytest.mark.parametrize("model", ["bayes", "sparse", "mlp", "pursuit", "private mlp"])
@pytest.mark.parametrize("count", [1, 800])
def test_placeholders_in_votes_are_named_and_do_no_harm(fit, caplog, model, count):
    data = votes()
    data["chosen"][:count, 0] = data["rejected"][count // 2 : count // 2 * 3, 0] = -9999
    run = fit(VOTE_MODELS[model], data)
    assert vote_accuracy(run) > 0.95
    assert f"missing: -9999 in {count + count // 2 * 2:,} cell" in caplog.text
    assert abs(trl_unlearn.load(run).score([[0, 999_999, 0]])[0]) < 10
    assert "999999 in 1 cell" in caplog.text


@pytest.mark.parametrize("units", [SAME, OTHER])
def test_an_export_takes_the_user_s_units(fit, tmp_path, units):
    run, rows = fit(PRIVATE["pursuit"], votes(units=units)), in_units(PROBES[0], units)
    rows[0, 0] = -9999
    rewards = exported(run, tmp_path / "out")(torch.tensor(rows))
    assert rewards.dtype == (torch.float32 if units is SAME else torch.float64)
    np.testing.assert_allclose(rewards, trl_unlearn.load(run).score(rows), atol=1e-5)
    assert "estimated privately" in (tmp_path / "out/README.md").read_text()


def test_a_linear_reward_of_a_sum_is_the_sum_of_the_rewards(fit):
    data = votes(500, np.array([[1, 1, 1], [3, 0, -2]]))
    for model in ("bayes", "sparse"):
        score = trl_unlearn.load(fit(EXACT[model], data)).score
        np.testing.assert_allclose(
            score(PROBES.sum(0)), score(PROBES[0]) + score(PROBES[1]), atol=1e-8
        )


@pytest.mark.parametrize("model", ["bayes", "sparse", "pursuit"])
def test_a_reward_learned_on_sums_of_steps_ranks_single_steps(fit, model):
    sums = np.array([[1, 1, 1], [400, -400, 0]])
    assert vote_accuracy(fit(VOTE_MODELS[model], votes(2000, sums)), sums / [[1], [4]]) > 0.95


def test_resume_draws_no_second_scaling(fit, monkeypatch):
    run = fit(PRIVATE["pursuit"], votes(units=OTHER), callback=stop_at(3))
    monkeypatch.delattr("trl_unlearn.methods.reward.features.private_scaling")
    trl_unlearn.resume(run)
    assert vote_accuracy(run, OTHER) > 0.95


def test_plain_scaling_takes_the_cells_as_they_are(fit):
    run = fit(PRIVATE["pursuit"], votes(300), "data.scaling=plain", "steps=3")
    assert "scaling" not in load_state(run / "model.safetensors")
    assert summary(run)["privacy"]["scaling_noise"] == 0
    rows = table()
    rows.loc[0, "a"] = 999_999
    run = fit(["bayes_logistic"], rows, "data.scaling=plain")
    code = load_state(run / "model.safetensors")["frame"]["encoder"]["columns"]["a"]
    assert code["centre"] == pytest.approx(rows.a.mean())
