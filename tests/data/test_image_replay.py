"""Replay that keeps each frame once gives the rows of plain replay, and is saved in blocks."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete
from hypothesis import given
from hypothesis import strategies as st

from trl_unlearn.core import memory
from trl_unlearn.core.codecs import Codecs
from trl_unlearn.core.records import Transitions
from trl_unlearn.core.state import flattened
from trl_unlearn.data import image_replay, images
from trl_unlearn.data.image_replay import ImageReplay, bytes_per_packed_record
from trl_unlearn.data.replay import Replay
from trl_unlearn.data.saved_replay import records_of_copy, records_since, rejoin

CPU, MEMBERS, COPIES, BLOCK = torch.device("cpu"), 2, 2, 4
STACK = Box(0, 255, (3, 6, 6), np.uint8)
SPACES = {
    "stack": STACK,
    "stack, channels last": Box(0, 255, (32, 32, 4), np.uint8),
    "stack in colour": Box(0, 255, (2, 5, 5, 3), np.uint8),
    "board": Box(0, 1, (5, 5, 4), bool),
    "floats": Box(0, 255, (2, 5, 5), np.float32),
    "beside others": Dict(a=Box(-1, 1, (3,), np.float64), b=STACK, c=Discrete(300), d=STACK),
}


@pytest.fixture(autouse=True)
def short_blocks(monkeypatch):
    monkeypatch.setattr(image_replay, "BLOCK_RECORDS", 1)
    monkeypatch.setattr(image_replay, "LEAST_BLOCK_STEPS", BLOCK)


def play(codec, steps, seed, ends=0.2, new=0.7):
    """Each image moves on by a frame, stands still, or changes whole. Other entries are random."""
    rng, shape = np.random.default_rng(seed), (MEMBERS, steps, COPIES)
    is_over, rows = rng.random(shape) < ends, np.zeros((2, *shape, codec.width), codec.dtype)
    rows[:] = rng.integers(2 if codec.leaves[0].shape == (5, 5, 4) else 250, size=rows.shape)
    for member, step, copy in np.ndindex(shape):
        now, then = rows[:, member, step, copy]
        if step and not is_over[member, step - 1, copy]:
            now[:] = rows[1, member, step - 1, copy]
        for image in images.images_in(codec):
            if rng.random() < new:
                stack = np.concatenate([image.split(now)[1:], image.split(then)[-1:]])
                then[image.place] = image.join(torch.from_numpy(stack))
            elif rng.random() < 0.5:
                then[image.place] = now[image.place]
    is_over = torch.from_numpy(is_over)
    return Transitions(
        observation=torch.from_numpy(rows[0]),
        action=torch.from_numpy(rng.integers(3, size=shape)),
        reward=torch.from_numpy(rng.normal(size=shape)).float(),
        next_observation=torch.from_numpy(rows[1]),
        terminated=is_over,
        truncated=torch.zeros_like(is_over),
        user=torch.zeros(shape, dtype=torch.int32),
        episode=(is_over.cumsum(1) - is_over.long()).int(),
        batch_size=shape,
    )


def empty(kind, codecs, capacity, **more):
    generators = [np.random.default_rng(member) for member in range(MEMBERS)]
    how = {"gamma": 0.5, "n_step": 2} | more
    return kind(codecs, generators, CPU, capacity=capacity, copies=COPIES, **how)


def assert_alike(ours, plain):
    def seen(replay):
        own = *replay.held(1), replay.some_observations(1, 5), replay.rewards(1)
        return [*replay.sample(40), *replay.held_out(3), *map(torch.from_numpy, own)]

    torch.testing.assert_close(seen(ours), seen(plain), rtol=0, atol=0)


def states(replay):
    return [replay.member_state(member) for member in range(MEMBERS)]


@given(
    space=st.sampled_from(list(SPACES)),
    capacity=st.integers(1, 20),
    steps=st.integers(2, 40),
    piece=st.integers(1, 9),
    seed=st.integers(0, 99),
)
def test_it_gives_the_rows_of_plain_replay_even_after_a_break(space, capacity, steps, piece, seed):
    codecs = Codecs.from_spaces(SPACES[space], Discrete(3))
    played, cut = play(codecs.observations, steps, seed), 1 + seed % (steps - 1)
    plain, whole, first, resumed = (
        empty(kind, codecs, capacity, reward_clip=1) for kind in (Replay, *[ImageReplay] * 3)
    )
    plain.add(played)
    for start in range(0, steps, piece):
        whole.add(played[:, start : start + piece])
    first.add(played[:, :cut])
    for member, state in enumerate(states(first)):
        resumed.load_member_state(member, state)
    resumed.add(played[:, cut:])
    for ours, theirs in zip(
        *(map(flattened, states(each)) for each in (resumed, whole)), strict=True
    ):
        assert ours.keys() == theirs.keys()
        assert all(np.array_equal(ours[name], theirs[name]) for name in ours)
    assert_alike(resumed, plain)
    assert np.abs(plain.rewards(0)).max() <= 1


@pytest.mark.parametrize("space", ["stack", "stack, channels last", "stack in colour", "floats"])
def test_a_step_adds_one_frame(space):
    codecs = Codecs.from_spaces(SPACES[space], Discrete(3))
    (image,), replay = images.images_in(codecs.observations), empty(ImageReplay, codecs, 99)
    replay.add(play(codecs.observations, BLOCK, 0, ends=0, new=1))
    frames = replay.member_state(0)["blocks"]["0"]["images"]["0"]["frames"]
    assert image.frames > 1
    assert frames.shape == (COPIES * (image.frames + BLOCK), image.pixels)


def test_an_image_stays_in_bytes_beside_numbers_and_a_million_steps_of_atari_fit_in_8_gb():
    screen = Box(0, 255, (4, 84, 84), np.uint8)
    for space in (screen, Dict(screen=screen, speed=Box(0, 1, (8,)))):
        assert bytes_per_packed_record(Codecs.from_spaces(space, Discrete(6))) < 7_700


def test_frames_that_are_no_longer_sampled_are_let_go():
    codecs = Codecs.from_spaces(STACK, Discrete(3))
    replay, played, rooms = empty(ImageReplay, codecs, 8), play(codecs.observations, 20, 0), []
    for _ in range(20):
        replay.add(played)
        rooms.append(replay._packers[0].rings[0].room)
    assert rooms[-1] == rooms[2]
    assert list(replay.member_state(0)["blocks"]) == ["98", "99"]


def test_snapshots_cut_from_it_join_up_again():
    codecs = Codecs.from_spaces(SPACES["beside others"], Discrete(3))
    played, pieces = play(codecs.observations, 30, 0), []
    replay, resumed = (empty(ImageReplay, codecs, 7) for _ in range(2))
    for start in range(0, 30, 6):
        replay.add(played[:, start : start + 6])
        pieces.append(_copied([records_since(each, start) for each in states(replay)]))
    for member, own in enumerate(zip(*pieces, strict=True)):
        resumed.load_member_state(member, rejoin(own[-2:], 7))
        records = records_of_copy(rejoin(own, 30))[1]
        for name, column in played[member, :, 1].items():
            assert np.array_equal(records[name][:], column)
    assert_alike(resumed, replay)


def _copied(value):
    if isinstance(value, list):
        return [*map(_copied, value)]
    if isinstance(value, dict):
        return {key: _copied(each) for key, each in value.items()}
    return value.clone() if isinstance(value, torch.Tensor) else value


def test_what_a_gpu_cannot_hold_lives_on_its_host(monkeypatch):
    gpu = torch.device("cuda")
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (6 * 10**9, 8 * 10**9))
    assert [memory.home_for(size * 10**9, gpu) for size in (3, 5)] == [gpu, CPU]


@pytest.mark.parametrize("kind", [Replay, ImageReplay])
def test_rows_on_the_host_are_sampled_onto_the_device(kind, monkeypatch):
    for module in ("replay", "images"):
        monkeypatch.setattr(f"trl_unlearn.data.{module}.home_for", lambda *_: CPU)
    codecs, rngs = Codecs.from_spaces(SPACES["beside others"], Discrete(3)), [0, 1]
    how = {"capacity": 9, "copies": COPIES, "gamma": 1, "n_step": 1}
    replay = kind(codecs, [*map(np.random.default_rng, rngs)], torch.device("meta"), **how)
    replay.add(played := play(codecs.observations, 5, 0))
    assert all(column.is_meta for column in replay.sample(3))
    assert np.array_equal(replay.held(0).observation, played.observation[0].flatten(0, 1))
