"""Minari data sets, wherever a log of episodes is read."""

import json
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from forgetting_helpers import SETTINGS, logged_rows, write_csv
from gymnasium import spaces
from toys import Clinic

import trl_unlearn
from trl_unlearn import UserError
from trl_unlearn.core.codecs import Codecs
from trl_unlearn.core.log_keys import LogKeys
from trl_unlearn.core.spaces import describe
from trl_unlearn.core.table_source import TableSource
from trl_unlearn.data.demonstrations import read_demonstrations
from trl_unlearn.data.logs import read_log

minari = pytest.importorskip("minari")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:minari")

ROSTER = ["007", "7", "zoë", "007"]
NAME = "clinic/visits-v0"
SEEN, ACTIONS = Clinic().observation_space, Clinic().action_space


@pytest.fixture
def save(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))

    def create(episodes, seen=SEEN, actions=ACTIONS, **options):
        buffers = [minari.data_collector.EpisodeBuffer(**each) for each in episodes]
        return minari.create_dataset_from_buffers(
            NAME, buffers, observation_space=seen, action_space=actions, **options
        )

    return create


def visits(people_in="infos"):
    rows = logged_rows(ROSTER)
    for number, user in enumerate(ROSTER):
        own = [row for row in rows if row["episode"] == number]
        seen = [[row["obs_0"], row["obs_1"]] for row in own]
        people = {
            "infos": {"infos": {"User ID": [user] * (len(own) + 1)}},
            "options": {"options": {"user_id": user}},
        }
        yield people.get(people_in, {}) | {
            "observations": np.float32([*seen, [own[-1]["next_obs_0"], own[-1]["next_obs_1"]]]),
            "actions": np.array([row["action"] for row in own]),
            "rewards": [row["reward"] for row in own],
            "terminations": [row["terminated"] for row in own],
            "truncations": [row["truncated"] for row in own],
        }


def two_steps(observations, actions):
    ends = {"terminations": [False, True], "truncations": [False, False]}
    return [{"observations": observations, "actions": actions, "rewards": [0.5, 1.0], **ends}]


def codecs_of(seen=SEEN, actions=ACTIONS):
    return Codecs.from_description({"observations": describe(seen), "actions": describe(actions)})


def plain(log):
    return {"users": log.users} | {name: each.tolist() for name, each in log.steps.items()}


def load(path=f"minari:{NAME}", **options):
    usual = {"user_column": "user_id", "needs_users": False, "user_filter": bool, "codecs": None}
    return plain(read_log(TableSource.of(path), **usual | options))


@pytest.mark.parametrize(
    ("people_in", "stored_as"),
    [("infos", "hdf5"), ("options", "hdf5"), ("metadata", "hdf5"), ("infos", "arrow")],
)
def test_a_data_set_gives_the_log_of_the_same_csv(save, tmp_path, people_in, stored_as):
    data = save(visits(people_in), data_format=stored_as)
    if people_in == "metadata":
        data.storage.update_episode_metadata([{"user_id": user} for user in ROSTER])
    table = Path(write_csv(tmp_path / "log.csv", logged_rows(ROSTER)))
    assert load(table)["users"] == ROSTER[:3]
    assert load() == load(tmp_path / NAME) == load(tmp_path / NAME / "data") == load(table)
    shown, listed = (
        plain(read_demonstrations(TableSource.of(path), codecs_of(), "user_id", True, "7".__ne__))
        for path in (tmp_path / NAME, table)
    )
    assert shown == listed


def test_without_ids_each_episode_is_a_person_and_a_source_is_no_ones(save, caplog):
    save(visits(None))
    assert load()["users"] == ["0", "1", "2", "3"]
    assert "each episode is a person" in caplog.text
    assert load(keys=LogKeys("transfer.source"))["users"] == []
    with pytest.raises(UserError, match="has no column 'patient'"):
        load(user_column="patient", needs_users=True)


def test_training_on_a_data_set_gives_the_model_of_the_same_csv(save, train, tmp_path):
    save(visits())
    short = SETTINGS["logged"] | {"steps": 20, "unlearning.slices": 1, "eval.every": 0}
    first, second = (
        (train(short, f"data.path={path}") / "model.safetensors").read_bytes()
        for path in (f"minari:{NAME}", write_csv(tmp_path / "log.csv", logged_rows(ROSTER)))
    )
    assert first == second


def test_nested_spaces_are_packed_as_the_environments_are(save):
    pair = spaces.Tuple([spaces.Discrete(3, start=5), spaces.Box(0, 9, (2,))])
    seen = spaces.Dict({"pair": pair, "lit": spaces.Discrete(2)})
    actions = spaces.MultiDiscrete([2, 3])
    places = np.float32([[1, 2], [3, 4], [5, 6]])
    observed = {"pair": (np.array([5, 7, 6]), places), "lit": np.array([1, 0, 1])}
    save(two_steps(observed, np.array([[1, 2], [0, 1]])), seen, actions)

    log = load(codecs=(codecs := codecs_of(seen, actions)))
    assert log["observation"] == [[1, 0, 1, 2], [0, 2, 3, 4]]
    last = codecs.observations.encode({"pair": (6, places[2]), "lit": 1})
    assert log["next_observation"][1] == last.tolist()
    assert [codecs.actions.decode(each).tolist() for each in log["action"]] == [[1, 2], [0, 1]]
    for other, cause in [
        (codecs_of(SEEN, actions), "has 4 obs columns, and an observation has 2"),
        (codecs_of(spaces.Dict({"pair": pair, "up": seen["lit"]}), actions), "keys and shapes"),
        (codecs_of(seen, spaces.MultiDiscrete([3, 2])), "its actions are"),
        (codecs_of(seen, spaces.Discrete(2)), "step 0, column 'action'"),
    ]:
        with pytest.raises(UserError, match=cause):
            load(codecs=other)


def test_a_text_in_the_observation_is_left_out_with_a_warning(save, caplog):
    seen = spaces.Dict({"cell": spaces.Discrete(4), "mission": spaces.Text(9)})
    save(two_steps({"cell": np.array([3, 0, 1]), "mission": ["go"] * 3}, np.array([0, 1])), seen)
    assert load()["observation"] == [[3], [0]]
    assert "'mission' is text, and is not read" in caplog.text


def test_continuous_actions_are_read_for_an_agent_that_has_them(save, train):
    box, taken = spaces.Box(-1, 1, (2, 1)), np.float32([[[0.5], [-1]], [[0], [0.25]]])
    save(two_steps(np.zeros((3, 2)), taken), actions=box)
    path, codecs = TableSource.of(f"minari:{NAME}"), Codecs.from_spaces(SEEN, box)
    log = read_log(path, user_column=None, user_filter=bool, codecs=codecs)
    shown = read_demonstrations(path, codecs, None, False, bool)
    assert log.steps["action"].tolist() == shown.steps["action"].tolist() == [[0.5, -1], [0, 0.25]]
    assert load()["action"] == [[0.5, -1], [0, 0.25]]
    keys = {"steps": 2, "unlearning": {"shards": 1, "slices": 1}, "data.user_column": None}
    action = trl_unlearn.load(train("exact_logged", keys, data=f"minari:{NAME}")).act([0, 0])
    assert ((action >= [0, -1]) & (action <= [0.5, 0.25])).all()
    with pytest.raises(UserError, match=r"its actions are .*Box"):
        read_demonstrations(path, Codecs.from_spaces(SEEN, ACTIONS), None, False, bool)


def test_code_that_a_data_set_names_is_never_imported(save, tmp_path, monkeypatch):
    save(visits())
    (tmp_path / "planted.py").write_text("raise SystemExit('it was imported')")
    monkeypatch.syspath_prepend(tmp_path)
    spec = gym.envs.registration.EnvSpec("Planted-v0", "planted:Task").to_json()
    file = tmp_path / NAME / "data" / "metadata.json"
    metadata = json.loads(file.read_text()) | {"env_spec": spec, "eval_env_spec": spec}
    file.write_text(json.dumps(metadata))
    assert load()["users"] == ROSTER[:3]

    del metadata["action_space"]
    file.write_text(json.dumps(metadata))
    with pytest.raises(UserError, match="does not state its spaces"):
        load()
    with pytest.raises(SystemExit, match="it was imported"):  # Minari's own loader does.
        minari.load_dataset(NAME)


def test_ids_under_another_name_are_noticed(save):
    save([each | {"options": {"Patient": "7"}} for each in visits("nowhere")])
    with pytest.raises(UserError, match="'patient' seems to say whose"):
        load()
    assert load(user_column="patient")["users"] == ["7"]
    assert load(user_column=None)["users"] == ["0", "1", "2", "3"]


def test_what_is_absent_damaged_or_newer_is_named(save, tmp_path, monkeypatch):
    with pytest.raises(UserError, match=f"`minari download {NAME}` fetches it"):
        load()
    with pytest.raises(UserError, match="has no file that ends in"):
        load(tmp_path)
    save(visits()).storage.update_metadata({"total_episodes": 3})
    with pytest.raises(UserError, match=r"lists \d+ steps, but \d+ were found"):
        load()
    stored = tmp_path / NAME / "data" / "main_data.hdf5"
    stored.write_bytes(stored.read_bytes()[:1000])
    with pytest.raises(UserError, match=r"cannot read the Minari data set .*truncated"):
        load()
    monkeypatch.setattr(minari, "supported_dataset_versions", set())
    with pytest.raises(UserError, match="is from Minari"):
        load()
    monkeypatch.setitem(sys.modules, "minari", None)
    with pytest.raises(UserError, match=r"pip install 'trl_unlearn\[minari\]'"):
        load(tmp_path / NAME)


@pytest.mark.parametrize("is_inside", [False, True])
def test_action_masks_are_read_from_the_infos_or_the_observations(save, is_inside):
    masks, seen = np.int8([[1, 0], [0, 1], [0, 0]]), np.float32([[5], [6], [7]])
    space, actions = spaces.Box(0, 9, (1,)), spaces.Discrete(2)
    (episode,) = two_steps(seen, np.array([0, 1]))
    if is_inside:
        space = spaces.Dict(action_mask=spaces.MultiBinary(2), seen=space)
        episode["observations"] = {"action_mask": masks, "seen": seen}
    else:
        episode["infos"] = {"action_mask": masks}
    save([episode], space, actions)
    log = read_log(
        TableSource.of(f"minari:{NAME}"), user_column=None, user_filter=bool, codecs=None
    )
    assert log.mask_size == 2
    assert log.steps["observation"][:, -3:].tolist() == [[5, 1, 0], [6, 0, 1]]
    assert log.steps["next_observation"][:, -3:].tolist() == [[6, 0, 1], [7, 0, 0]]
