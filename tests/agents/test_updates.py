"""The trainer's batched updates, against the public modules that define each algorithm."""

import functools

import gymnasium as gym
import pytest
import torch
from tensordict import TensorDict
from torch import nn
from torch.testing import assert_close

from trl_unlearn.agents.dqn import DqnUpdate
from trl_unlearn.agents.learner import QLearner
from trl_unlearn.agents.nn.ensemble import aligned, trainable
from trl_unlearn.agents.nn.networks import CorrectionShape, build_q_network
from trl_unlearn.agents.nn.optimiser import MemberAdam
from trl_unlearn.agents.rwt import RwtUpdate
from trl_unlearn.core.codecs import Codecs
from trl_unlearn.core.records import Batch, Weighted
from trl_unlearn.core.spaces import describe
from trl_unlearn.nn import DQNLoss, QNetwork, RWTLoss, RWTQNetwork

GAMMA, ROWS, MAX_NORM, LR = 0.9, 16, 0.3, 1e-2
HIDDEN, MEMBER, PHASES, UPDATES = [7, 20], 1, 2, 3
CODECS = Codecs.from_description(
    {
        "observations": describe(gym.spaces.Box(-1, 1, (5,))),
        "actions": describe(gym.spaces.Discrete(3)),
    }
)


OPTIONS = pytest.mark.parametrize(
    ("loss", "double", "dueling", "conservatism", "weighted", "own_network", "masked", "usual"),
    [
        ("huber", False, False, 0.0, False, False, False, False),
        ("mse", True, False, 0.7, False, False, False, False),
        ("huber", True, True, 0.0, True, False, False, False),
        ("mse", False, True, 0.7, True, False, False, False),
        ("huber", True, True, 0.7, True, True, False, False),
        ("huber", True, False, 0.7, True, False, True, False),
        ("mse", False, True, 0.7, False, False, True, False),
        ("mse", True, False, 0.0, False, False, False, True),
        ("huber", True, True, 0.7, True, False, True, True),
    ],
)


@pytest.fixture
def gradients(monkeypatch):
    """Every gradient that the fast path steps on, before it is clipped."""
    found, step = [], MemberAdam.step

    def recording(adam, gradient):
        found.append(gradient.clone())
        return step(adam, gradient)

    monkeypatch.setattr(MemberAdam, "step", recording)
    return found


def random_batch(weighted, masked):
    """One update phase's rows for two members, of 1 to 3 steps each."""
    shape = (2, UPDATES * ROWS)
    observation, next_observation = torch.randn(2, *shape, 5)
    if masked:  # Some allow nothing, and some forbid the action that was taken.
        masks = torch.randint(2, (2, *shape, 3))
        observation = torch.cat([observation, masks[0]], -1)
        next_observation = torch.cat([next_observation, masks[1]], -1)
    discount = GAMMA ** torch.randint(1, 4, shape) * (torch.rand(shape) > 0.3)
    action, reward = torch.randint(3, shape), 2 * torch.randn(shape)
    rows = Batch(observation, action, reward, discount, next_observation)
    return Weighted(rows, 2 * torch.rand(shape) if weighted else None)


def minibatches(weighted):
    """One member's rows for each update, with TorchRL's keys."""
    rows, weight = weighted
    ended = rows.discount == 0
    steps = (rows.discount.where(~ended, GAMMA).log() / torch.tensor(GAMMA).log()).round()
    data = {
        "observation": rows.observation,
        "action": rows.action,
        "steps_to_next_obs": steps.long(),
        "weight": torch.ones_like(steps) if weight is None else weight,
        "next": {"observation": rows.next_observation, "reward": rows.reward, "ended": ended},
    }
    for side in (data, data["next"]):
        if side["observation"].shape[-1] > 5:
            side["observation"], side["action_mask"] = side["observation"].split([5, 3], -1)
    return TensorDict(data, steps.shape)[MEMBER].split(ROWS)


def fast_network(dueling, own_network, masked, usual, correction=None):
    """A user's own network takes the way through autograd. `usual` adds layer norm and decay."""
    torch.manual_seed(0)
    factory = (lambda shape, outputs: QNetwork(*shape, outputs, HIDDEN)) if own_network else None
    return build_q_network(
        CODECS.with_mask({"size": 3} if masked else None),
        [0, 1],
        hidden=HIDDEN,
        dueling=dueling,
        layer_norm=usual,
        correction=correction,
        factory=factory,
    )


def weights_of(stage):
    named = stage.member_weights(MEMBER).items()
    return {"layers." + name.removeprefix("layers."): each.clone() for name, each in named}


def public(stage, *shape, **options):
    network = QNetwork(5, *shape, **options)
    network.load_state_dict(weights_of(stage))
    return network


def unpacked(gradient, stage):
    """The fast path's flat gradient, laid out as `weights_of` has the weights."""
    parameters = trainable(stage)
    held = [each.data for each in parameters]
    parts = gradient.split([aligned(each[0].numel()) for each in parameters], 1)
    for parameter, part in zip(parameters, parts, strict=True):
        parameter.data = part[:, : parameter[0].numel()].reshape(parameter.shape)
    found = weights_of(stage)
    for parameter, data in zip(parameters, held, strict=True):
        parameter.data = data
    return found


def step_alike(network, optimiser, loss, fast_gradient):
    optimiser.zero_grad()
    loss.backward()
    assert_close({name: each.grad for name, each in network.named_parameters()}, fast_gradient)
    nn.utils.clip_grad_norm_(network.parameters(), MAX_NORM)
    optimiser.step()


same_weights = functools.partial(assert_close, rtol=1e-4, atol=1e-4)


@OPTIONS
def test_the_fast_dqn_update_is_dqn_loss(
    gradients, loss, double, dueling, conservatism, weighted, own_network, masked, usual
):
    """With weights it also has a source, whose rows it pools with the target's."""
    fast = fast_network(dueling, own_network, masked, usual)
    (expert,), settings = fast.experts, {"loss": loss, "conservatism": conservatism}
    rule = DqnUpdate(expert, lr=LR, max_norm=MAX_NORM, weight_decay=0.5 * usual, **settings)
    learner = QLearner(fast, rule, double)
    network = public(expert.base, 3, HIDDEN, dueling=dueling, layer_norm=usual)
    loss_fn = DQNLoss(network, gamma=GAMMA, double=double, terminated_key="ended", **settings)
    optimiser = torch.optim.AdamW(loss_fn.parameters(), LR, weight_decay=0.5 * usual)

    for _ in range(PHASES):
        target, sources = random_batch(False, masked), [random_batch(weighted, masked)] * weighted
        logged = learner.update(target[0], sources, UPDATES)["train/loss"][MEMBER]
        for at, parts in enumerate(zip(*map(minibatches, [target, *sources]), strict=True)):
            batch = torch.cat(parts)
            rows = loss_fn.read(batch, batch["weight"])
            assert_close(logged[at], loss_fn.td_loss(network(rows.observation), rows))
            gradient = unpacked(gradients.pop(0), expert.base)
            step_alike(network, optimiser, loss_fn(batch, batch["weight"]), gradient)
        same_weights(weights_of(expert.base), network.state_dict())
        learner.sync_target_network()
        loss_fn.sync_target_network()


@OPTIONS
@pytest.mark.parametrize(
    ("shape", "shrinkage"),
    [(([], True), 0.5), (([4], False), 0.5), (([4], True), 0.0)],
)
def test_the_fast_rwt_update_is_rwt_loss(
    gradients,
    shape,
    shrinkage,
    loss,
    double,
    dueling,
    conservatism,
    weighted,
    own_network,
    masked,
    usual,
):
    shape = CorrectionShape(*shape)
    fast = fast_network(dueling, own_network, masked, usual, shape)
    (expert,) = fast.experts
    settings = {"loss": loss, "conservatism": conservatism, "shrinkage": shrinkage}
    rule = RwtUpdate(
        expert, lr=LR, correction_lr=0.1, max_norm=MAX_NORM, weight_decay=0.5 * usual, **settings
    )
    learner = QLearner(fast, rule, double)
    base = public(expert.base, 3, HIDDEN, dueling=dueling, layer_norm=usual)
    correction = public(expert.correction, 3 if shape.per_action else 1, shape.hidden)
    network = RWTQNetwork(base, correction)
    loss_fn = RWTLoss(network, gamma=GAMMA, double=double, terminated_key="ended", **settings)
    base_adam = torch.optim.AdamW(base.parameters(), LR, weight_decay=0.5 * usual)
    correction_adam = torch.optim.Adam(correction.parameters(), 0.1)

    for _ in range(PHASES):
        targets, sources = random_batch(False, masked), random_batch(weighted, masked)
        logged = learner.update(targets[0], [sources], UPDATES)
        paired = zip(minibatches(targets), minibatches(sources), strict=True)
        for at, (target, source) in enumerate(paired):
            # The trainer makes double DQN's choice for both stages before the base's step.
            rows = loss_fn.read(target)
            td_target = loss_fn.td_target(rows)
            base_loss = loss_fn.base_loss(source, source["weight"])
            assert_close(logged["train/base_loss"][MEMBER, at], base_loss)
            step_alike(base, base_adam, base_loss, unpacked(gradients.pop(0), expert.base))

            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(loss_fn, "td_target", lambda _, made=td_target: made)
                misfit = loss_fn.td_loss(network(rows.observation), rows)
                correction_loss = loss_fn.correction_loss(target)
            assert_close(logged["train/correction_loss"][MEMBER, at], misfit)
            gradient = unpacked(gradients.pop(0), expert.correction)
            step_alike(correction, correction_adam, correction_loss, gradient)
        same_weights(weights_of(expert.base), base.state_dict())
        same_weights(weights_of(expert.correction), correction.state_dict())
        learner.sync_target_network()
        loss_fn.sync_target_network()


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
