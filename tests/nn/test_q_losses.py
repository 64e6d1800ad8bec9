"""The public Q-networks and losses, on what TorchRL gives. agents/test_updates.py has more."""

import copy
import math

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import run_python
from tensordict import TensorDict
from torch import nn
from torch.testing import assert_close

from trl_unlearn import UserError
from trl_unlearn.nn import DQNLoss, QNetwork, RWTLoss, RWTQNetwork

ROWS = 12


class Table(nn.Module):
    def __init__(self, values):
        super().__init__()
        self.values = nn.Parameter(torch.tensor(values))

    def forward(self, state):
        return self.values[state]


class Counter(gym.Env):
    """It pays 1 for each of five steps, and then terminates or is truncated."""

    observation_space, action_space = gym.spaces.Discrete(6), gym.spaces.Discrete(2)

    def __init__(self, terminates):
        self.terminates = terminates

    def reset(self, *, seed=None, options=None):
        self.count = 0
        return np.int64(0), {}

    def step(self, action):
        self.count += 1
        over = self.count == 5
        return np.int64(self.count), 1.0, over and self.terminates, over and not self.terminates, {}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def random_batch():
    ended = torch.rand(ROWS, 1) < 0.3
    after = {
        "observation": torch.randn(ROWS, 4),
        "reward": 2 * torch.randn(ROWS, 1),
        "terminated": ended,
        "done": ended | (torch.rand(ROWS, 1) < 0.5),
    }
    data = {"observation": torch.randn(ROWS, 4), "action": torch.arange(ROWS) % 3, "next": after}
    return TensorDict(data, [ROWS])


def one_step(reward=1.0):
    """From state 0 to state 1, by action 1."""
    after = {"observation": [1], "reward": [reward], "terminated": [False]}
    return TensorDict({"observation": [0], "action": [1], "next": after}, [1])


def plain_network():
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))


def test_dqn_on_numbers_worked_out_by_hand():
    def loss(**options):
        loss_fn = DQNLoss(Table([[0.0, 0.0], [2.0, 6.0]]), gamma=0.5, **options)
        loss_fn.network.values.data[1, 0] = 9  # Only double DQN looks at this.
        return loss_fn(one_step()).item()

    assert loss(loss="mse") == (1 + 0.5 * 6) ** 2
    assert loss(loss="mse", double=True) == (1 + 0.5 * 2) ** 2
    assert loss() == 4 - 0.5
    assert loss(conservatism=2) == pytest.approx(3.5 + 2 * math.log(2))


def test_rwt_on_numbers_worked_out_by_hand():
    """The base alone would value the next state at 6, and the sum values it at 8."""
    base, correction = Table([[0.0, 1.0], [2.0, 6.0]]), Table([[3.0, 1.0], [6.0, 0.0]])
    loss_fn = RWTLoss(RWTQNetwork(base, correction), gamma=0.5, loss="mse", shrinkage=0.1)
    loss = loss_fn(target=one_step(1.0), source=one_step(3.0), ratio=torch.tensor([0.5]))
    assert loss.item() == pytest.approx(0.5 * (7 - 1) ** 2 + (5 - 2) ** 2 + 0.1 * (9 + 1) / 2)
    loss.backward()
    assert_close(base.values.grad, torch.tensor([[0, -6.0], [0, 0]]))
    assert_close(correction.values.grad, torch.tensor([[0.3, -6 + 0.1], [0, 0]]))


@pytest.mark.parametrize("double", [False, True])
@pytest.mark.parametrize(("loss", "their_loss"), [("huber", "smooth_l1"), ("mse", "l2")])
def test_dqn_loss_is_torchrls(double, loss, their_loss):
    from torchrl import objectives
    from torchrl.modules import QValueActor

    ours = DQNLoss(plain_network(), gamma=0.9, double=double, loss=loss)
    actor = QValueActor(copy.deepcopy(ours.network), action_space="categorical")
    theirs = objectives.DQNLoss(
        actor, loss_function=their_loss, double_dqn=double, action_space="categorical"
    )
    theirs.make_value_estimator(gamma=0.9)
    updater = objectives.SoftUpdate(theirs, tau=0.1)
    optimiser = torch.optim.SGD([*ours.parameters(), *theirs.parameters()], 0.3)
    for _ in range(10):
        batch = random_batch()
        losses = ours(batch), theirs(batch)["loss"]
        assert_close(*losses, rtol=1e-4, atol=1e-5)
        optimiser.zero_grad()
        sum(losses).backward()
        optimiser.step()
        updater.step()
        ours.sync_target_network(tau=0.1)


def both(batch, key, change):
    for place in (key, ("next", key)):
        batch[place] = change(batch[place])
    return batch


def padded(batch):
    batch = torch.cat([batch, batch[:5].apply(torch.zeros_like)])
    return batch.set(("collector", "mask"), torch.arange(len(batch)) < ROWS)


@pytest.mark.parametrize(
    "change",
    [
        lambda b: b.set("action", nn.functional.one_hot(b["action"])),
        lambda b: b.set("action", nn.functional.one_hot(b["action"]).bool()),
        lambda b: b.set("action", b["action"][:, None].int()),
        lambda b: b.set(("next", "reward"), b["next", "reward"][:, 0].double()),
        lambda b: b.set(("next", "terminated"), b["next", "terminated"][:, 0].float()),
        lambda b: b.exclude(("next", "done")),
        lambda b: b.reshape(2, 2, 3),
        lambda b: b.reshape(ROWS, 1),
        lambda b: both(b, "observation", torch.Tensor.double),
        lambda b: b.set_at_(("next", "observation"), math.nan, b["next", "terminated"][:, 0]),
        padded,
    ],
)
def test_other_forms_of_a_batch_give_the_same_loss(change):
    batch, network = random_batch(), RWTQNetwork(plain_network(), nn.Linear(4, 1))
    changed = change(batch.clone())
    dqn, rwt = DQNLoss(network, conservatism=0.5), RWTLoss(network, double=True)
    assert_close(dqn(changed), dqn(batch))
    assert_close(rwt(target=changed, source=changed), rwt(target=batch, source=batch))


def test_one_transition_needs_no_batch_axis_and_a_batch_is_left_as_it_was():
    loss_fn, batch = DQNLoss(plain_network()), random_batch()
    before = batch.clone()
    assert_close(torch.stack([loss_fn(row) for row in batch]).mean(), loss_fn(batch))
    assert_close(batch.to_dict(), before.to_dict())


def test_integers_are_cast_for_a_linear_layer_and_kept_for_an_embedding():
    batch = both(random_batch(), "observation", lambda each: each.abs().long())
    loss_fn = DQNLoss(plain_network())
    assert_close(loss_fn(batch), loss_fn(both(batch.clone(), "observation", torch.Tensor.float)))
    embedding = nn.Sequential(nn.Embedding(9, 2), nn.Flatten(), nn.Linear(8, 3))
    mixed = RWTLoss(RWTQNetwork(embedding, nn.Linear(4, 3)))
    assert mixed(target=batch, source=batch).isfinite()


def test_observations_may_be_nested_under_another_key():
    class Reader(nn.Linear):
        def forward(self, seen):
            return super().forward(seen["place"])

    batch, network = random_batch(), Reader(4, 3)
    flat = nn.Linear(4, 3)
    flat.load_state_dict(network.state_dict())
    nested = batch.clone()
    for part in (nested, nested["next"]):
        part["seen", "place"] = part.pop("observation").double()
    assert_close(DQNLoss(network, observation_key="seen")(nested), DQNLoss(flat)(batch))


@pytest.mark.parametrize(
    ("change", "says"),
    [
        (lambda b: b.to_dict(), "must be a TensorDict"),
        (lambda b: b[:0], "empty"),
        (lambda b: TensorDict(b.to_dict()), r"batch size \(\)"),
        (lambda b: padded(b)[ROWS:], "empty"),
        (lambda b: b.set("action_mask", torch.ones(ROWS, 3).bool()), "no .*next.*action_mask"),
        (lambda b: b.set(("next", "action_mask"), torch.ones(ROWS, 1).bool()), "3 outputs"),
        (lambda b: b.exclude(("next", "terminated")), "no .*terminated"),
        (lambda b: b.set(("next", "reward"), torch.zeros(ROWS, ROWS)), "reward.* has shape"),
        (lambda b: b.set("action", torch.zeros(ROWS, 2)), "3 outputs"),
        (lambda b: b.set("action", torch.ones(ROWS, 3)), "not one-hot"),
        (lambda b: b.set("action", b["action"] - 1), "from 0 to 2"),
        (lambda b: b.set("action", b["action"] / 2), "whole number"),
        (lambda b: both(b, "observation", lambda each: each[:, None]), r"not \(12, 1, 3\)"),
    ],
)
def test_a_batch_that_would_give_a_wrong_loss_is_refused(change, says):
    with pytest.raises(UserError, match=says):
        DQNLoss(plain_network())(change(random_batch()))


@pytest.mark.parametrize(
    ("make", "says"),
    [
        (lambda n: DQNLoss(n)(random_batch(), torch.ones(1, ROWS)), "weight has shape"),
        (lambda n: DQNLoss(n)(random_batch(), torch.rand(ROWS).log()), "not be negative"),
        (lambda n: RWTLoss(RWTQNetwork(n, QNetwork(4, 1))).base_loss(one_step(), [-1]), "ratio"),
        (lambda n: DQNLoss(QNetwork(2, 2))(one_step()), "one-hot"),
        (lambda n: DQNLoss(n, gamma=1.1), "gamma"),
        (lambda n: DQNLoss(n, loss="l2"), "huber"),
        (lambda n: DQNLoss(n, conservatism=-1), "conservatism"),
        (lambda n: DQNLoss(nn.LazyLinear(3)), "lazy"),
        (lambda n: DQNLoss(n).sync_target_network(0), "tau"),
        (lambda n: QNetwork(4, 0), "actions must be a whole number"),
        (lambda n: QNetwork((4,), 2), "observation_size must be a whole number"),
        (lambda n: RWTLoss(n), "RWTQNetwork"),
        (lambda n: RWTLoss(RWTQNetwork(n, nn.Linear(4, 1)), shrinkage=-1), "shrinkage"),
        (lambda n: RWTQNetwork(n, nn.Sequential(n, nn.Linear(3, 1))), "share trainable"),
        (
            lambda n: RWTQNetwork(n, nn.Sequential(nn.Linear(4, 1), nn.Flatten(0)))(
                torch.ones(3, 4)
            ),
            "one for all",
        ),
    ],
)
def test_a_wrong_argument_is_refused(make, says):
    with pytest.raises(UserError, match=says):
        make(plain_network())


@pytest.mark.parametrize("terminates", [False, True])
@pytest.mark.parametrize("n_steps", [1, 3])
def test_td_targets_of_a_torchrl_rollout(terminates, n_steps):
    """With every value at 10, only a true ending brings a TD target under 10."""
    from torchrl.data import MultiStep
    from torchrl.envs import GymWrapper, RenameTransform

    env = GymWrapper(Counter(terminates))
    batch = env.append_transform(
        RenameTransform(["terminated"], ["ended"], create_copy=True)
    ).rollout(5)
    network = QNetwork(6, 2, [], start_at_zero=True)
    network.layers[0].bias.data += 10
    loss_fn = DQNLoss(network, gamma=0.9)
    if n_steps > 1:
        batch = MultiStep(0.9, n_steps)(batch)
        with pytest.raises(UserError, match="terminated_key='ended'"):
            loss_fn(batch)
        with pytest.raises(UserError, match="another gamma"):
            DQNLoss(network, terminated_key="ended")(batch)
        loss_fn = DQNLoss(network, gamma=0.9, terminated_key="ended")
    wanted = [10.0] * 5
    if terminates:
        wanted[-n_steps:] = [2.71, 1.9, 1.0][-n_steps:]
    assert_close(loss_fn.td_target(loss_fn.read(batch)), torch.tensor(wanted))


def test_the_padding_of_an_n_step_batch_has_no_gamma_to_check():
    batch = random_batch().update({"steps_to_next_obs": [2] * ROWS, "gamma": [0.25] * ROWS})
    loss_fn = DQNLoss(plain_network(), gamma=0.5, terminated_key="terminated")
    assert_close(loss_fn(padded(batch)), loss_fn(batch))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_padding_under_a_bare_mask_is_not_learned_from():
    from torchrl.collectors.utils import split_trajectories
    from torchrl.envs import GymWrapper

    env = GymWrapper(Counter(True), categorical_action_encoding=True)
    batch, loss_fn = env.rollout(7, break_when_any_done=False), DQNLoss(nn.Embedding(6, 2))
    episodes = split_trajectories(batch.clone())
    with pytest.raises(UserError, match="'mask' marks padding"):
        loss_fn(episodes)
    assert_close(loss_fn(episodes[episodes["mask"]]), loss_fn(batch))
    observed = torch.arange(7) < 3
    assert_close(
        loss_fn(batch), loss_fn(batch.set("mask", observed).set(("next", "mask"), observed))
    )


@pytest.mark.parametrize("double", [False, True])
def test_an_action_that_is_not_allowed_next_has_no_value(double):
    loss_fn = DQNLoss(Table([[0.0, 0.0], [2.0, 6.0]]), gamma=0.5, loss="mse", double=double)
    batch = one_step().set(("next", "action_mask"), [[True, False]])
    assert loss_fn(batch).item() == (1 + 0.5 * 2) ** 2
    batch["next"].update({"action_mask": [[False, False]], "terminated": [True]})
    assert loss_fn(batch).item() == 1


def test_a_prioritised_sample_is_weighted_and_gets_its_td_errors():
    def sampled(reward):
        batch = torch.cat([one_step(), one_step(reward)]).set("priority_weight", [1.0, 0.25])
        return batch.set(("collector", "mask"), [False, True])

    dqn, batch = DQNLoss(Table([[0.0, 0.0], [2.0, 6.0]]), gamma=0.5, loss="mse"), sampled(1.0)
    assert dqn(batch).item() == dqn(batch, batch["priority_weight"]).item() == 0.25 * 4**2
    assert batch["td_error"].tolist() == [0, 4]

    network = RWTQNetwork(dqn.network, Table([[0.0, 1.0], [0.0, 0.0]]))
    rwt = RWTLoss(network, gamma=0.5, loss="mse", shrinkage=0)
    target, source = sampled(1.0), sampled(3.0)
    loss = rwt(target=target, source=source, ratio=torch.tensor([1, 2.0]))
    assert loss.item() == 0.25 * 2 * 6**2 + 0.25 * 3**2
    assert (target["td_error"].tolist(), source["td_error"].tolist()) == ([0, 3], [0, 6])


def test_what_is_not_being_fitted_runs_in_evaluation_mode():
    base = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 3), nn.Dropout().eval())
    loss_fn, batch = RWTLoss(RWTQNetwork(base, nn.Linear(4, 3)), double=True), random_batch()
    before = copy.deepcopy(base.state_dict())
    loss = loss_fn.correction_loss(batch)
    assert_close(base.state_dict(), before)
    assert [layer.training for layer in base] == [True, True, True, False]
    assert_close(loss, loss_fn.eval().correction_loss(batch))


def test_half_precision_does_not_round_a_reward_away():
    loss_fn = DQNLoss(Table([[0.0, 512.0], [0.0, 512.0]]).bfloat16(), gamma=1.0, loss="mse")
    assert loss_fn(one_step()).item() == 1


def test_a_loss_behaves_as_a_torch_module():
    def make():
        return DQNLoss(nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 3)))

    loss_fn, batch = make().train(), random_batch()
    online, target = loss_fn.network, loss_fn.target_network
    assert list(map(id, loss_fn.parameters())) == list(map(id, online.parameters()))
    assert online.training
    assert not target.training
    before = copy.deepcopy(target.state_dict())
    loss_fn(batch).backward()
    torch.optim.SGD(loss_fn.parameters(), 0.1).step()
    assert_close(target.state_dict(), before)

    restored = make()
    restored.load_state_dict(loss_fn.state_dict())
    assert_close(restored(batch), loss_fn(batch))
    loss_fn.sync_target_network()
    assert_close(target.state_dict(), online.state_dict())
    assert loss_fn.double()(batch).dtype == torch.float64
    assert all(each.is_meta for each in loss_fn.to("meta").state_dict().values())


@pytest.mark.gpu
def test_the_losses_on_a_gpu():
    loss_fn, batch = RWTLoss(RWTQNetwork(plain_network(), nn.Linear(4, 1))), random_batch()
    wanted = loss_fn(target=batch, source=batch, ratio=torch.ones(ROWS))
    found = loss_fn.cuda()(target=batch.cuda(), source=batch.cuda(), ratio=torch.ones(ROWS))
    assert_close(found.cpu(), wanted, rtol=1e-4, atol=1e-4)


def test_they_do_not_import_torchrl():
    script = "import sys; from trl_unlearn.nn import DQNLoss, RWTLoss; print(*sys.modules)"
    loaded = run_python("-c", script).stdout.split()
    assert "trl_unlearn.nn.rwt" in loaded
    assert "torchrl" not in loaded
