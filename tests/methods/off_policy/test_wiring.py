"""Each option reaches the part that it is about."""

import pytest
import torch
from helpers import TINY, TINY_TRANSFER, replay, same_weights

import trl_unlearn
from trl_unlearn.agents.dqn import DqnUpdate
from trl_unlearn.agents.learner import QLearner
from trl_unlearn.methods.off_policy import dqn as dqn_parts

RWT = ["rwt_dqn_grid", TINY_TRANSFER, "eval.every=0", "transfer.exploration=0"]


@pytest.fixture(scope="module")
def plain_run(tmp_path_factory):
    return trl_unlearn.train(*RWT, out=tmp_path_factory.mktemp("plain"))


@pytest.mark.parametrize(
    "change",
    [
        "lr=0.1",
        "gamma=0.5",
        "dqn.double=true",
        "dqn.n_step=3",
        "dqn.loss=mse",
        "dqn.max_grad_norm=0.01",
        "exploration.start=0.3",
        "exploration.end=0.9",
        "exploration.fraction=1",
        "transfer.exploration=0.9",
        "transfer.correction.lr=0.1",
        "transfer.correction.shrinkage=1",
    ],
)
def test_an_option_changes_the_weights(train, plain_run, change):
    assert not same_weights(train(*RWT, change), plain_run)


def test_updates_and_syncs_come_as_often_as_the_config_says(train, monkeypatch):
    calls = []

    def count(owner, name):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *how: calls.append(name) or real(*how))

    count(DqnUpdate, "__call__")
    count(QLearner, "sync_target_network")
    monkeypatch.setattr(dqn_parts, "FLOATS_PER_PASS", 200)  # Two updates a pass.
    train(TINY, "dqn.updates=5")
    assert calls.count("__call__") == 5 * len(range(14, 121, 7))
    assert calls.count("sync_target_network") == len(range(17, 120, 17))


def test_without_exploration_every_action_is_greedy(train):
    never_updates = {"dqn.train_every": 1000, "dqn.warmup": 0, "dqn.buffer_size": 1000}
    run = train(TINY, never_updates, "exploration={start: 0, end: 0}", "env.id=FrozenLake-v1")
    agent, rows = trl_unlearn.load(run), replay(run)
    greedy = [agent.act(cell) for cell in rows["observation"].flatten().tolist()]
    assert torch.equal(rows["action"].flatten(), torch.tensor(greedy))
