"""Mistakes in a user's environment or network, and things that only look like mistakes."""

import time

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import TINY, summary
from torch import nn
from toys import Counter, Perceptron, Quiz

import trl_unlearn
from trl_unlearn import UserError


class TakesNoOptions(Counter):
    def reset(self, seed=None):
        return super().reset(seed=seed)


class NeedsAUser(Counter):
    def reset(self, *, seed=None, options=None):
        self.user = options["user_id"]
        return super().reset(seed=seed)


class ReturnsFourValues(Counter):
    def step(self, action):
        return super().step(action)[:4]


class OutgrowsItsSpace(Counter):
    def reset(self, **kwargs):
        return np.zeros(3), {}


class RebuiltWhenCopied(Counter, gym.utils.EzPickle):
    pass


@pytest.mark.parametrize(
    ("env", "cause"),
    [
        (TakesNoOptions, "first reset: TypeError: .* 'options'"),
        (NeedsAUser, "reset without options"),
        (ReturnsFourValues, "first step: ValueError: .*expected 5, got 4"),
        (OutgrowsItsSpace, "does not fit the space"),
        (RebuiltWhenCopied(), "pass a function"),
        (gym.make_vec("CartPole-v1", 2), "vector environment"),
    ],
)
def test_a_faulty_environment_leaves_no_folder(tmp_path, env, cause):
    with pytest.raises(UserError, match=cause):
        trl_unlearn.train(TINY, env=env, out=tmp_path / "run")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("settings", "env", "warning"),
    [
        ("steps=13", None, "ends before any update"),
        ("transfer={mode: none, source: {id: Other-v0}}", None, "the source is not used"),
        ([], lambda: gym.wrappers.NormalizeObservation(Counter()), "not saved with the model"),
    ],
)
def test_a_doubtful_set_up_gets_a_warning(train, caplog, settings, env, warning):
    train(TINY, "steps=14")
    assert not caplog.text
    train(TINY, settings, env=env)
    assert warning in caplog.text


def test_odd_names_are_saved_and_loaded(train):
    def network(shape, outputs):
        layers = nn.Sequential()
        layers.add_module("q/head", nn.Linear(shape[0], outputs))
        return layers

    space = gym.spaces.Dict({np.int64(1): gym.spaces.Discrete(2)})
    run = train(TINY, env=Quiz(space), network=network)
    assert trl_unlearn.load(run, network=network).act({1: 0}) in (0, 1)
    assert (run / "model.safetensors").stat().st_mode == (run / "config.yaml").stat().st_mode


def test_a_network_that_would_be_ignored_is_refused(train):
    with pytest.raises(UserError, match="built-in network"):
        trl_unlearn.load(train(TINY), network=Perceptron)


def test_runs_that_start_in_one_second_get_their_own_folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(time, "strftime", lambda _: "noon")
    runs = []

    def starts_a_rival():
        runs.append(trl_unlearn.train(TINY))
        return Counter()

    runs.append(trl_unlearn.train(TINY, "eval.every=0", env=starts_a_rival))
    assert [run.name for run in runs] == ["run-noon", "run-noon-2"]


def test_a_network_may_train_through_what_it_cached_while_acting(train):
    class Caching(torch.nn.Linear):
        def forward(self, rows):
            scale = scales.setdefault(len(rows), torch.ones(len(rows), 1))
            return super().forward(rows) * scale

    scales = {}
    run = train(TINY, "dqn.double=true", network=lambda shape, outputs: Caching(*shape, outputs))
    assert summary(run)["finished"]
