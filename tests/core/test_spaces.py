import json

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

from trl_unlearn import UserError
from trl_unlearn.agents.nn.features import Features
from trl_unlearn.core.codecs import BoxCodec, Codecs, DiscreteCodec, ObservationCodec
from trl_unlearn.core.spaces import describe, layout

sizes = st.integers(1, 3)
categories = (
    st.builds(spaces.Discrete, sizes, start=st.integers(-9, 9))
    | st.builds(
        spaces.MultiDiscrete,
        st.lists(sizes, min_size=1, max_size=2),
        st.sampled_from(["int64", "int32"]),
    )
    | st.builds(spaces.MultiBinary, st.integers(1, 2))
)
numbers = st.lists(sizes, max_size=2).map(lambda shape: spaces.Box(-5, 5, tuple(shape)))


def nested(leaves):
    def containers(inner):
        parts = st.lists(inner, min_size=1, max_size=2)
        return parts.map(spaces.Tuple) | parts.map(
            lambda own: spaces.Dict(dict(zip("ab", own, strict=False)))
        )

    return st.recursive(leaves, containers, max_leaves=3)


def stored(space):
    return json.loads(json.dumps(describe(space), allow_nan=False))


def features(space, observation):
    codec = ObservationCodec(stored(space))
    return Features(codec)(torch.from_numpy(codec.encode(observation))[None, None])[0, 0].numpy()


@given(nested(categories | numbers))
def test_features_are_what_gymnasium_flattens_to(space):
    space.seed(0)
    observation = space.sample()
    assert np.array_equal(features(space, observation), spaces.flatten(space, observation))


@given(nested(categories))
def test_every_action_has_exactly_one_index(space):
    codec = DiscreteCodec(stored(space))
    actions = [codec.decode(index) for index in range(codec.count)]
    assert all(action in space for action in actions)
    distinct = {tuple(spaces.flatten(space, action)) for action in actions}
    assert len(distinct) == codec.count
    space.seed(0)
    assert all(tuple(spaces.flatten(space, space.sample())) in distinct for _ in range(10))


def test_pixels_are_stored_as_bytes_and_read_channels_first():
    space = spaces.Box(0, 255, (6, 7, 3), np.uint8, seed=0)
    image = space.sample()
    assert ObservationCodec(stored(space)).encode(image).dtype == np.uint8
    assert features(space, image) == pytest.approx(image.transpose(2, 0, 1).ravel() / 255)


@pytest.mark.parametrize(
    ("space", "observation", "cause"),
    [
        (spaces.Box(0, 1, (2,)), [0, 0, 0], r"its shape is \(3,\)"),
        (spaces.Box(0, 1, (2,)), [0, np.nan], "not finite"),
        (spaces.Discrete(3, start=1), 0, "not one of its categories"),
        (spaces.Discrete(3), 1.5, "not one of its categories"),
        (spaces.Dict(a=spaces.Discrete(2)), {"b": 0}, "no key 'a'"),
        (spaces.Box(0, 255, (5, 5), np.uint8), np.full((5, 5), 0.5), "whole numbers"),
        (spaces.Text(5), "a", "Text spaces are not supported"),
    ],
)
def test_what_does_not_fit_is_refused(space, observation, cause):
    with pytest.raises(UserError, match=cause):
        features(space, observation)


@pytest.mark.parametrize(
    "space",
    [
        spaces.Box(np.float32([-np.inf, 0, 0.1]), np.float32([1, np.inf, 0.7])),
        spaces.Box(-np.inf, np.inf, (2, 3)),
        spaces.Box(np.zeros((2, 3)), np.tile([[0.1], [np.inf]], 3), dtype=np.float64),
        spaces.Box(-3, 7, (), np.int64),
    ],
)
def test_a_description_keeps_a_boxs_bounds(space):
    low, high = ObservationCodec(stored(spaces.Dict(a=space))).bounds
    assert (low.tolist(), high.tolist()) == (
        space.low.ravel().tolist(),
        space.high.ravel().tolist(),
    )


def test_an_images_bounds_are_not_stored_for_each_pixel():
    assert stored(spaces.Box(0, 255, (210, 160, 3), np.uint8))["high"] == 255
    by_channel = np.broadcast_to(np.float32([1, 2, 3]), (210, 160, 3))
    assert stored(spaces.Box(0, by_channel))["high"] == [[[1, 2, 3]]]


def test_a_layout_ignores_only_bounds_and_dtypes():
    def of(box):
        return layout(stored(spaces.Tuple([box, spaces.Discrete(2)])))

    assert of(spaces.Box(0, 1, (2,))) == of(spaces.Box(-np.inf, 5, (2,), np.float64))
    assert of(spaces.Box(0, 1, (2,))) != of(spaces.Box(0, 1, (3,)))
    older = {"type": "Box", "shape": [2], "bytes": False, "scale": 1}
    assert layout(stored(spaces.Box(0, 1, (2,)))) == older
    assert ObservationCodec(older).bounds.tolist() == [[-np.inf] * 2, [np.inf] * 2]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_continuous_action_is_a_flat_vector_that_decodes_into_its_space(dtype):
    space = spaces.Box(dtype([[-0.1], [-np.inf]]), dtype([[0.1], [3]]), dtype=dtype)
    codec, rng = BoxCodec(stored(space)), np.random.default_rng(0)
    vector = codec.encode([[0.0625], [-40]])
    assert (vector.shape, vector.dtype) == (codec.shape, codec.dtype) == ((2,), np.float32)
    assert codec.decode(vector.tolist()).tolist() == [[0.0625], [-40]]
    for each in ([9, 9], [-9, 0], *(codec.sample(rng) for _ in range(20))):
        assert codec.decode(each) in space


@pytest.mark.parametrize(
    ("actions", "cause"),
    [
        (spaces.Box(0, 1), "is continuous"),
        (spaces.Box(0, 3, dtype=int), "has a Box of int64"),
        (spaces.Tuple([spaces.Box(0, 1)]), "has a Box inside"),
    ],
)
def test_a_box_of_actions_cannot_be_counted(actions, cause):
    described = {"observations": stored(spaces.Discrete(2)), "actions": stored(actions)}
    with pytest.raises(UserError, match=f"the action space {cause}"):
        _ = Codecs.from_description(described).actions.count
