"""Logs whose observations are images, from NPZ files and Minari."""

import gymnasium as gym
import minari
import numpy as np
import pytest
from helpers import model_bytes

import trl_unlearn
from trl_unlearn import UserError
from trl_unlearn.core.codecs import Codecs
from trl_unlearn.core.table_source import TableSource
from trl_unlearn.data.logs import read_log

GAME = {"id": "trl_unlearn/Catch-v0", "kwargs": {"side": 5, "balls": 1}}
BRIEF = {"steps": 8, "batch_size": 4, "network.hidden": [4], "eval.every": 0}
BRIEF |= {"unlearning": {"shards": 2, "slices": 2, "snapshot_every": 4}}


def play(people):
    env, rng, steps = gym.make(GAME["id"], **GAME["kwargs"]), np.random.default_rng(0), []
    for number, user in enumerate(people):
        seen, _ = env.reset(seed=number)
        for action in rng.integers(3, size=4):
            reached, reward, ended, *_ = env.step(action)
            steps.append((seen, action, reward, reached, ended, user, number))
            seen = reached
    names = "obs", "action", "reward", "next_obs", "terminated", "user_id", "episode"
    return dict(zip(names, map(np.array, zip(*steps, strict=True)), strict=True))


@pytest.fixture
def saved(tmp_path):
    def save(arrays, name="log"):
        np.savez_compressed(tmp_path / f"{name}.npz", **arrays)
        return tmp_path / f"{name}.npz"

    return save


def read(path, codecs=None):
    return read_log(TableSource.of(path), user_column="user_id", user_filter=bool, codecs=codecs)


def test_an_npz_gives_its_steps_whatever_the_names_and_the_order(saved):
    arrays = play("abc")
    log = read(saved(arrays))
    assert log.users == list("abc")
    assert log.steps["observation"].dtype == np.uint8
    for column, name in (("observation", "obs"), ("next_observation", "next_obs")):
        assert np.array_equal(log.steps[column], arrays[name].reshape(12, -1))
    assert log.steps["episode"].tolist() == arrays["episode"].tolist()

    names = {"obs": "Observations", "action": "actions", "terminated": "dones"}
    in_turns = np.arange(12).reshape(3, 4).T.ravel()
    other = {names.get(name, name): each[in_turns] for name, each in arrays.items()}
    del other["next_obs"], other["episode"]
    other |= {"reward": other["reward"][:, None], "user_id": other["user_id"].astype("S")}
    linked, goes_on = read(saved(other)).steps, ~arrays["terminated"]
    assert np.array_equal(linked["observation"], log.steps["observation"])
    assert np.array_equal(
        linked["next_observation"][goes_on], log.steps["next_observation"][goes_on]
    )


def test_a_mask_inside_a_minari_observation_is_the_agents_own(train, tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    parts = {
        "board": gym.spaces.Box(0, 1, (5, 5), np.uint8),
        "action_mask": gym.spaces.MultiBinary(3),
    }
    seen = {"board": np.ones((3, 5, 5), np.uint8), "action_mask": np.int8([[0, 1, 0]] * 3)}
    steps = {"actions": np.ones(2, int), "rewards": [0, 1], "terminations": [False, True]}
    episode = minari.data_collector.EpisodeBuffer(
        observations=seen, truncations=[False] * 2, **steps
    )
    spaces = {"observation_space": gym.spaces.Dict(parts), "action_space": gym.spaces.Discrete(3)}
    with pytest.warns(UserWarning, match="set to None|No env|env_spec"):
        minari.create_dataset_from_buffers("masked-v0", [episode], **spaces)
    agent = trl_unlearn.load(train("exact_logged", BRIEF, "data.path=minari:masked-v0"))
    assert agent.act({"board": seen["board"][0], "action_mask": [0, 0, 1]}) == 2


def test_minari_gives_the_same_log(saved, tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    arrays, env = play("abc"), gym.make(GAME["id"], **GAME["kwargs"])
    episodes = [
        minari.data_collector.EpisodeBuffer(
            observations=np.concatenate([arrays["obs"][rows], arrays["next_obs"][rows][-1:]]),
            actions=arrays["action"][rows],
            rewards=list(arrays["reward"][rows]),
            terminations=list(arrays["terminated"][rows]),
            truncations=[False] * 4,
            options={"user_id": user},
        )
        for user, rows in zip("abc", np.arange(12).reshape(3, 4), strict=True)
    ]
    spaces = env.observation_space, env.action_space
    with pytest.warns(UserWarning, match="set to None|No env|env_spec"):
        minari.create_dataset_from_buffers(
            "catch-v0", episodes, observation_space=spaces[0], action_space=spaces[1]
        )
    for codecs in (None, Codecs.from_spaces(*spaces)):
        ours, theirs = read("minari:catch-v0", codecs), read(saved(arrays), codecs)
        assert all(np.array_equal(ours.steps[name], theirs.steps[name]) for name in theirs.steps)


@pytest.mark.parametrize(
    ("config", "env"), [("exact_logged", {}), ("exact_dqn_logged", {"env": GAME})]
)
def test_an_agent_learns_from_it_through_a_cnn_and_forgets_exactly(train, saved, config, env):
    arrays = play("abcdefgh")
    arrays["action_mask"] = arrays["next_action_mask"] = np.ones((32, 3), bool)
    keys = config, BRIEF, env, {"data.path": saved(arrays)}
    run, fresh = train(*keys), train(*keys, "exclude_users=[c]")
    assert b"encoders" in model_bytes(run)
    assert trl_unlearn.forget(run, "c")["guarantee"] == "exact"
    assert model_bytes(run) == model_bytes(fresh)
    trl_unlearn.add(run, saved(play("xy"), "more"), allow_repeats=True)
    mask = {} if env else {"action_mask": [0, 1, 0]}
    assert trl_unlearn.load(run).act(arrays["obs"][0], **mask) in ([1] if mask else range(3))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"terminated": None}, "needs an array terminated or"),
        ({"reward": np.zeros(3)}, "12 observations, and 3 rows of reward"),
        ({"terminated": True}, "one terminated for 12 steps"),
        ({"actions": np.zeros(12)}, "both action and actions"),
        ({"obs": np.zeros((12, 4)), "next_obs": None}, "are no images"),
        ({"next_obs": np.zeros((12, 2, 5, 5))}, "next ones of"),
        ({"obs": np.full((12, 5, 5, 2), np.nan), "next_obs": None}, "finite numbers"),
        ({"action": np.full(12, -1)}, r"row 0 \(from 0\), column 'action'"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(saved, change, cause):
    arrays = {name: each for name, each in (play("abc") | change).items() if each is not None}
    with pytest.raises(UserError, match=cause):
        read(saved(arrays))


def test_images_in_another_layout_than_the_environments_are_refused(saved):
    codecs = Codecs.from_spaces(gym.spaces.Box(0, 1, (2, 5, 5), np.uint8), gym.spaces.Discrete(3))
    with pytest.raises(UserError, match=r"\(5, 5, 2\), and the run's are \(2, 5, 5\)"):
        read(saved(play("a")), codecs)


def test_a_folder_may_have_a_file_for_each_person_but_not_two_scales(saved, tmp_path):
    for name, user in (("1", "é"), ("2", "b"), ("3", "é")):
        arrays = {key: each[:3] for key, each in play("a").items() if key != "next_obs"}
        arrays |= {"user_id": user.encode(), "action_mask": np.eye(3, dtype=bool)}
        saved(arrays, name)
    log = read(tmp_path)
    assert (log.users, len(log), log.mask_size) == (["é", "b"], 6, 3)  # No step spans two files.
    assert log.steps["next_observation"][0, -3:].tolist() == [0, 1, 0]
    saved(arrays | {"obs": arrays["obs"] > 0}, "4")
    with pytest.raises(UserError, match=r"4\.npz has .*bool"):
        read(tmp_path)


@pytest.mark.parametrize(("high", "factor"), [(1, np.uint8(255)), (255, True)])
def test_images_on_another_scale_than_the_runs_are_refused(saved, high, factor):
    arrays = play("a")
    arrays |= {name: (arrays[name] > 0) * factor for name in ("obs", "next_obs")}
    space = gym.spaces.Box(0, high, (5, 5, 2), np.uint8)
    with pytest.raises(UserError, match=f"go from 0 to {high}"):
        read(saved(arrays), Codecs.from_spaces(space, gym.spaces.Discrete(3)))


def test_a_source_of_images_that_would_go_unused_is_refused(train, saved):
    keys = "dqn_boards", {"env": GAME, "steps": 16, "transfer.source.path": saved(play("ab"))}
    with pytest.raises(UserError, match="would go unused"):
        train(*keys)
    assert train(*keys, "transfer.mode=pool", "eval.every=0").exists()


def test_bytes_are_refused_where_the_run_has_floats_up_to_one(saved):
    arrays = play("a")
    arrays |= {name: 255 * arrays[name] for name in ("obs", "next_obs")}
    codecs = Codecs.from_spaces(gym.spaces.Box(0, 1, (5, 5, 2)), gym.spaces.Discrete(3))
    with pytest.raises(UserError, match="floats up to 1"):
        read(saved(arrays), codecs)


def test_predict_acts_on_the_images_of_an_npz_under_their_masks(train, saved):
    arrays = play("abcd")
    images = arrays["obs"]
    only = np.arange(len(images)) % 3
    masked = {"obs": images, "action_mask": np.eye(3)[only]}
    run = train("exact_logged", BRIEF, {"data.path": saved(arrays)})
    assert list(trl_unlearn.predict(run, saved(masked))["action"]) == only.tolist()

    agent = trl_unlearn.load(run)
    files = [
        saved({"Observations": images[:5], "done": True, "info": [{}]}, "1"),
        saved(arrays, "2"),
    ]
    actions = trl_unlearn.predict(run, files)["action"]
    assert list(actions) == [agent.act(each) for each in (*images[:5], *images)]
    for wrong, cause in [
        ({"action_mask": np.zeros((16, 3))}, r"row 0 \(from 0\)"),
        ({"action_mask": np.ones((16, 2))}, "a 0 or a 1 for 3 actions"),
        ({"obs": images[:, :4]}, "has observations of"),
        ({"obs": (images > 0) * 1.0}, "the run's images go from 0 to 255"),
        ({"obs": images > 0}, "the run's images go from 0 to 255"),
    ]:
        with pytest.raises(UserError, match=cause):
            trl_unlearn.predict(run, saved(masked | wrong))

    with_masks = arrays | {"action_masks": np.ones((16, 3)), "next_action_masks": np.ones((16, 3))}
    run = train("exact_logged", BRIEF, {"data.path": saved(with_masks)})
    assert list(trl_unlearn.predict(run, saved(masked))["action"]) == only.tolist()
    with pytest.raises(UserError, match="trained with action masks"):
        trl_unlearn.predict(run, files)


@pytest.mark.parametrize("dtype", [bool, np.uint8])
def test_a_board_of_counts_may_be_saved_in_any_type(saved, dtype):
    arrays = play("a")
    arrays |= {name: arrays[name].astype(dtype) for name in ("obs", "next_obs")}
    codecs = Codecs.from_spaces(gym.spaces.Box(0, np.inf, (5, 5, 2)), gym.spaces.Discrete(3))
    seen = read(saved(arrays), codecs).steps["observation"]
    assert np.array_equal(seen, arrays["obs"].reshape(4, -1))


def test_a_board_of_signed_pieces_is_read_as_it_is(saved):
    arrays = play("a")
    arrays |= {name: -arrays[name].astype(np.int8) for name in ("obs", "next_obs")}
    assert np.array_equal(read(saved(arrays)).steps["observation"], arrays["obs"].reshape(4, -1))
