"""The batched updates, against TorchRL's loss and against plain torch modules."""

import copy

import gymnasium as gym
import pytest
import torch
from tensordict import TensorDict
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

from trl_unlearn.agents.dqn import DqnUpdate
from trl_unlearn.agents.learner import QLearner
from trl_unlearn.agents.nn.ensemble import gradient_of
from trl_unlearn.agents.nn.networks import CorrectionShape, build_q_network
from trl_unlearn.agents.nn.optimiser import MemberAdam
from trl_unlearn.agents.rwt import RwtUpdate
from trl_unlearn.agents.targets import Minibatch
from trl_unlearn.core.records import Batch, Weighted
from trl_unlearn.core.spaces import Codecs, describe

GAMMA, ROWS, MAX_NORM, LR = 0.9, 16, 0.3, 1e-2
CODECS = Codecs.from_description(
    {
        "observations": describe(gym.spaces.Box(-1, 1, (5,))),
        "actions": describe(gym.spaces.Discrete(3)),
    }
)


def random_batch(rows):
    observation, next_observation = torch.randn(2, 2, rows, 5)
    discount = GAMMA * (torch.rand(2, rows) > 0.3)
    reward = 2 * torch.randn(2, rows)
    return Batch(observation, torch.randint(3, (2, rows)), reward, discount, next_observation)


def minibatches(batch, member):
    return (
        Batch(*rows) for rows in zip(*(each[member].split(ROWS) for each in batch), strict=True)
    )


def plain(stage, member):
    """One member of a stage, as ordinary layers."""
    layers = []
    for layer in stage.layers:
        linear = nn.Linear(layer.inputs, layer.outputs)
        linear.load_state_dict(layer.member_weights(member))
        layers += [linear, nn.ReLU()]
    return nn.Sequential(*layers[:-1])


def descend(optimiser, loss):
    optimiser.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(optimiser.param_groups[0]["params"], MAX_NORM)
    optimiser.step()


@pytest.mark.parametrize("double", [False, True])
@pytest.mark.parametrize(("loss", "their_loss"), [("huber", "smooth_l1"), ("mse", "l2")])
def test_a_burst_has_torchrls_losses(double, loss, their_loss):
    from torchrl.modules import QValueActor
    from torchrl.objectives import DQNLoss, HardUpdate

    torch.manual_seed(0)
    network = build_q_network(CODECS, [0, 1], hidden=[7], dueling=False)
    actors = [
        QValueActor(plain(network.experts[0].base, m), action_space="categorical") for m in (0, 1)
    ]
    batch = random_batch(20 * ROWS)
    rule = DqnUpdate(network.experts[0], lr=LR, max_norm=MAX_NORM, loss=loss)
    ours = QLearner(network, rule, double).update(batch, [], 20)["train/loss"]

    for member, actor in enumerate(actors):
        oracle = DQNLoss(
            actor, loss_function=their_loss, double_dqn=double, action_space="categorical"
        )
        oracle.make_value_estimator(gamma=GAMMA)
        HardUpdate(oracle, value_network_update_interval=10**9)
        optimiser, theirs = torch.optim.Adam(oracle.parameters(), LR), []
        for rows in minibatches(batch, member):
            ended = (rows.discount == 0)[:, None]
            after = {
                "observation": rows.next_observation,
                "reward": rows.reward[:, None],
                "terminated": ended,
                "done": ended,
            }
            data = {"observation": rows.observation, "action": rows.action, "next": after}
            theirs.append(oracle(TensorDict(data, [ROWS]))["loss"])
            descend(optimiser, theirs[-1])
        assert_close(ours[member], torch.stack(theirs), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("shape", [CorrectionShape([], True), CorrectionShape([4], False)])
def test_rwt_is_the_two_stages_written_out(shape):
    torch.manual_seed(0)
    network = build_q_network(CODECS, [0, 1], hidden=[7], dueling=False, correction=shape)
    base, delta = plain(network.experts[0].base, 1), plain(network.experts[0].correction, 1)
    base_adam, delta_adam = (
        torch.optim.Adam(stage.parameters(), lr) for stage, lr in ((base, LR), (delta, 0.1))
    )
    rule = RwtUpdate(
        network.experts[0], lr=LR, correction_lr=0.1, shrinkage=0.5, max_norm=MAX_NORM, loss="mse"
    )
    learner = QLearner(network, rule, double=False)

    def taken(q_values, rows):
        return q_values.expand(ROWS, 3)[range(ROWS), rows.action]

    @torch.no_grad()
    def label(rows, frozen):
        combined = sum(stage(rows.next_observation) for stage in frozen)
        return rows.reward + rows.discount * combined.max(1).values

    for _ in range(3):
        targets, sources = random_batch(4 * ROWS), random_batch(4 * ROWS)
        learner.sync_target_network()
        learner.update(targets, [Weighted(sources)], 4)

        frozen = copy.deepcopy([base, delta])
        for target, source in zip(minibatches(targets, 1), minibatches(sources, 1), strict=True):
            fitted = taken(base(source.observation), source)
            descend(base_adam, functional.mse_loss(fitted, label(source, frozen)))
            residual = label(target, frozen) - taken(base(target.observation), target).detach()
            correction = delta(target.observation)
            misfit = functional.mse_loss(taken(correction, target), residual)
            descend(delta_adam, misfit + 0.5 * correction.square().mean())

    assert_close(plain(network.experts[0].base, 1).state_dict(), base.state_dict())
    assert_close(plain(network.experts[0].correction, 1).state_dict(), delta.state_dict())


@pytest.mark.parametrize("kind", ["huber", "mse"])
@pytest.mark.parametrize("correction", [None, CorrectionShape([4], True)])
def test_the_written_gradients_are_autograds(monkeypatch, kind, correction):
    """With all that the tests above leave out: two heads, weighted rows and conservatism."""
    torch.manual_seed(0)
    network = build_q_network(CODECS, [0, 1], hidden=[7, 20], dueling=True, correction=correction)
    (expert,), found = network.experts, []
    monkeypatch.setattr(MemberAdam, "step", lambda _, gradient: found.append(gradient))
    rows = random_batch(ROWS)
    rows = Minibatch(rows.observation, rows.action, rows.reward, torch.rand(2, ROWS))
    settings = {"lr": LR, "max_norm": MAX_NORM, "loss": kind, "conservatism": 0.7}

    def misfit(q_values, weight):
        taken = q_values.gather(-1, rows.action[..., None])[..., 0]
        loss = getattr(functional, f"{kind}_loss")(taken, rows.td_target, reduction="none")
        return (loss * weight).mean(-1)

    def overrated():
        q_values = expert(rows.features).mT
        return 0.7 * functional.cross_entropy(q_values, rows.action, reduction="none").mean(-1)

    if correction:
        rule = RwtUpdate(expert, correction_lr=LR, shrinkage=0, **settings)
        losses = {
            expert.base: misfit(expert.base_q(rows.features), rows.weight),
            expert.correction: misfit(expert(rows.features), 1) + overrated(),
        }
    else:
        rule = DqnUpdate(expert, **settings)
        losses = {expert.base: misfit(expert(rows.features), rows.weight) + overrated()}
    with torch.inference_mode():
        rule(rows, [rows] if correction else [])
    assert_close(found, [gradient_of(loss, stage) for stage, loss in losses.items()])


def idle_adam(updates, resumed_at=None):
    """After one gradient of many sizes and then none, as a unit that has died gets."""
    torch.manual_seed(0)
    (expert,) = build_q_network(CODECS, [0], hidden=[7], dueling=False).experts
    adam = MemberAdam(expert, LR, MAX_NORM)
    gradient = torch.logspace(-18, -2, adam.member_state(0)["mean"].numel())[None]
    for done in range(updates):
        if done == resumed_at:
            state, adam = adam.member_state(0), MemberAdam(expert, LR, MAX_NORM)
            adam.load_member_state(0, state)
        adam.step(gradient * (done == 0))
    return adam.member_state(0), expert.state_dict()


def test_idle_moments_end_at_zero_and_the_weights_are_as_without_that(monkeypatch):
    def has_denormals(moment):
        return bool(((moment != 0) & (moment.abs() < torch.finfo().tiny)).any())

    state, weights = idle_adam(1000)
    assert not has_denormals(state["mean"])
    assert not has_denormals(state["square"])
    monkeypatch.setattr("trl_unlearn.agents.nn.optimiser.UPDATES_PER_FLUSH", 10**9)
    state, unflushed = idle_adam(1000)
    assert has_denormals(state["mean"])
    assert has_denormals(state["square"])
    assert_close(weights, unflushed, rtol=0, atol=1e-12)


def test_a_resumed_optimiser_flushes_at_the_same_updates():
    assert_close(idle_adam(300, resumed_at=100), idle_adam(300), rtol=0, atol=0)
