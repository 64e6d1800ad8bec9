"""Logs of continuous actions, as whole transitions and under their own names."""

import numpy as np
import pytest
from forgetting_helpers import write_csv
from gymnasium.spaces import Box, Discrete
from helpers import TINY_SAC, model_bytes

import trl_unlearn
from trl_unlearn import UserError
from trl_unlearn.configs.logs import LogTableKeys
from trl_unlearn.core.codecs import Codecs
from trl_unlearn.data.log_schema import in_spaces
from trl_unlearn.data.logs import read_log

ACTIONS = Box(np.float32([0, -0.1]), np.float32([2000, 0.1]))
TAKEN = np.float32([[1500, 0.1], [12.5, -0.1], [0, 0.05]])
OWN = {"action": ["Dose", "rate"], "time": "week"}
NAMED = """user_id;week;level;rate;Dose;reward
a;2;0,5;-10%;12,5 mg;1
a;1;0;10%;1.500 mg;0
b;1;1;5%;0 mg;2
a;3;1;;;
"""


def read(path, space=ACTIONS, **columns):
    keys, codecs = LogTableKeys(columns=columns), Codecs.from_spaces(Box(-9, 9, (1,)), space)
    source, named = keys.table(path), keys.log_keys("transfer.source")
    log = read_log(source, user_column="user_id", user_filter=bool, codecs=codecs, keys=named)
    return in_spaces(source, log, codecs).steps


def whole(tmp_path, **changes):
    seen = [("a", 0, 0.5, False), ("a", 0.5, 1, True), ("b", 1, 1, True)]
    rows = [
        {"user_id": user, "obs_0": now, "action_0": dose, "action_1": rate, "reward": at}
        | {"next_obs_0": then, "terminated": ends}
        for at, ((user, now, then, ends), (dose, rate)) in enumerate(zip(seen, TAKEN, strict=True))
    ]
    rows[1] |= changes
    return write_csv(tmp_path / "whole.csv", [rows[0], rows[2], rows[1]])


def test_own_names_units_and_decimal_commas_give_the_whole_transitions(tmp_path):
    (tmp_path / "own.csv").write_text(NAMED)
    plain = read(whole(tmp_path))
    np.testing.assert_array_equal(plain["action"], TAKEN, strict=True)
    np.testing.assert_equal(read(tmp_path / "own.csv", **OWN), plain)
    np.testing.assert_equal(read(whole(tmp_path), action=["action_0", "action_1"]), plain)


@pytest.mark.parametrize(("column", "keys"), [("action", {}), ("dose", {"action": "dose"})])
def test_one_entry_needs_one_column_and_whole_numbers_are_no_indices(tmp_path, column, keys):
    path = write_csv(tmp_path / "a.csv", [{"level": 0, column: d, "reward": 1} for d in (7, 3)])
    assert read(path, Box(0, 9, (1,)), **keys)["action"].tolist() == [[7], [3]]


@pytest.mark.parametrize(
    ("changes", "keys", "cause"),
    [
        ({"action_1": 0.11}, {}, "line 4, column 'action_1': it is 0.11, .* from -0.1 to 0.1"),
        ({"action_1": 1}, {"reward": "reward"}, "line 4, column 'action_1': it is 1.0"),
        ({"action_0": ""}, {"reward": "reward"}, "line 4, column 'action_0': it is blank"),
        ({"action_0": "high"}, {"reward": "reward"}, "line 4.*'action_0'"),
        ({}, {"action": "action_0"}, "1 action columns, and an action has 2"),
        ({}, {"action": ["action_0", "rat"]}, "no column 'rat'"),
        ({}, {"action": ["action_0"] * 2}, "lists a column twice"),
        ({}, {"action": ["action_0", "reward"]}, "'reward' for two things"),
        ({}, {"observation": ["action_1"]}, "is the action, and so cannot be a feature"),
        ({}, {"actions": ["low", "high"]}, "lists discrete actions"),
    ],
)
def test_a_mistake_is_named(tmp_path, changes, keys, cause):
    with pytest.raises(UserError, match=cause):
        read(whole(tmp_path, **changes), **keys)


def test_an_agent_with_discrete_actions_says_what_it_needs(tmp_path):
    with pytest.raises(UserError, match="this agent needs discrete actions"):
        read(whole(tmp_path), Discrete(2))


@pytest.mark.parametrize("method", ["sac", "sharded"])
@pytest.mark.slow
def test_sac_learns_from_such_a_source_and_forgets_its_people(train, tmp_path, method):
    rng, names = np.random.default_rng(0), ["x", "y", "left", "right", "reward"]
    rows = [
        {"user_id": f"p{at % 6}"} | dict(zip(names, rng.uniform(-1, 1, 5), strict=True))
        for at in range(40)
    ]
    source = {"path": write_csv(tmp_path / "log.csv", rows), "columns.action": ["left", "right"]}
    keys = {"method": method, "transfer.source": source}
    run, never = train(TINY_SAC, keys), train(TINY_SAC, keys, {"exclude_users": ["p1"]})
    assert model_bytes(run) != model_bytes(never)
    assert trl_unlearn.forget(run, "p1", retrain=method == "sac")["guarantee"] == "exact"
    assert model_bytes(run) == model_bytes(never)
