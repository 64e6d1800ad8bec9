"""Logs with their own column names, and the steps that their rows make."""

import json

import numpy as np
import pytest

from trl_unlearn import UserError
from trl_unlearn.configs.loading import load_config
from trl_unlearn.data.log_schema import learn_schema, transitions
from trl_unlearn.data.logs import read_log
from trl_unlearn.data.placeholders import PlaceholderCheck

NAN = float("nan")
CLEAN = """Patient,Week,Age,Town,Dose change,Clear
bo,1,40,York,raise,0
bo,2,41,York,keep,1
al,1,30,Leeds,lower,1
al,2,,Leeds,raise,0
al,10,32,York,keep,2
"""
HEADER, *LINES = CLEAN.splitlines(keepends=True)
NAMES = "data={user_column: patient, columns: {action: dose_change, reward: clear, time: week}}"


@pytest.fixture
def read(tmp_path):
    def write_and_encode(text, *settings, name="log.csv"):
        (tmp_path / name).write_text(text)
        data = load_config("exact_dqn_logged", {"data.path": str(tmp_path / name)}, *settings).data
        log = read_log(
            data.table(data.path),
            user_column=data.user_column,
            user_filter=bool,
            codecs=None,
            keys=data.keys,
            lost_rewards=data.lost_rewards,
            check=PlaceholderCheck("data.lost_rewards={}", bool),
        )
        schema, steps = None, log.steps
        if "observation" not in steps:
            schema = learn_schema([log], data.history)
            steps = transitions("it", log, schema, schema.codecs(log.mask_size)).steps
        found = {name: column.tolist() for name, column in steps.items()}
        return found | {"users": log.users, "actions": schema and schema.actions}

    return write_and_encode


def test_each_row_leads_to_the_persons_next(read, caplog):
    # The age, whether it is missing, Leeds and York.
    al, bo = [[30, 0, 1, 0], [NAN, 1, 1, 0], [32, 0, 0, 1]], [[40, 0, 0, 1], [41, 0, 0, 1]]
    expected = {
        "users": ["al", "bo"],
        "actions": ["keep", "lower", "raise"],
        "user": [0, 0, 0, 1, 1],
        "episode": [0, 0, 0, 1, 1],
        "is_first": [True, False, False, True, False],
        "observation": al + bo,
        "action": [1, 2, 0, 2, 0],
        "reward": [1, 0, 2, 0, 1],
        "next_observation": [al[1], al[2], al[2], bo[1], bo[1]],
        "terminated": [False, False, True, False, True],
        "truncated": [False] * 5,
    }
    np.testing.assert_equal(read(CLEAN, NAMES), expected)
    assert "the features are age, town (text)" in caplog.text
    assert "The actions are 'raise' (2), 'keep' (2), 'lower' (1)" in caplog.text
    assert "A last row ends its episode (data.last_row=truncated" in caplog.text


@pytest.mark.parametrize(
    "text",
    [
        HEADER + "".join(LINES[at] for at in (4, 1, 2, 0, 3)),
        CLEAN.replace(",1,", ",2024-01-31,")
        .replace(",2,", ",2024-02-07,")
        .replace(",10,", ",2025-01-01,"),
        "Weekly visits\n\n" + CLEAN.replace(",", ";").replace(";;", ";NA;"),
        CLEAN.replace("41,York", "41, YORK").replace("raise,0\nbo", "Raise,no\nbo"),
    ],
)
def test_order_and_spelling_do_not_matter(read, text):
    np.testing.assert_equal(read(text, NAMES), read(CLEAN, NAMES))


def test_a_last_row_that_was_cut_off_is_only_a_next_observation(read):
    found = read(CLEAN, NAMES, "data.last_row=truncated")
    assert (found["reward"], found["terminated"]) == ([1, 0, 0], [False] * 3)
    assert [row[0] for row in found["next_observation"]][1:] == [32, 41]
    assert found["actions"] == ["lower", "raise"]  # Nothing is learned of "keep".


def test_marked_ends_episodes_and_a_final_state(read):
    text = "user_id,episode,x,action,reward,done\na,p,1,0,1,yes\na,p,2,1,2,\na,p,3,,,yes\n"
    found = read(text + "a,q,4,0,3,no\na,q,5,1,4,no\n")
    assert found["observation"] == [[1], [2], [4]]
    assert found["terminated"] == [True, True, False]
    assert found["next_observation"][2] == [5]


def test_rows_that_nothing_orders_are_a_bandits(read, caplog):
    text = "user_id,x,action,reward,propensity\na,1,10,1,0.5\na,2,-1,0,0.2\nb,3,10.0,1,1\n"
    found = read(text)
    assert (found["terminated"], found["episode"]) == ([True] * 3, [0, 1, 2])
    assert (found["observation"], found["actions"]) == ([[1], [2], [3]], [-1, 10])
    assert "as in a bandit" in caplog.text
    assert read(text, "data.last_row=terminated")["terminated"] == [False, True, True]
    assert read(text, "data.ignore=[x]")["observation"] == [[0]] * 3
    with pytest.raises(UserError, match="line 3, column 'propensity': a propensity should be"):
        read(text.replace("0.2", "0"))


def test_next_columns_are_no_features_and_may_end_blank(read):
    text = "user_id,x,next_x,action,reward\na,1,2,go,0\na,5,6,go,0\na,6,,stop,1\n"
    found = read(text)
    assert (found["observation"], found["next_observation"]) == ([[1], [5], [6]], [[2], [6], [6]])
    assert (found["terminated"], found["episode"]) == ([False, False, True], [0, 1, 1])


def test_whole_transitions_may_end_blank_too(read, caplog):
    text = "user_id,obs_0,action,reward,next_obs_0,terminated\na,1,0,0,2,no\na,2,1,1,,yes\n"
    assert read(text)["next_observation"] == [[2], [2]]
    assert read(text.replace("yes", "no"))["observation"] == [[1]]
    assert "not learned from: 1, first in line 3" in caplog.text
    with pytest.raises(UserError, match="line 2, column 'next_obs_0': only an episode's last"):
        read(text.replace("2,no", ",no"))


def test_history_repeats_an_episodes_first_row(read):
    found = read(CLEAN.replace(",,", ",31,"), NAMES, "data.history=3", "data.ignore=[town]")
    al = [[30, 30, 30], [30, 30, 31], [30, 31, 32]]
    assert found["observation"] == [*al, [40, 40, 40], [40, 40, 41]]
    assert found["next_observation"][:2] == al[1:]


def test_a_lost_reward_leaves_its_row_as_a_next_observation(read):
    found = read(CLEAN.replace("raise,0\nal", "raise,-99\nal"), NAMES, "data.lost_rewards=[-99]")
    assert (found["reward"], found["episode"]) == ([1, 2, 0, 1], [0, 1, 2, 2])
    assert found["next_observation"][0][1] == 1


def test_masks_follow_their_rows(read):
    text = (
        "user_id,time,x,action,reward,action_mask_0,action_mask_1\na,2,6,1,0,0,1\na,1,5,0,0,1,0\n"
    )
    found = read(text)
    assert found["observation"] == [[5, 1, 0], [6, 0, 1]]
    assert found["next_observation"] == [[6, 0, 1], [6, 1, 1]]


def test_json_rows_with_other_keys_need_the_features_listed(read):
    rows = [{"user_id": "a", "x": 1}, {"user_id": "b", "x": 2, "y": 3}]
    text = json.dumps([row | {"action": "go", "reward": 1} for row in rows])
    with pytest.raises(UserError, match=r"data.columns.observation=\[x,y\]"):
        read(text, name="log.json")
    text = text.replace('"x": 1', '"y": 0')
    found = read(text, "data.columns.observation=[x,y]", name="log.json")
    np.testing.assert_equal(found["observation"], [[NAN, 1, 0], [2, 0, 3]])


@pytest.mark.parametrize(
    ("old", "new", "setting", "cause"),
    [
        ("", "", "data.columns.action=null", r"columns.action=NAME; it has patient, week, age"),
        ("", "", "data.columns.time=weak", "no column 'weak', which data.columns.time names"),
        ("", "", "data.columns.observation=[age,clear]", "'clear' is the reward"),
        ("", "", "data.columns.actions=[keep,raise]", "line 4, .*'lower' is not among"),
        ("", "", "data.user_column=user_id", "set data.user_column=patient"),
        (CLEAN, HEADER + "al,1,30,York,,1", "seed=0", "has no step to learn from"),
        ("al,10", "al,1", "seed=0", "line 6, column 'week': .* this time in line 4"),
        ("al,10", "al,", "seed=0", "line 6, column 'week': each row needs a time"),
        ("keep,2", "keep,lots", "seed=0", "line 6, column '[Cc]lear'"),
    ],
)
def test_a_mistake_is_named(read, old, new, setting, cause):
    with pytest.raises(UserError, match=cause):
        read(CLEAN.replace(old, new), NAMES, setting)


def test_an_action_with_a_mark_for_thousands_is_not_taken_for_a_fraction(read):
    doses = CLEAN.replace("raise", "1.000").replace("keep", "500").replace("lower", "1.500")
    with pytest.raises(UserError, match=r"line 2, column 'dose_change': '1.000' has a mark"):
        read(doses, NAMES)
    assert read(doses, NAMES, "data.decimal=comma")["actions"] == [500, 1000, 1500]
    assert read(doses, NAMES, "data.decimal=point")["actions"] == [1, 1.5, 500]
    assert read(doses.replace(",500", ",0.000"), NAMES)["actions"] == [0, 1, 1.5]


@pytest.mark.parametrize("late", ["done", "timeout", "next_age"])
def test_a_key_that_the_first_json_row_leaves_out_is_not_passed_over(read, late):
    row = {"user_id": "al", "age": 1, "action": "go", "reward": 1}
    text = f"{json.dumps(row)}\n{json.dumps(row | {late: 1})}"
    with pytest.raises(UserError, match=f"line 2, column '{late}': the first row lacks it"):
        read(text, "data.columns.observation=[age]", name="log.jsonl")


def test_every_feature_that_was_not_asked_for_is_named(read, caplog):
    names = [*(f"a_long_name_{at}" for at in range(80)), "outcome"]
    read(f"user_id,action,reward,{','.join(names)}\nal,go,1{',1' * len(names)}\n")
    assert ", ".join(names) in caplog.text


def test_a_title_that_is_a_columns_name_is_no_header(read):
    np.testing.assert_equal(read(f"Dose change,,,,,\n{CLEAN}", NAMES), read(CLEAN, NAMES))


@pytest.mark.parametrize("role", ["action", "reward"])
def test_ids_are_not_learned_from(read, role):
    with pytest.raises(
        UserError, match=f"'patient' is the column of ids, and so cannot be the {role}"
    ):
        read(CLEAN, NAMES, f"data.columns.{role}=patient")
