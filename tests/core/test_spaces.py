import json

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

from trl_unlearn import UserError
from trl_unlearn.agents.nn.features import Features
from trl_unlearn.core.spaces import ActionCodec, ObservationCodec, describe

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
    return json.loads(json.dumps(describe(space)))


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
    codec = ActionCodec(stored(space))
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
