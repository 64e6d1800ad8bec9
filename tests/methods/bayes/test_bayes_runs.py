"""Training, resuming and using Bayesian runs."""

import csv
import io
import json
import shutil

import numpy as np
import pytest
import torch
from bayes_helpers import FIXED_GP, MARKED, PROBES, Frozen, gap, people, table_config, traces
from forgetting_helpers import write_csv
from helpers import contents, curves, events, model_bytes, stop_at, summary

import trl_unlearn
from trl_unlearn import UserError

SMALL_GP = {"model.kind": "gp", "kernel.inducing": 6}


@pytest.mark.parametrize(
    ("name", "more", "tag", "low", "high"),
    [
        ("bayes_logistic", [], "accuracy", 0.88, 1),
        ("bayes_gp", [], "accuracy", 0.95, 1),
        ("bayes_reward", [], "accuracy", 0.73, 1),
        ("bayes_gp", ["data.generate.shape=wave", "kernel.inducing=24"], "rmse", 0.15, 0.24),
        (
            "bayes_logistic",
            ["data.generate.shape=moons", "network.hidden=[16]"],
            "accuracy",
            0.95,
            1,
        ),
    ],
)
@pytest.mark.slow
def test_the_bundled_configs_learn(train, name, more, tag, low, high):
    run = train(name, more, "device=cpu")
    logged = summary(run)["metrics"][f"eval/{tag}"]
    assert low < logged <= high
    assert trl_unlearn.eval(run)[tag] == pytest.approx(logged)
    assert "train/elbo" in curves(run)
    assert ("eval/predictions" in events(run)) == (name != "bayes_reward")


@pytest.mark.parametrize(
    ("more", "stop"),
    [
        ({}, 4),
        ({"batch_size": 16, "model.posterior": "diagonal"}, 7),
        ({"model.posterior": "flow", "steps": 40}, 3),
        ({"model.posterior": "flow", "steps": 40, "batch_size": 16} | SMALL_GP, 30),
        ({"unlearning.keep_rows": False}, 4),
    ],
)
@pytest.mark.usefixtures("brief_tuning")
def test_a_stopped_run_resumes_to_the_same_model(train, tmp_path, more, stop):
    config = table_config(tmp_path)
    whole, stopped = train(config, more), train(config, more, callback=stop_at(stop))
    assert not summary(stopped)["finished"]
    with pytest.raises(UserError, match="`resume` it first"):
        trl_unlearn.forget(stopped, MARKED)
    trl_unlearn.resume(stopped)
    assert model_bytes(stopped) == model_bytes(whole)
    assert curves(stopped) == curves(whole)
    before = contents(stopped)
    assert contents(trl_unlearn.resume(stopped)) == before


def test_a_run_without_rows_does_not_resume_on_another_file(train, tmp_path):
    run = train(table_config(tmp_path), "unlearning.keep_rows=false", callback=stop_at(2))
    table_config(tmp_path, rows=people(seed=1))
    with pytest.raises(UserError, match="has changed"):
        trl_unlearn.resume(run)


@pytest.mark.usefixtures("brief_tuning")
def test_a_seed_among_others_is_that_seed_alone(train, tmp_path):
    config = table_config(tmp_path)
    both, alone = train(config, SMALL_GP, "seeds=[1,2]"), train(config, SMALL_GP, "seed=2")
    assert gap(both / "seed_2", alone) == 0 < gap(both / "seed_1", alone)


@pytest.mark.usefixtures("brief_tuning")
@pytest.mark.parametrize("inducing", [6, 90])
def test_a_moved_model_holds_no_row(train, tmp_path, inducing):
    config = table_config(tmp_path, features=("a", "income"))
    run = train(config, SMALL_GP, {"kernel.inducing": inducing})
    moved = shutil.copytree(run, tmp_path / "moved", ignore=shutil.ignore_patterns("private"))
    if inducing == 6:
        assert gap(run, moved, PROBES * [1, 1e4] + [0, 5e4]) == 0
    else:
        with pytest.raises(UserError, match="inducing points that lie near single people's rows"):
            trl_unlearn.load(moved)
    assert "income" in traces(run)
    assert not traces(moved)


def test_uncertainty_is_calibrated_and_grows_away_from_the_rows(train):
    model = trl_unlearn.load(train("bayes_gp", "data.generate.shape=wave", "kernel.inducing=24"))
    rng = np.random.default_rng(0)
    x, y = rng.uniform(-1, 1, (2, 2000))
    mean, std = model.predict({"y": y, "x": x}, return_std=True)
    errors = (np.sin(2 * x) + y / 2 + rng.normal(0, 0.2, 2000) - mean) / std
    assert 0.92 < np.mean(np.abs(errors) < 1.96) < 0.98
    assert model.predict([[9, 9]], return_std=True)[1][0] > 3 * std.max()


def test_units_constants_and_the_form_of_the_features_do_not_matter(train, tmp_path):
    rows = [row | {"a": 1e6 * row["a"] + 1e9, "fixed": 7} for row in people()]
    plain = trl_unlearn.load(train(table_config(tmp_path)))
    scaled = trl_unlearn.load(train(table_config(tmp_path, "bought", ("a", "b", "fixed"), rows)))
    expected = plain.predict(PROBES)
    assert scaled.predict([[1e6 * a + 1e9, b, 7] for a, b in PROBES]) == pytest.approx(expected)
    records = [{"B": b, "a": str(a), "other": "x"} for a, b in PROBES.tolist()]
    for form in (torch.tensor(PROBES), PROBES.tolist(), records):
        assert plain.predict(form) == pytest.approx(expected)
    assert (plain.columns, plain.classes) == (["a", "b"], ["no", "yes"])
    assert plain.predict([[2, -2]])[0] > 0.9
    assert plain.predict(np.zeros((0, 2))).shape == (0,)
    with pytest.raises(UserError, match=r"shape \[n, 2\]"):
        plain.predict([[1, 2, 3]])


def test_text_categories_and_missing_cells_carry_what_they_know(train, tmp_path, caplog):
    rng, rows = np.random.default_rng(0), []
    for at, (town, word, hole) in enumerate(rng.integers(2, size=(300, 3)).tolist()):
        note = f"visit {at} was {['dull', 'great'][word]}"
        spent = 10 * town + 20 * word + 40 * hole + rng.normal()
        rows.append(
            {
                "town": ["Leeds", "York"][town],
                "note": note,
                "age": "NA" if hole else at,
                "spent": spent,
            }
        )
    rows[7]["spent"] = ""
    run = train(table_config(tmp_path, "spent", ("town", "note", "age"), rows))
    for said in ("without a target are left out: 1", "missing cells", "free text: 'note'"):
        assert said in caplog.text
    assert summary(run)["data"]["train"] == {"rows": 300, "users": 300, "without_target": 1}
    asked = [["leeds", "visit 1 was dull", 5], ["York ", "visit 1 was great", None]]
    assert trl_unlearn.load(run).predict(asked) == pytest.approx([0, 70], abs=3)


def test_predict_prints_each_class_and_keeps_names_as_text(command, tmp_path):
    rows = [row | {"tier": row["tier"].replace("top", "=1+1")} for row in people()]
    run = trl_unlearn.train(table_config(tmp_path, "tier", rows=rows), out=tmp_path / "run")
    write_csv(tmp_path / "new.csv", [{"b": 0, "a": 3}, {"b": 0, "a": -3}])
    status, printed, _ = command("predict", run, "new.csv")
    high, low = csv.DictReader(io.StringIO(printed))
    assert (status, high["class"], low["class"]) == (0, "'=1+1", "low")
    assert sum(
        float(value) for name, value in low.items() if name.startswith("mean_")
    ) == pytest.approx(1)
    assert 0 < float(low["std_low"]) < 0.2


def test_a_users_frozen_network_is_stored_and_subtracts_exactly(train, tmp_path):
    config, network = table_config(tmp_path, "spent"), Frozen((2,), 7)
    run = train(config, "model.noise=0.5", network=network)
    retrained = train(config, "model.noise=0.5", {"exclude_users": [MARKED]}, network=network)
    receipt = trl_unlearn.forget(run, MARKED, network=Frozen((2,), 7))
    assert (receipt["method"], receipt["guarantee"]) == ("subtract", "exact")
    assert gap(run, retrained, network=Frozen((2,), 7)) < 1e-10
    assert network.layer.weight.requires_grad


@pytest.mark.parametrize("keep_rows", [True, False])
def test_a_labeller_is_erased_from_a_reward_head_on_texts(train, tiny_model, tmp_path, keep_rows):
    votes = [
        ("ann", "yes please", "no"),
        ("bob", "yes please", "no"),
        *[(MARKED, "no", "yes please")] * 9,
    ]
    rows = [dict(zip(("user_id", "chosen", "rejected"), each, strict=True)) for each in votes]
    path, backbone = (
        write_csv(tmp_path / "votes.csv", rows),
        shutil.copytree(tiny_model("bert"), tmp_path / "bert"),
    )
    more = {"data.path": path, "reward.backbone": backbone, "model.prior_scale": 3}
    run = train("bayes_reward", more, {"unlearning.keep_rows": keep_rows, "device": "cpu"})
    shutil.rmtree(backbone)

    def margin():
        return np.subtract(*trl_unlearn.load(run).score(["yes please", "no"]))

    before = margin()
    trl_unlearn.forget(run, MARKED, rows=None if keep_rows else path)
    assert before < 0
    assert margin() > (0 if keep_rows else before / 2)
    assert not traces(run)
    assert list(trl_unlearn.predict(run, path))[:2] == ["chosen_reward", "chosen_reward_std"]
    assert not trl_unlearn.audit(run)["refuted"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"data.target": "bougth"}, "bougth"),
        ({"data.user_column": "customer"}, "no column 'customer'"),
        ({"data.ignore": ["incomes"]}, "did you mean 'income'"),
        ({"model.task": "regression"}, "regression needs a target of numbers"),
        (FIXED_GP | {"kernel.lengthscale": [1, 2, 3]}, "each of the 2 inputs"),
        ({"kernel.inducing": 5}, "need model.kind=gp"),
        ({"network.hidden": [9000]}, "9,001 weights"),
        ({"network.module": "torch.nn:Linear"}, "does not run"),
        ({"exclude_users": [MARKED, *(f"p{at}" for at in range(30))]}, "no row"),
    ],
)
def test_a_mistake_is_named_before_a_file_is_written(tmp_path, overrides, message):
    with pytest.raises(UserError, match=message):
        trl_unlearn.train(table_config(tmp_path), overrides, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_the_commands_print_what_a_user_needs(command):
    assert "The task is classification" in command("train", "bayes_logistic", "--out", "run")[1]
    assert "A rehearsal" in command("audit", "run")[1]
    assert (
        "Method: eubo, at lambda 0.01."
        in command(
            "forget", "run", *(f"--user={at}" for at in range(40)), "--method=EUBO", "--lambda=0.01"
        )[1]
    )
    assert "on 400 rows" in command("eval", "run")[1]
    status, printed, _ = command("audit", "run", "--json")
    assert (status, json.loads(printed)["erased_rows"]) == (0, 40)


def test_a_run_that_was_killed_before_its_summary_is_finished_by_resume(train):
    run = train("bayes_logistic", "data.generate.rows=40")
    before = summary(run), model_bytes(run)
    (run / "summary.json").unlink()
    assert (summary(trl_unlearn.resume(run)), model_bytes(run)) == before
