"""The trainer's SAC update equals the plain modules' under autograd, for each member alone."""

import copy

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from tensordict import TensorDict
from toys import Perceptron

from trl_unlearn import nn
from trl_unlearn.agents.nn.features import Features
from trl_unlearn.agents.nn.networks import CorrectionShape
from trl_unlearn.agents.sac.learner import SacLearner, SacSettings
from trl_unlearn.agents.sac.networks import build_actor_critic
from trl_unlearn.core.codecs import Codecs
from trl_unlearn.core.records import Batch, Weighted
from trl_unlearn.core.seeding import generator

SETTINGS = SacSettings(1e-2, 0.3, 0.4, -0.5, correction_lr=1e-2, shrinkage=0.2)
GAMMA, UPDATES, SIZE = 0.9, 3, 5
CASES = {
    "plain": {"hidden": [16, 32]},
    "odd widths": {"hidden": [7, 21, 5]},
    "layer norm": {"hidden": [12, 16], "layer_norm": True},
    "linear": {"hidden": []},
    "rwt": {"hidden": [9], "correction": CorrectionShape([6], True)},
    "rwt by state": {"hidden": [9], "correction": CorrectionShape([], False)},
    "encoder": {"hidden": [9], "factory": Perceptron},
}


def space(entries):
    return Box(-np.arange(entries, dtype="f"), 2 + np.arange(entries, dtype="f"))


def build(seeds, entries, case):
    codecs = Codecs.from_spaces(Box(-9, 9, (SIZE,)), space(entries))
    features = Features(codecs.observations)
    return build_actor_critic(codecs.observations, codecs.actions, seeds, features, **CASES[case])


def rows_of(seeds, rows, entries, part):
    def own(seed):
        rng, box = np.random.default_rng([seed, part]), space(entries)
        now, following = rng.normal(size=(2, rows, SIZE))
        action, discount = rng.uniform(box.low, box.high, (rows, entries)), rng.random(rows) < 0.8
        return now, action, rng.normal(size=rows), GAMMA * discount, following, rng.random(rows)

    *columns, weight = (
        torch.tensor(np.stack(c)).float() for c in zip(*map(own, seeds), strict=True)
    )
    return Weighted(Batch(*columns), weight)


def trained(seeds, entries, case, rows, as_on_a_device=False):
    networks = build(seeds, entries, case)
    learner = SacLearner(networks, SETTINGS, graphs=as_on_a_device)  # A first call is not captured.
    target, source = (rows_of(seeds, rows * UPDATES, entries, part) for part in (0, 1))
    learner.update(target.rows, [source] if "rwt" in case else [], UPDATES)
    return [learner.weights(member) for member in range(len(seeds))]


class Reads(torch.nn.Module):
    """A plain critic around one that reads the action and the observation side by side."""

    def __init__(self, network, reads_action=True):
        super().__init__()
        self.network, self.reads_action = network, reads_action

    def forward(self, observation, action):
        return self.network(torch.cat([action * self.reads_action, observation], 1))


def plain_parts(networks, entries, case):
    """Return a plain module for each of the first member's networks, by its name in the weights."""
    options, parts, weights = CASES[case], {}, networks.member_weights(0)
    for name in dict.fromkeys(key.split(".")[0] for key in weights if "." in key):
        is_actor, is_correction = name == "actor", name.startswith("correction")
        own = {k.partition(".")[2]: v for k, v in weights.items() if k.startswith(name + ".")}
        if case == "encoder":
            members = networks.actor if is_actor else networks.critics.base
            parts[name] = holder = copy.deepcopy(members._template[0])
        else:
            sizes = (SIZE, 2 * entries) if is_actor else (SIZE + entries, 1)
            hidden = options["correction"].hidden if is_correction else options["hidden"]
            norm = options.get("layer_norm", False) and not is_actor
            parts[name] = nn.QNetwork(*sizes, hidden, layer_norm=norm)
            holder = parts[name].layers
        holder.load_state_dict(own)
    return parts


def plain_loss(parts, entries, case):
    actor = nn.Actor(parts["actor"], space(entries).low, space(entries).high)
    critics = [Reads(parts[f"critic_{twin}"]) for twin in (0, 1)]
    options = {"gamma": GAMMA, "temperature": 0.4, "target_entropy": -0.5}
    if "rwt" not in case:
        return nn.SACLoss(actor, critics, **options)
    per_action = CASES[case]["correction"].per_action
    small = [Reads(parts[f"correction_{twin}"], per_action) for twin in (0, 1)]
    return nn.RWTSACLoss(actor, list(map(nn.RWTCritic, critics, small)), shrinkage=0.2, **options)


def as_tensordict(batch, some):
    now, action, reward, discount, following = (column[0, some] for column in batch)
    later = {"observation": following, "reward": reward, "terminated": discount == 0}
    return TensorDict({"observation": now, "action": action, "next": later}, [len(now)])


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(("entries", "rows"), [(1, 20), (3, 7)])
def test_it_equals_autograd_and_adam_on_the_plain_loss(case, entries, rows, monkeypatch):
    parts = plain_parts(build([4], entries, case), entries, case)
    loss, is_rwt = plain_loss(parts, entries, case), "rwt" in case
    optimiser = torch.optim.Adam(loss.parameters(), 1e-2)
    target, source = (rows_of([4], rows * UPDATES, entries, part) for part in (0, 1))
    shape = UPDATES, 2, rows * (1 + is_rwt), entries
    noises = torch.from_numpy(generator(4, "updates").standard_normal(shape, np.float32))
    for at, (now, following) in enumerate(noises):
        # In the order in which the losses draw it.
        drawn = (
            [following[rows:], following[:rows], *now.split(rows)] if is_rwt else [following, now]
        )
        monkeypatch.setattr(torch, "randn_like", lambda _, drawn=drawn: drawn.pop(0))
        some = slice(at * rows, (at + 1) * rows)
        ours, theirs = (as_tensordict(each.rows, some) for each in (target, source))
        optimiser.zero_grad()
        ratio = source.weight[0, some]
        (loss(target=ours, source=theirs, ratio=ratio) if is_rwt else loss(ours)).backward()
        optimiser.step()
        loss.sync_target_network(0.3)

    expected = {"log_temperature": loss.log_temperature.detach()[None] - np.log(0.4)}
    for name, part in parts.items():
        own = getattr(part, "layers", part).state_dict()
        expected |= {f"{name}.{key}": value for key, value in own.items()}
    for as_on_a_device in (False, True):
        (found,) = trained([4], entries, case, rows, as_on_a_device)
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(("entries", "rows"), [(1, 100), (1, 1), (3, 7), (6, 10), (17, 64)])
def test_a_member_has_the_same_bits_among_others(case, entries, rows):
    seeds = [0, 1, 2, 3, 4]
    together = trained(seeds, entries, case, rows)
    for seed in (1, 4):
        (alone,) = trained([seed], entries, case, rows)
        torch.testing.assert_close(together[seed], alone, rtol=0, atol=0)
