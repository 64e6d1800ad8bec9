"""`exact_logged`: learning, deletion, held-out people, estimates from files, and divergence."""

import json

import gymnasium as gym
import numpy as np
import pytest
import torch
from contract_helpers import differences
from export_helpers import program_in
from forgetting_helpers import write_csv
from helpers import ROOT, contents, curves, model_bytes, slow, summary

import trl_unlearn
from trl_unlearn import UserError
from trl_unlearn.core.people import is_held_out
from trl_unlearn.estimation import behaviour
from trl_unlearn.methods.sharded import unlearn

PEOPLE, ODD = [f"p{at}" for at in range(30)], "zoe-7f3a"
WEEKS = ROOT.parent / "shared" / "data" / "ctn0094" / "weeks.csv.gz"
SHORT = {
    "steps": 8,
    "batch_size": 8,
    "network.hidden": [8],
    "eval.every": 8,
    "unlearning": {"shards": 2, "slices": 2, "snapshot_every": 4},
}
LEARNS = SHORT | {"steps": 200, "batch_size": 64, "lr": 1e-2, "network.hidden": [16]}
LEARNS |= {"unlearning": {"shards": 4, "slices": 1, "snapshot_every": 200}}
# Each kind of log's columns for an amount, which is a number from 0 to 1.
KINDS = {
    "words": lambda amount: {"action": "raise" if amount > 0.5 else "keep"},
    "an amount": lambda amount: {"action": 100 + 50 * amount},
    "two amounts": lambda amount: {"action_0": amount, "action_1": -1000 * amount},
    "numbered": lambda amount: {"action": int(amount > 0.5)},
    "a numbered amount": lambda amount: {"action": amount},
}


@pytest.fixture(autouse=True)
def brief(monkeypatch):
    monkeypatch.setattr(behaviour, "MOST_CHECKS", 1)
    monkeypatch.setattr(behaviour, "UPDATES_PER_CHECK", 2)


def rows_of(kind, people=PEOPLE, steps=5, habit=1.0):
    """An amount of 0.7 pays best. A person's rows do not depend on who else is there."""
    rows = []
    for person in people:
        rng = np.random.default_rng([*person.encode()])
        seen = rng.normal(size=steps + 1)
        for step, amount in enumerate(rng.random(steps) ** habit):
            row = {"user_id": person, "time": step, "level": seen[step]}
            if "numbered" in kind:
                row = {"user_id": person, "obs_0": seen[step], "next_obs_0": seen[step + 1]}
                row["terminated"] = step == steps - 1
            rows.append(row | KINDS[kind](amount) | {"reward": 1 - 4 * (amount - 0.7) ** 2})
    return rows


@pytest.fixture
def file(tmp_path):
    return lambda rows, name="log": write_csv(tmp_path / f"{name}.csv", rows)


@pytest.fixture
def fit(train, file):
    return lambda rows, *keys: train("exact_logged", SHORT, {"data.path": file(rows)}, *keys)


@pytest.mark.parametrize(
    ("kind", "algorithm"),
    [
        ("words", "bc"),
        ("an amount", "iql"),
        ("a numbered amount", "iql"),
        slow("two amounts", "bc"),
    ],
)
def test_forgetting_the_most_extreme_person_equals_a_file_without_them(kind, algorithm, fit):
    extreme = [row | KINDS[kind](40.0) | {"reward": 90} for row in rows_of(kind, [ODD])]
    keys = f"algorithm={algorithm}", "data.test_share=0.3"
    run = fit(extreme + rows_of(kind), *keys)
    before = model_bytes(run)
    assert trl_unlearn.forget(run, ODD)["cost"]["shards_rewound"] == 1
    assert model_bytes(run) != before
    assert differences(run, fit(rows_of(kind), *keys)) == []


def test_that_comparison_fails_if_a_snapshot_of_theirs_is_kept(fit, monkeypatch):
    run = fit(rows_of("an amount", [ODD, *PEOPLE]))
    monkeypatch.setattr(unlearn.ShardedRevision, "_clean_stops", lambda self, *_: self._stops)
    trl_unlearn.forget(run, ODD)
    assert model_bytes(run) != model_bytes(fit(rows_of("an amount")))


def test_actions_are_codes_again_once_the_only_person_with_amounts_is_gone(fit):
    run = fit(rows_of("a numbered amount", [ODD], 120) + rows_of("numbered"))
    assert trl_unlearn.load(run).act([0.0]).shape == (1,)
    trl_unlearn.forget(run, ODD)
    assert model_bytes(run) == model_bytes(fit(rows_of("numbered")))


@pytest.mark.parametrize("kind", ["two amounts", "a numbered amount", slow("words")])
def test_an_added_batch_equals_training_from_the_new_config(kind, fit, file, train):
    run = fit(rows_of(kind), "data.test_share=0.3")
    trl_unlearn.add(run, file(rows_of(kind, ["ann", "bob", "cy"]), "more"))
    assert model_bytes(run) == model_bytes(train(run / "config.yaml"))
    assert sum(each["users"] for each in summary(run)["data"].values()) == 33


@pytest.mark.parametrize("kind", ["words", "numbered"])
def test_a_test_file_trains_nothing_and_its_people_can_be_forgotten(kind, fit, file):
    others = rows_of(kind, [f"t{at}" for at in range(20)])
    new_action = {"action": "quench" if kind == "words" else 7}
    theirs = [row | new_action for row in rows_of(kind, [ODD])]
    run = fit(rows_of(kind), {"data.test_path": file(theirs + others, "test")})
    assert model_bytes(run) == model_bytes(fit(rows_of(kind)))
    assert summary(run)["data"]["test"] == {"steps": 105, "users": 21}
    assert trl_unlearn.eval(run)["estimate"] == summary(run)["metrics"]["eval/estimated_return"]

    before = curves(run)["eval/logged_return"]
    assert trl_unlearn.forget(run, ODD)["cost"]["updates"] == 0
    assert curves(run)["eval/logged_return"] != before
    assert not any(ODD.encode() in held or b"quench" in held for held in contents(run).values())
    assert differences(run, fit(rows_of(kind), {"data.test_path": file(others, "test")})) == []


def test_held_out_people_must_be_other_people_and_not_everyone(fit, file):
    rows = rows_of("words")
    with pytest.raises(UserError, match=r"2 of the people in .* are not held out"):
        fit(rows, {"data.test_path": file(rows[:10], "test")})
    with pytest.raises(UserError, match="no one is left to train on"):
        fit(rows[:5], "data.test_share=0.9")


def test_iql_finds_the_best_amount_and_cloning_the_usual_one(fit):
    rows, bandit = rows_of("an amount", steps=40), ["gamma=0", LEARNS]
    chosen = [trl_unlearn.load(fit(rows, *bandit, f"algorithm={name}")) for name in ("iql", "bc")]
    assert [each.act({"level": 0.3}) for each in chosen] == pytest.approx([135, 125], abs=3)


def test_iql_leaves_a_habit_only_for_what_pays(fit):
    rows = rows_of("words", steps=40, habit=2.0)
    agent = trl_unlearn.load(fit(rows, "gamma=0", LEARNS))
    assert agent.act({"level": 0}) == "raise"
    assert agent.q_values({"level": 0}) == pytest.approx({"keep": -0.23, "raise": 0.91}, abs=0.2)
    luck = np.random.default_rng(0).normal(size=len(rows))
    rows = [row | {"reward": each} for row, each in zip(rows, luck, strict=True)]
    agent = trl_unlearn.load(fit(rows, "gamma=0", LEARNS))
    chances = [agent.probabilities({"level": at})["keep"] for at in np.linspace(-1.5, 1.5, 9)]
    assert np.median(chances) == pytest.approx(0.5**0.5, abs=0.08)


@pytest.mark.parametrize("kind", ["an amount", slow("two amounts")])
def test_a_continuous_agent_answers_alike_everywhere(kind, fit, file):
    run, levels = fit(rows_of(kind)), [-1.0, 0.0, 2.5]
    agent, columns = trl_unlearn.load(run), list(KINDS[kind](0))
    acted = [agent.act({"level": each}) for each in levels]
    acted = np.array([[*each.values()] if len(columns) > 1 else each for each in acted])
    predicted = trl_unlearn.predict(run, file([{"level": each} for each in levels], "new"))
    assert list(predicted) == columns
    assert np.transpose([*predicted.values()]).ravel() == pytest.approx(acted.ravel())
    batch = {"level": torch.tensor(levels, dtype=torch.float64)}
    assert agent.module(batch).numpy() == pytest.approx(acted)
    assert program_in(trl_unlearn.export(run))({"level": np.array(levels)})[0] == pytest.approx(
        acted
    )


def test_whole_amounts_are_continuous_on_request_and_dqn_points_here(fit, train, file):
    rows = [row | {"action": round(row["action"])} for row in rows_of("an amount")]
    assert type(trl_unlearn.load(fit(rows)).act({"level": 0})) is int
    assert type(trl_unlearn.load(fit(rows, "data.continuous=true")).act({"level": 0})) is float
    with pytest.raises(UserError, match="continuous: train `exact_logged`"):
        train("exact_dqn_logged", data=file(rows_of("an amount")))


def test_the_command_line_estimates_from_a_file_and_plays_where_it_is_told(command, fit, file):
    wide = {f"{name}_{at}": 0.0 for name in ("obs", "next_obs") for at in (1, 2, 3)}
    rows = [row | wide for row in rows_of("numbered")]
    run = fit(rows)
    status, out, _ = command("eval", run, "--data", path := file(rows), "--json")
    found = json.loads(out)
    assert found["logged_return"] == pytest.approx(sum(row["reward"] for row in rows) / 30)
    assert found["low"] < found["estimate"] < found["high"]
    status, out, _ = command("eval", run, "--data", path, "--sample")
    assert (status, "learned from 30 of these people" in out) == (0, True)

    played = "--env", "CartPole-v1", "env.kwargs.max_episode_steps=3", "--episodes", 2, "--json"
    assert json.loads(command("eval", run, *played)[1])["return"] == 3
    for wrong, message in (
        ([], "name one with --env"),
        (["lr=3"], "only the keys under env"),
        (["--env", "CartPole-v1", "--data", path], "plays no episodes"),
    ):
        status, _, error = command("eval", run, *wrong)
        assert (status, message in error) == (2, True)


def test_compare_ranks_by_the_estimate_and_never_by_the_loss(fit):
    rows, names = rows_of("words", [f"p{at}" for at in range(60)]), ("iql", "bc")
    measured = [fit(rows, f"algorithm={name}", "data.test_share=0.5") for name in names]
    assert trl_unlearn.compare(measured)["metric"] == "eval/estimated_return"
    with pytest.raises(UserError, match=r"data\.test_share"):
        trl_unlearn.compare([fit(rows, f"lr={lr}") for lr in (0.1, 0.01)])


def test_an_estimate_that_is_no_longer_supported_leaves_the_summary(fit, monkeypatch):
    from trl_unlearn.estimation.estimator import ReturnEstimator

    real, lost = ReturnEstimator.estimate, iter([{}, {"estimate": None}])
    monkeypatch.setattr(ReturnEstimator, "estimate", lambda *given: real(*given) | next(lost))
    run = fit(rows_of("words"), "data.test_share=0.7", "eval.every=4")
    assert len(curves(run)["eval/estimated_return"]) == 1
    assert "eval/estimated_return" not in summary(run)["metrics"]


def test_a_run_whose_values_diverge_says_so_and_is_not_exported(fit, command, caplog):
    run = fit(rows_of("words"), "lr=30", "gamma=0.5", "weight_decay=0")
    assert "diverged" in summary(run)["diverged"]
    caplog.clear()
    trl_unlearn.load(run)
    assert "not to be trusted" in caplog.text
    with pytest.raises(UserError, match=r"is not exported, since .* diverged"):
        trl_unlearn.export(run)
    assert trl_unlearn.forget(run, "p3")["cost"]["shards_rewound"] == 1
    for rows in (rows_of("words"), [row | {"reward": 0} for row in rows_of("words")]):
        assert "diverged" not in summary(fit(rows, "gamma=0.5"))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"method": "sharded"}, "learns from a log"),
        ({"method": "iql"}, "no method: train `exact_logged`"),
        ({"transfer.source.id": "CartPole-v1"}, "takes no source"),
        ({"dqn.double": True}, "a key of dqn"),
        ({"algorithm": "bc", "iql.beta": 1}, "a key of iql"),
    ],
)
def test_keys_that_would_do_nothing_are_refused(keys, message, train):
    with pytest.raises(UserError, match=message):
        train("exact_logged", keys)


def test_the_logs_own_return_has_every_reward_however_the_file_marks_episodes(fit, file, caplog):
    rows, whole = rows_of("words"), rows_of("numbered")
    named, numbered, total = fit(rows), fit(whole), sum(row["reward"] for row in rows) / 30

    def logged(run, changed, *keys):
        return trl_unlearn.eval(run, *keys, data=file(changed, "other"))["logged_return"]

    found = [
        logged(named, [row | {"truncated": row["time"] == 4} for row in rows]),
        logged(named, [row | {"action": ""} if row["time"] % 2 == 0 else row for row in rows]),
        logged(
            named, [row | {"paid": row["reward"] * 2} for row in rows], "data.columns.reward=paid"
        )
        / 2,
        logged(numbered, [row | {"next_obs_0": round(row["next_obs_0"], 3)} for row in whole]),
        logged(
            numbered,
            [r | {"next_obs_0": "", "terminated": 0} if r["terminated"] else r for r in whole],
        ),
    ]
    late = [[r | {"reward": ""}, r | {"action": "", "time": r["time"] + 0.5}] for r in rows]
    found.append(logged(named, [each for pair in late for each in pair]))
    assert found == pytest.approx([total] * 6)
    assert "count as new episodes" not in caplog.text
    logged(numbered, whole[:2] + whole[3:])
    assert "count as new episodes: 1" in caplog.text


@pytest.mark.parametrize(("kind", "theirs"), [("words", {"note": "abc"}), ("numbered", None)])
def test_what_only_a_held_out_person_wrote_changes_no_model(kind, theirs, fit):
    person = next(f"x{at}" for at in range(99) if is_held_out(0.3, f"x{at}"))
    odd = rows_of("a numbered amount", [person], 120)
    odd = [row | theirs for row in rows_of(kind, [person])] if theirs else odd
    rows = [row | dict.fromkeys(theirs or (), "") for row in rows_of(kind)]
    runs = [fit(rows + more, "data.test_share=0.3") for more in (odd, [])]
    assert model_bytes(runs[0]) == model_bytes(runs[1])
    assert trl_unlearn.forget(runs[0], person)["cost"]["updates"] == 0
    assert differences(*runs) == []


@pytest.mark.parametrize("form", ["{:,.2f}", "{:.2f} mg"])
def test_amounts_with_marks_are_never_taken_for_choices(form, fit):
    rows = [row | {"action": form.format(9 * row["action"])} for row in rows_of("an amount")]
    with pytest.raises(UserError, match=r"150 different actions.*data\.continuous=true"):
        fit(rows)
    assert 900 < trl_unlearn.load(fit(rows, "data.continuous=true")).act({"level": 0}) < 1350


def test_a_word_among_amounts_is_refused_by_its_line(fit, file):
    rows = rows_of("an amount")
    with pytest.raises(UserError, match="line 2, column 'action': 'skipped' is no amount"):
        fit([rows[0] | {"action": "skipped"}, *rows[1:]])
    with pytest.raises(UserError, match="the action 'skipped' is no amount"):
        trl_unlearn.add(fit(rows), file([rows[0] | {"user_id": ODD, "action": "skipped"}], "more"))


def test_an_action_that_its_own_mask_forbids_is_learned_from(fit):
    rows = [row | {"action_mask_0": 1, "action_mask_1": 0} for row in rows_of("words")]
    run = fit(rows, "data.columns.actions=[keep,raise]", "data.test_share=0.5")
    assert trl_unlearn.load(run).probabilities({"level": 0}, action_mask=[0, 1])["keep"] == 0
    assert np.isfinite([*summary(run)["metrics"].values()]).all()


def test_held_out_people_keep_the_reward_of_a_last_row_that_leads_nowhere(fit):
    cut = {"next_obs_0": "", "terminated": False}
    rows = [row | {"reward": 1} | (cut if row["terminated"] else {}) for row in rows_of("numbered")]
    assert summary(fit(rows, "data.test_share=0.5"))["metrics"]["eval/logged_return"] == 5


def test_random_play_can_be_held_out(train):
    keys = "data.generated_episodes=20", "data.test_share=0.5", "eval.episodes=1"
    assert summary(train("exact_logged", SHORT, *keys))["metrics"]["eval/logged_return"] > 8


def test_a_test_file_of_one_person_leaves_neither_its_name_nor_its_columns(fit, file):
    theirs = [row | {"propensity": 0.5} for row in rows_of("words", [ODD])]
    run = fit(rows_of("words"), {"data.test_path": file(theirs, ODD)})
    trl_unlearn.forget(run, ODD)
    assert differences(run, fit(rows_of("words"))) == []


@pytest.mark.slow
@pytest.mark.skipif(not WEEKS.exists(), reason="needs the CTN-0094 data beside the checkout")
def test_imitating_a_real_log_is_estimated_to_earn_what_it_did(train, monkeypatch):
    monkeypatch.undo()
    columns = {"action": "dose_change", "reward": "clear_next_week", "time": "week"}
    keys = {"algorithm": "bc", "data": {"user_column": "patient", "columns": columns}}
    found = trl_unlearn.eval(train("exact_logged", keys, data=WEEKS), data=WEEKS, sample=True)
    assert found["logged_return"] == pytest.approx(6.60, abs=0.005)
    assert 4.5 < found["low"] < 6.60 < found["high"] < 9


@pytest.mark.slow
def test_conservative_dqn_diverges_on_a_good_policys_log_only_with_too_small_a_penalty(train, file):
    env, rng, rows = gym.make("CartPole-v1"), np.random.default_rng(0), []
    for person in range(200):
        (seen, _), ends = env.reset(seed=person), [False]
        while not any(ends):
            best = int(seen @ [0.05, 0.15, 1.5, 0.5] > 0)
            action = int(rng.integers(2)) if rng.random() < 0.3 else best
            reached, reward, *ends, _ = env.step(action)
            row = {"user_id": person, "action": action, "reward": reward, "terminated": ends[0]}
            pairs = ("obs", seen), ("next_obs", reached)
            rows.append(row | {f"{name}_{at}": x[at] for name, x in pairs for at in range(4)})
            seen = reached
    assert "diverged" not in summary(train("exact_dqn_logged", data=(path := file(rows))))
    assert "diverged" in summary(train("exact_dqn_logged", "conservatism=0.1", data=path))
