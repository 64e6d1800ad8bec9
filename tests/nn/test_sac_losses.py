"""The plain SAC modules, against torch's distributions, TorchRL's loss and numbers on paper."""

import math

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import distributions

from trl_unlearn import UserError, nn

LOW, HIGH = [-1.0, 10.0], [1.0, 50.0]


@pytest.fixture(autouse=True)
def seeded():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield


def batch_of(rows=16, low=LOW, high=HIGH):
    action = torch.tensor(low) + torch.rand(rows, 2) * (torch.tensor(high) - torch.tensor(low))
    ended = torch.rand(rows, 1) < 0.3
    later = {"observation": torch.randn(rows, 3), "reward": torch.randn(rows, 1)}
    later |= {"terminated": ended, "done": ended | (torch.rand(rows, 1) < 0.3)}
    return TensorDict(
        {"observation": torch.randn(rows, 3), "action": action, "next": later}, [rows]
    )


def critics():
    return [nn.Critic(3, 2, [8]) for _ in range(2)]


def test_the_log_density_is_that_of_a_squashed_gaussian_even_where_tanh_rounds_to_1():
    actor, seen = nn.Actor(3, LOW, HIGH).double(), torch.randn(50, 3).double()
    action, log_density = actor.sample(seen)
    mean, log_std = actor.network(seen).chunk(2, -1)
    normal = distributions.Normal(mean, log_std.exp())
    squashed = distributions.TransformedDistribution(normal, distributions.TanhTransform())
    torch.testing.assert_close(log_density, squashed.log_prob(action).sum(-1))

    far = nn.Actor(torch.nn.Identity(), -1, 1)
    action, log_density = far.sample(torch.tensor([[1000.0, -30]]))
    assert action.item() == 1
    # A deviation of e^-20, and a slope of 4 e^-2000.
    assert log_density.item() == pytest.approx(20 + 2000 - math.log(4), abs=5)


def test_actions_have_the_bounds_units_and_shape():
    actor = nn.Actor(torch.nn.Identity(), [[-1.0], [10.0]], [[1.0], [50.0]])
    outputs = torch.tensor([math.atanh(0.5), -99, 0, 0])
    torch.testing.assert_close(actor(outputs), torch.tensor([[0.5], [10]]))
    sampled = actor(outputs.expand(5, 4), explore=True)
    assert sampled.shape == (5, 2, 1)
    assert sampled[:, 0].std() > 0.1


def test_its_gradients_are_torchrls(monkeypatch):
    from torchrl.modules import ProbabilisticActor, TanhNormal
    from torchrl.objectives import SACLoss, SoftUpdate

    noise, bounds = torch.randn(16, 2), ([-1.0, -1.0], [1.0, 1.0])
    monkeypatch.setattr(torch, "randn_like", lambda _: noise)
    monkeypatch.setattr(torch.distributions.normal, "_standard_normal", lambda *_, **__: noise)
    actor, twins, batch = nn.Actor(3, *bounds, [8]), critics(), batch_of(16, *bounds)
    ours = nn.SACLoss(actor, twins, gamma=0.9, temperature=0.3)
    ours(batch).backward()
    expected = [each.grad.clone() for each in ours.parameters()]
    ours.zero_grad()

    class Gaussian(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.network = actor.network

        def forward(self, seen):
            mean, log_std = self.network(seen).chunk(2, -1)
            return mean, log_std.exp()

    class Column(torch.nn.ModuleList):
        def forward(self, seen, action):
            return self[0](seen, action)[:, None]

    policy = ProbabilisticActor(
        TensorDictModule(Gaussian(), ["observation"], ["loc", "scale"]),
        ["loc", "scale"],
        distribution_class=TanhNormal,
    )
    keys = ["observation", "action"], ["state_action_value"]
    q_modules = [TensorDictModule(Column([each]), *keys) for each in twins]
    theirs = SACLoss(policy, q_modules, loss_function="l2", alpha_init=0.3, target_entropy=-2)
    theirs.make_value_estimator(gamma=0.9)
    SoftUpdate(theirs, tau=0.005)
    losses = theirs(batch)
    (losses["loss_actor"] + losses["loss_qvalue"] + losses["loss_alpha"]).backward()

    stacked = theirs.qvalue_network_params.flatten_keys()
    names = [f"module.0.{name}" for name, _ in twins[0].named_parameters()]
    found = [theirs.log_alpha.grad, *(each.grad for each in actor.parameters())]
    found += [stacked[name].grad[twin] for twin in (0, 1) for name in names]
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-3)


def test_the_targets_follow_slowly_and_are_not_trained():
    loss = nn.SACLoss(nn.Actor(3, LOW, HIGH), critics())
    (online, *_), (target, *_) = loss.critics.parameters(), loss.target_critics.parameters()
    before = target.clone()
    online.data += 1
    loss.sync_target_network()
    torch.testing.assert_close(target, before + 0.005)
    assert not {*loss.parameters()} & {*loss.target_critics.parameters()}
    assert not loss.train().target_critics[0].training


def test_rwts_bases_learn_from_the_source_alone():
    twins = [nn.RWTCritic(base, nn.Critic(3, 2, [], start_at_zero=True)) for base in critics()]
    loss, source = nn.RWTSACLoss(nn.Actor(3, LOW, HIGH), twins), batch_of()
    loss(target=batch_of(), source=source, ratio=torch.zeros(16)).backward()
    assert not any(each.grad.any() for twin in twins for each in twin.base.parameters())
    assert all(each.grad.any() for twin in twins for each in twin.correction.parameters())


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        (lambda: nn.Actor(3, 0, math.inf), "must be finite"),
        (lambda: nn.Actor(3, [0, 0], [1, 1, 1]), r"shapes \(2,\) and \(3,\)"),
        (lambda: nn.Critic(3, -1), "action_size must be"),
        (lambda: nn.Critic(3, 2)(torch.zeros(4, 3), torch.zeros(4, 1)), r"actions .* 2\), not"),
        (
            lambda: nn.Critic(3, 2)(torch.zeros(4, 4), torch.zeros(4, 1)),
            r"observations .* 3\), not",
        ),
        (lambda: nn.SACLoss(nn.Actor(3, 0, 1), nn.Critic(3, 1)), "a list of modules"),
        (lambda: nn.RWTSACLoss(nn.Actor(3, 0, 1), nn.Critic(3, 1)), "a list of modules"),
        (lambda: nn.SACLoss(torch.nn.Linear(3, 4), critics()), "must be an Actor"),
        (lambda: nn.Actor(3, 1, 0), "low must not be above high"),
        (lambda: nn.Actor(torch.nn.Linear(3, 2), LOW, HIGH)(torch.zeros(3)), "and needs 4"),
        (lambda: nn.SACLoss(nn.Actor(3, LOW, HIGH), critics()[:1] * 2), "different modules"),
        (lambda: nn.SACLoss(nn.Actor(3, 0, 1), critics())(batch_of()), r"has shape \(2,\)"),
        (lambda: nn.RWTSACLoss(nn.Actor(3, LOW, HIGH), critics()), "must be an RWTCritic"),
    ],
)
def test_a_mistake_is_named(mistake, cause):
    with pytest.raises(UserError, match=cause):
        mistake()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_an_action_is_never_rounded_past_its_bounds(dtype):
    low, high = torch.randn(2, 200, dtype=dtype).sort(0).values
    actor = nn.Actor(torch.nn.Identity(), low, high).to(dtype)
    for side, bound in ((-99, low), (99, high)):
        action = actor(torch.full([400], side, dtype=dtype))
        assert ((low <= action) & (action <= high)).all()
        torch.testing.assert_close(action, bound)


def test_in_float64_the_bounds_have_all_their_digits():
    actor = nn.Actor(torch.nn.Identity(), 2.4e9 + 0.1, 2.4e9 + 10.1).double()
    action = actor(torch.tensor([[math.atanh(0.5), 0]]).double())
    assert action.item() - 2.4e9 == pytest.approx(7.6)
    assert actor.scaled(action).item() == pytest.approx(0.5)


def test_an_entry_with_one_value_is_neither_sampled_nor_counted():
    actor = nn.Actor(torch.nn.Identity(), [-1, 5], [1, 5])
    outputs = torch.randn(9, 4, requires_grad=True)
    action, log_density = actor.sample(outputs)
    assert action[:, 1].equal(actor.scaled(actor(outputs))[:, 1])
    log_density.sum().backward()
    assert not outputs.grad[:, 1::2].any()
    assert nn.SACLoss(actor, critics()).target_entropy == -1
