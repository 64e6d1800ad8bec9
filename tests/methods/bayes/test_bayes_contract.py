"""After an exact deletion, a Bayesian run's folder holds what that of a fresh run holds.

`contract_helpers.MAY_DIFFER` names the exceptions. A subtraction adds one: rounding.
"""

import ast

import numpy as np
import pytest
import torch
from bayes_helpers import FIXED_GP, MARKED, people, table_config
from contract_helpers import differences, stored_values
from forgetting_helpers import write_csv

import trl_unlearn
from trl_unlearn.bayes import job, unlearning
from trl_unlearn.core.table import sample_of
from trl_unlearn.data.stored import load_table

pytestmark = pytest.mark.usefixtures("brief_tuning")

NO_ROWS = {"unlearning.keep_rows": False}
SMALL_GP = {"model.kind": "gp", "kernel.inducing": 6}
SAMPLED = {"model.sample": 16}
WIDE = ("a", "b", "town")


def beyond_rounding(run, fresh):
    """Only the posterior and its scores may differ, and only in their last digits."""

    def numbers(value):
        if isinstance(value, tuple):
            assert value[0] == torch.float64
            return np.frombuffer(value[2])
        value = ast.literal_eval(value)
        return np.array([point[:2] for point in value] if isinstance(value, list) else value)

    def is_rounding(name):
        if name.endswith("model_rows.safetensors:model"):  # A digest of the posterior's bits.
            return True
        is_derived = any(word in name for word in ("posterior.", "elbo", "/rmse", "/loss"))
        close = 1e-6 if "events:" in name else 1e-9  # Curves are in float32.
        return (
            is_derived
            and name in ours.keys() & theirs.keys()
            and np.allclose(numbers(ours[name]), numbers(theirs[name]), close, close)
        )

    ours, theirs = stored_values(run), stored_values(fresh)
    return [name for name in differences(run, fresh) if not is_rounding(name)]


def forgotten_and_fresh(train, folder, target, features, more, rows=None, user=MARKED, **how):
    """The fresh run reads files of the same names, from which the person has been taken."""
    rows = rows or people()
    held_out = [rows[at] | {"user_id": user} for at in range(3)] + rows[:20]

    def trained(keeps):
        config = table_config(folder, target, features, list(filter(keeps, rows)))
        test_path = write_csv(folder / "test.csv", list(filter(keeps, held_out)))
        return train(config, {"data.test_path": test_path, "eval.every": 2}, more)

    run = trained(lambda row: True)
    if how:
        trl_unlearn.audit(run)  # It leaves a picture.
    erased = {"rows": folder / "people.csv"} if more.get("unlearning.keep_rows") is False else {}
    receipt = trl_unlearn.forget(run, user, **erased, **how)
    return receipt, run, trained(lambda row: row["user_id"] != user)


def common_towns():
    return [row | {"town": ["Leeds", "York"][at % 2]} for at, row in enumerate(people())]


def outside_the_sample(train, folder, rows):
    """Someone whose rows changed none of the settings, so that they can be subtracted."""
    run = train(table_config(folder, "spent", WIDE, rows), SAMPLED)
    table = load_table(run / "private" / "train_rows.safetensors")
    return min(set(table.users) - set(sample_of(table, 16, 0).users))


@pytest.mark.parametrize(
    ("target", "features", "more", "how"),
    [
        ("bought", ("a", "b"), {"log.every": 3}, {"method": "retrain"}),
        ("bought", ("a", "b"), SMALL_GP, {}),
        ("tier", WIDE, {}, {}),
        ("spent", WIDE, {}, {}),
        ("bought", WIDE, SMALL_GP | {"seeds": [0, 1]}, {}),
        ("bought", WIDE, {"model.posterior": "flow", "steps": 12}, {"method": "retrain"}),
    ],
)
def test_retraining_leaves_a_fresh_runs_folder(train, tmp_path, target, features, more, how):
    receipt, run, fresh = forgotten_and_fresh(train, tmp_path, target, features, more, **how)
    assert (receipt["guarantee"], receipt["method"]) == ("exact", "retrain")
    assert not differences(run, fresh)


@pytest.mark.parametrize("is_uncounted", [True, False])
def test_subtraction_leaves_a_fresh_runs_folder(train, tmp_path, monkeypatch, is_uncounted):
    if not is_uncounted:
        monkeypatch.setattr(unlearning, "_uncounted", lambda old, *_: old)
    user = outside_the_sample(train, tmp_path, rows := common_towns())
    receipt, run, fresh = forgotten_and_fresh(
        train, tmp_path, "spent", WIDE, SMALL_GP | SAMPLED | {"eval.every": 1}, rows, user
    )
    assert (receipt["guarantee"], receipt["method"]) == ("exact", "subtract")
    left = beyond_rounding(run, fresh)
    assert left == [] if is_uncounted else any("counts.town" in name for name in left)


def test_subtraction_without_rows_leaves_only_the_scores_out(train, tmp_path):
    receipt, run, fresh = forgotten_and_fresh(
        train, tmp_path, "spent", ("a", "b"), FIXED_GP | NO_ROWS
    )
    assert (receipt["guarantee"], receipt["method"]) == ("exact", "subtract")
    left = beyond_rounding(run, fresh)
    assert not set(left) & stored_values(run).keys()
    assert all("eval/" in name or "train/rmse" in name or "train/loss" in name for name in left)


@pytest.mark.parametrize("is_refitted", [True, False])
def test_rounding_does_not_name_a_subtracted_category(train, tmp_path, monkeypatch, is_refitted):
    if not is_refitted:
        monkeypatch.setattr(unlearning, "_would_show_in_rounding", lambda *_: False)
    towns = [f"town {at // 3 % 3}" for at in range(90)]
    rows = [row | {"town": town} for row, town in zip(people(), towns, strict=True)]
    more = {"model.noise": 0.3, "data.standardise": False}
    receipt, run, fresh = forgotten_and_fresh(train, tmp_path, "spent", ["town"], more, rows)
    assert receipt["guarantee"] == "exact"
    if is_refitted:
        assert not differences(run, fresh)
        return
    name = next(name for name in stored_values(run) if name.endswith("precision"))
    ours, theirs = (np.frombuffer(stored_values(each)[name][2]) for each in (run, fresh))
    changed = (ours != theirs).reshape(4, 4)[:3].any(1)
    assert np.flatnonzero(changed).tolist() == [1]  # Hers.


@pytest.mark.parametrize("has_curves", [True, False])
def test_someone_who_was_only_held_out_leaves_the_curves(train, tmp_path, monkeypatch, has_curves):
    if not has_curves:
        monkeypatch.setattr(job.Curves, "add", lambda *_: None)
    rows = [row for row in people() if row["user_id"] != MARKED]
    receipt, run, fresh = forgotten_and_fresh(train, tmp_path, "bought", ("a", "b"), {}, rows)
    assert receipt["guarantee"] == "exact"
    assert bool(differences(run, fresh)) != has_curves


@pytest.mark.parametrize("are_texts", [False, True])
def test_a_labeller_leaves_a_fresh_reward_head(train, tmp_path, tiny_model, are_texts):
    rng, users = np.random.default_rng(0), np.array([MARKED, "ann", "bob"] * 8)
    words = np.array(["yes please", "no", "a", "the cat sat on the mat", "the mat"])
    pairs = np.array([rng.permutation(5)[:2] for _ in users])
    features = rng.standard_normal((5, 3))

    def trained(stays):
        chosen, rejected = pairs[stays].T
        if not are_texts:
            sides = {"chosen": features[chosen], "rejected": features[rejected]}
            np.savez(path := tmp_path / "votes.npz", user_id=users[stays], **sides)
            return train("bayes_reward", {"data.path": path, "device": "cpu"})
        cells = zip(users[stays], words[chosen], words[rejected], strict=True)
        rows = [dict(zip(("user_id", "chosen", "rejected"), each, strict=True)) for each in cells]
        more = {"data.path": write_csv(tmp_path / "votes.csv", rows), "device": "cpu"}
        return train("bayes_reward", more, {"reward.backbone": tiny_model("bert")})

    run = trained(users != "")
    assert trl_unlearn.forget(run, MARKED, method="retrain")["guarantee"] == "exact"
    assert not differences(run, trained(users != MARKED))


@pytest.mark.parametrize("more", [{}, NO_ROWS])
def test_a_task_that_a_fresh_run_would_guess_otherwise_is_not_exact(train, tmp_path, more):
    rows = [
        row | {"spent": 3.5 if row["user_id"] == MARKED else at % 5}
        for at, row in enumerate(people())
    ]
    receipt, run, fresh = forgotten_and_fresh(
        train, tmp_path, "spent", ("a", "b"), FIXED_GP | more, rows
    )
    assert not trl_unlearn.load(run).classes
    assert trl_unlearn.load(fresh).classes
    assert receipt["guarantee"] == "approximate"
    assert receipt["kept"] == ["that the task is a regression"]
    later = trl_unlearn.forget(run, "p0", rows=tmp_path / "people.csv")
    assert later["kept"] == receipt["kept"]


def test_a_column_that_only_their_cells_made_text_is_not_exact(train, tmp_path):
    rows = [
        row | {"town": "Ulthar" if row["user_id"] == MARKED else "" if at < 87 else 1}
        for at, row in enumerate(people()[:-1])
    ]
    receipt, run, fresh = forgotten_and_fresh(train, tmp_path, "spent", WIDE, {}, rows)
    assert differences(run, fresh)
    assert (receipt["guarantee"], receipt["kept"]) == ("approximate", ["which columns are text"])
