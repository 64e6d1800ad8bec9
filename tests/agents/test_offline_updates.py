"""The update of cloning and IQL, against autograd on their losses."""

import copy

import pytest
import torch
from gymnasium import spaces

from trl_unlearn.agents.nn.encoded import Architecture
from trl_unlearn.agents.nn.ensemble import gradient_of
from trl_unlearn.agents.nn.features import Features
from trl_unlearn.agents.nn.optimiser import MemberAdam
from trl_unlearn.agents.offline.learner import OfflineLearner, OfflineSettings
from trl_unlearn.agents.offline.networks import VALUE_GAIN, OfflineNetworks
from trl_unlearn.core.codecs import Codecs
from trl_unlearn.core.records import Batch

ACTIONS = {"discrete": spaces.Discrete(3), "continuous": spaces.Box(-9, 9, (2,))}


def networks_for(kind, seeds):
    codecs = Codecs.from_spaces(spaces.Box(-9, 9, (5,)), ACTIONS[kind])
    layers, features = Architecture(codecs.observations, [12, 7]), Features(codecs.observations)
    return OfflineNetworks(layers, features, codecs.actions, seeds, 3.0, False)


def rows_for(kind, members, count):
    torch.manual_seed(0)
    action = torch.randint(3, (members, count))
    action = action if kind == "discrete" else torch.randn(members, count, 2) * 3 + 1
    now, then = torch.randn(2, members, count, 5)
    return Batch(now, action, torch.randn(members, count), torch.rand(members, count), then)


@pytest.mark.parametrize("kind", ACTIONS)
def test_the_gradients_are_those_of_the_losses(kind, monkeypatch):
    networks, rows, found = networks_for(kind, [0, 1]), rows_for(kind, 2, 10), []
    torch.nn.init.normal_(networks.critic.network.linears[-1].weight[:, :7, :4].detach(), std=0.1)
    plain = copy.deepcopy(networks)
    monkeypatch.setattr(MemberAdam, "unclipped_step", lambda _, given: found.append(given.clone()))
    OfflineLearner(networks, OfflineSettings(1e-3, expectile=0.8)).update(rows, (), 1)

    outputs, (value, heads) = plain.actor(rows.observation), plain.critic(rows.observation)
    if kind == "discrete":
        imitation = torch.nn.functional.cross_entropy(outputs.mT, rows.action, reduction="none")
        advantage = heads.gather(-1, rows.action[..., None])[..., 0]
        gain = advantage - (heads * outputs.softmax(-1)).sum(-1)
    else:
        residual = networks.action_units.scaled(rows.action) - outputs[..., :2]
        fixed = residual.detach()
        imitation = (residual.square() + (outputs[..., 2:] - fixed.abs()).square()).sum(-1) / 2
        gain = (heads[..., 1:3] * fixed - heads[..., 3:] * fixed.square() / 2).sum(-1)
        advantage = heads[..., 0] + gain
    target = rows.reward + rows.discount * plain.critic(rows.next_observation)[0].detach()
    losses = [
        imitation,
        torch.where(gain > 0, 0.8, 0.2) * (value - target).square() / (2 * VALUE_GAIN)
        + (value.detach() + advantage - target).square() / 2,
    ]
    for ours, loss, network in zip(found, losses, plain.trained.values(), strict=True):
        torch.testing.assert_close(ours, gradient_of(loss.mean(1), network))


@pytest.mark.parametrize("kind", ACTIONS)
def test_a_member_has_the_same_bits_alone(kind):
    rows, weights = rows_for(kind, 3, 3 * 37), []
    for seeds, own in (([0, 1, 2], slice(None)), ([2], slice(2, 3))):
        learner = OfflineLearner(networks_for(kind, seeds), OfflineSettings(1e-2))
        for _ in range(2):
            learner.update(Batch(*(column[own].clone() for column in rows)), (), 3)
        weights.append(learner.weights(len(seeds) - 1))
    torch.testing.assert_close(*weights, rtol=0, atol=0)
