"""Agents that learn from images, in many copies of an environment."""

import sys

import gymnasium as gym
import numpy as np
import pytest
import torch
from contract_helpers import MAY_DIFFER, differences
from gymnasium.spaces import Box, Dict, Discrete
from helpers import TINY, curves, job_state, same_weights, stop_at, summary
from torch import nn
from toys import Clinic, Quiz

import trl_unlearn
from trl_unlearn import UserError
from trl_unlearn.agents.nn import cnn
from trl_unlearn.agents.nn.ensemble import gradient_of
from trl_unlearn.agents.nn.manual_backward import make_vjp
from trl_unlearn.agents.nn.networks import usual_cnns
from trl_unlearn.core import codecs
from trl_unlearn.core.state import load_state
from trl_unlearn.data import image_replay
from trl_unlearn.envs import UsualFrames
from trl_unlearn.envs.making import env_maker
from trl_unlearn.methods.rl.stored import steps_of_run
from trl_unlearn.store import checkpoints

BRIEF = {
    "device": "cpu",
    "steps": 90,
    "num_envs": 4,
    "batch_size": 4,
    "network.hidden": [8],
    "dqn": {"warmup": 8, "train_every": 6, "updates": 1, "buffer_size": 40},
    "eval": {"every": 0},
    "log.every": 5,
    "speed.workers": 0,
}
BOARD = BRIEF | {"env.kwargs": {"side": 5, "balls": 2}}
SCREEN = BRIEF | {
    "env.id": "trl_unlearn/Catch-v0",
    "env.kwargs": BOARD["env.kwargs"] | {"screen": True},
}
SHARDS = {"method": "sharded", "num_envs": 1, "unlearning": {"shards": 2, "snapshot_every": 18}}
SAME_RUN = [*MAY_DIFFER, r"speed\.workers", r"config\.tfevents"]


@pytest.fixture(autouse=True)
def short_blocks(monkeypatch):
    monkeypatch.setattr(image_replay, "BLOCK_RECORDS", 16)
    monkeypatch.setattr(image_replay, "LEAST_BLOCK_STEPS", 4)


@pytest.mark.parametrize("shapes", [[(2, 5, 7)], [(3,), (1, 36, 40), (4, 6, 6)]], ids=str)
def test_the_usual_cnn_is_plain_convolutions_and_a_member_is_the_same_alone(shapes):
    rng, size = torch.Generator().manual_seed(0), sum(map(np.prod, shapes))
    features, pull = torch.rand(3, 5, size, generator=rng), torch.randn(3, 5, 2, generator=rng)
    network = usual_cnns(shapes, [8, 2], [0, 1, 2], True)
    weights, parts = network.member_weights(1), []
    for at, part in enumerate(features[1].split([*map(np.prod, shapes)], 1)):
        own = [each for name, each in weights.items() if name.startswith(f"encoders.{at}.")]
        part = part.unflatten(1, shapes[at])
        if len(own) == 2:
            part = nn.functional.conv2d(part, own[0].reshape(16, -1, 3, 3), own[1]).relu()
        elif own:
            for weight, bias, stride in zip(own[::2], own[1::2], (4, 2, 1), strict=True):
                part = nn.functional.conv2d(part, weight, bias, stride).relu()
            part = part.permute(0, 2, 3, 1)
        parts.append(part.flatten(1))
    torch.testing.assert_close(network.encode(features)[1], torch.cat(parts, 1))

    wanted = gradient_of(network(features), network, pull)
    single = usual_cnns(shapes, [8, 2], [1], True)
    with torch.inference_mode():
        outputs, backward = make_vjp(network)(features)
        alone, own_backward = make_vjp(single)(features[1:2].clone())
        torch.testing.assert_close(gradient := backward(pull), wanted)
        assert torch.equal(alone[0], outputs[1])
        assert torch.equal(own_backward(pull[1:2])[0], gradient[1])


def test_members_as_groups_equal_members_in_turn():
    encoder = cnn.AtariEncoder((2, 44, 52), [cnn.first_weights((2, 44, 52)) for _ in range(3)])
    images = torch.rand(3, 4, 2, 44, 52)
    torch.testing.assert_close(encoder.as_groups(images), encoder(images.flatten(2)))


@pytest.mark.parametrize(("config", "keys"), [("dqn_boards", BOARD), ("dqn_pixels", SCREEN)])
def test_neither_a_break_nor_workers_change_a_bit(train, config, keys):
    broken = train(config, keys, "speed.workers=2", callback=stop_at(35))  # Within a turn.
    trl_unlearn.resume(broken, callback=stop_at(70))
    assert differences(trl_unlearn.resume(broken), train(config, keys), SAME_RUN) == []


def test_a_seed_is_the_same_among_others(train):
    among = train("dqn_boards", BOARD, "seeds=[0,1,2]")
    assert same_weights(among / "seed_1", train("dqn_boards", BOARD, "seed=1"))


def test_a_checkpoint_writes_each_block_once_and_drops_the_old(train, monkeypatch):
    written, save = [], checkpoints.save_state
    monkeypatch.setattr(
        checkpoints, "save_state", lambda at, own: (written.append(at), save(at, own))
    )
    run = trl_unlearn.resume(train("dqn_boards", BOARD, "checkpoint.every=8", callback=stop_at(50)))
    blocks = [path.name for path in written if path.parent.name == "blocks"]
    assert blocks == [f"target_replay.blocks.{at}.safetensors" for at in range(5)]
    assert sorted(path.name for path in (run / "private/blocks").iterdir()) == blocks[3:]


def test_a_block_that_a_crash_left_behind_is_not_trusted(train):
    run, other = (
        train("dqn_boards", BOARD, callback=stop_at(50)),
        train("dqn_boards", BOARD, "seed=1"),
    )
    name = "private/blocks/target_replay.blocks.4.safetensors"
    (run / name).write_bytes((other / name).read_bytes())
    assert differences(trl_unlearn.resume(run), train("dqn_boards", BOARD)) == []


def test_a_missing_block_is_named(train):
    run = train("dqn_boards", BOARD, callback=stop_at(50))
    (run / "private/blocks/target_replay.blocks.1.safetensors").unlink()
    with pytest.raises(UserError, match=r"blocks\.1\.safetensors is missing"):
        trl_unlearn.resume(run)


@pytest.mark.parametrize("more", [{}, SHARDS], ids=["retraining", "shards"])
def test_a_deletion_leaves_a_run_that_never_met_them(train, more):
    keys = "dqn_boards", BOARD, more, {"roster": list("abcdefghijklmnop")}
    receipt = trl_unlearn.forget(run := train(*keys), "g", retrain=not more)
    assert receipt["guarantee"] == "exact"
    but = [*MAY_DIFFER, "roster"]
    assert differences(run, train(*keys, "exclude_users=[g]"), but) == []
    assert differences(run, train(*keys), but) != []


def test_copies_take_turns_in_the_queue_and_all_their_steps_are_lent(train):
    run = train("dqn_boards", BOARD, "dqn.buffer_size=200")
    log, _ = steps_of_run(run)
    assert len(log) == 92
    assert sorted(map(int, log.users)) == list(range(12))  # Three episodes of 8 steps in each.
    assert np.bincount(log.steps["episode"]).max() == 8
    assert (log.steps["observation"].sum(1) == 2).all()
    assert trl_unlearn.forget(run, "11", retrain=True)["guarantee"] == "exact"
    with pytest.raises(UserError, match="'13'"):
        trl_unlearn.forget(run, "13", retrain=True)


@pytest.mark.parametrize("config", ["dqn", "sac"])
def test_steps_count_every_copy(train, config):
    own = {"steps": 96, "eval.every": 0, config: {"warmup": 32, "train_every": 16, "updates": 1}}
    one, many = (train(config, own, {"num_envs": count, "log.every": 8}) for count in (1, 8))
    assert job_state(many)["target_replay"]["records"]["reward"].shape == (12, 8)
    assert curves(many)["train/exploration"] == curves(one)["train/exploration"]
    assert [step for step, _ in curves(many)["train/q_value"]] == [48, 64, 80, 96]


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"method": "sharded"}, "method sharded takes one copy"),
        ({"mentor.id": "toys:mentor"}, "a mentor watches one copy"),
        ({"dqn.warmup": 0, "dqn.train_every": 4}, "warmup must be at least num_envs"),
    ],
)
def test_what_needs_one_copy_says_so(train, keys, cause):
    with pytest.raises(UserError, match=cause):
        train("dqn", "num_envs=4", keys, env=Clinic)


class Camera(nn.Sequential):
    def __init__(self, shape, outputs):
        pooled = nn.Conv2d(shape[0], 3, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten()
        super().__init__(*pooled, nn.Linear(3, 5), nn.Linear(5, outputs))


@pytest.mark.parametrize(
    ("kind", "network", "width"),
    [("nature", None, 144), ("small", None, 400), ("small", Camera, 3)],
)
def test_a_correction_reads_the_cnns_features(train, kind, network, width):
    transfer = {"mode": "rwt", "ratio": 1, "source.kwargs": {"side": 5, "balls": 1}}
    run = train("dqn_boards", BOARD, {"transfer": transfer, "network.cnn": kind}, network=network)
    weight = load_state(run / "model.safetensors")["weights"]["correction.0.weight"]
    assert weight.shape == (3, width)
    assert weight.any()
    boards = np.random.default_rng(0).integers(2, size=(9, 5, 5, 2), dtype=np.uint8)
    program = torch.export.load(trl_unlearn.export(run) / "policy.pt2").module()
    assert program(torch.tensor(boards)).tolist() == [*map(trl_unlearn.load(run).act, boards)]


def test_a_network_that_branches_on_its_rows_is_not_exported(train):
    class Uneven(Camera):
        def forward(self, images):
            return super().forward(images if images.shape[0] % 2 else -images)

    with pytest.raises(UserError, match="number of rows"):
        trl_unlearn.export(train("dqn_boards", BOARD, network=Uneven), network=Uneven)


def test_a_run_from_before_frames_goes_on_as_it_began(train, monkeypatch):
    keys = "dqn", TINY, "transfer={mode: rwt, ratio: 1}"
    env = Quiz(Dict(camera=Box(0, 255, (8, 8, 3), "uint8"), mode=Discrete(3)))
    made = {"env": env, "source": env}
    with monkeypatch.context() as patch:
        patch.setattr(codecs.ObservationCodec, "with_frames", lambda own, _: own)
        stopped, whole = (train(*keys, **made, callback=stop_at(at)) for at in (20, 999))
    assert "records" in job_state(trl_unlearn.resume(stopped, **made))["target_replay"]
    assert differences(stopped, whole) == []


def test_atari_is_preprocessed_as_usual_and_its_score_is_not_clipped(train):
    game = {"env.id": "ALE/SpaceInvaders-v5", "env.kwargs.max_num_frames_per_episode": 700}
    env = env_maker(game["env.id"], {}, "env", [("trl_unlearn.envs:UsualFrames", {})])()
    seen, info = env.reset(seed=0)
    assert (seen.shape, seen.dtype) == ((4, 84, 84), np.uint8)
    assert env.step(0)[4]["episode_frame_number"] == info["episode_frame_number"] + 4

    keys = "dqn_pixels", BRIEF, game, {"steps": 360, "num_envs": 2, "dqn.warmup": 340}
    run = trl_unlearn.resume(train(*keys, callback=stop_at(50)))
    assert summary(run)["metrics"]["train/return"] >= 5
    assert differences(run, train(*keys)) == []


def test_other_observations_pass_through_and_a_missing_extra_is_named(train, monkeypatch):
    assert UsualFrames(gym.make("trl_unlearn/Catch-v0")).observation_space.shape == (10, 10, 2)
    monkeypatch.setitem(sys.modules, "ale_py", None)
    with pytest.raises(UserError, match=r"trl_unlearn\[atari\]"):
        train("dqn_pixels")


@pytest.mark.slow
def test_it_learns_to_catch(train):
    run = train("dqn_boards", {"steps": 30_000, "eval.every": 30_000, "device": "cpu"})
    assert summary(run)["metrics"]["eval/return"] > 4
