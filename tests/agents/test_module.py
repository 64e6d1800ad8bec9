"""`agent.module`, on tensors and as the policy of a TorchRL collector."""

import copy
import math
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch
from export_helpers import _same_actions, flat, mapped
from gymnasium import spaces
from helpers import TESTS
from torch import nn

import trl_unlearn
from trl_unlearn import Agent, UserError
from trl_unlearn.agents.mentor.gate import Gate, GatedPolicy
from trl_unlearn.agents.nn.networks import build_q_network
from trl_unlearn.agents.policy import GreedyPolicy
from trl_unlearn.core.codecs import Codecs
from trl_unlearn.core.policy_module import PolicyModule
from trl_unlearn.core.spaces import describe
from trl_unlearn.exporting.programs import traced
from trl_unlearn.methods.rl.programs import policy_program
from trl_unlearn.noisy_counts.codes import StateCodes, TablePolicy
from trl_unlearn.store.opening import read_whole_model
from trl_unlearn.store.run_folder import RunFolder

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")

PLANE, THREE = spaces.Box(-9, 9, (2,)), spaces.Discrete(3)
NESTED = spaces.Dict({"at": PLANE, "more": spaces.Dict({"kind": spaces.Discrete(4)})})


class Recording(gym.Env):
    """Episodes of three random observations. It keeps each, with the action that it got."""

    def __init__(self, observations=PLANE, actions=THREE):
        self.observation_space, self.action_space, self.history = observations, actions, []
        observations.seed(0)

    def reset(self, *, seed=None, options=None):
        self.seen, self.steps = self.observation_space.sample(), 0
        return copy.deepcopy(self.seen), {}

    def step(self, action):
        self.history.append((self.seen, self.steps, action))
        self.seen, self.steps = self.observation_space.sample(), self.steps + 1
        return copy.deepcopy(self.seen), 0.0, self.steps == 3, False, {}


def codecs_of(env):
    described = {
        "observations": describe(env.observation_space),
        "actions": describe(env.action_space),
    }
    return Codecs.from_description(described)


def untrained(env, gate=None):
    codecs = codecs_of(env)
    network = build_q_network(codecs, [1], hidden=[], dueling=False)
    network.member_weights(0)["base.0.bias"].zero_()  # So that the actions vary.
    policy = GreedyPolicy(network)
    return Agent(policy if gate is None else GatedPolicy(policy, [gate], True), codecs)


def wrapped(env, categorical=False):
    from torchrl.envs import GymWrapper

    return GymWrapper(env, categorical_action_encoding=categorical)


def collect(env, policy):
    from torchrl.collectors import Collector

    (batch,) = Collector(env, policy, frames_per_batch=12, total_frames=12)
    return batch


def assert_played(agent, env):
    played = [flat(action) for _, _, action in env.history]
    np.testing.assert_equal(played, [flat(agent.act(seen, step)) for seen, step, _ in env.history])
    assert len({str(each) for each in played}) > 1


@pytest.mark.parametrize(
    "name", ["gated_dqn", "hedge", "kernel", "logged", "mentored", "noisy", "rwt_dqn/seed_0"]
)
def test_each_kind_of_agent_acts_as_act_does(name):
    run = TESTS / "stored_runs" / f"format_1_{name}"
    agent = trl_unlearn.load(run)
    assert isinstance(agent.module, nn.Module)
    _same_actions(
        read_whole_model(RunFolder(run)), agent, lambda *given: flat(agent.module(*given))
    )

    # Every tensor moves with the module, and none of the agent's own does.
    acting = agent.module.to("meta").acting
    seen = np.zeros(acting.observations.leaves[0].shape)
    results = acting(torch.tensor(seen[None], device="meta"))
    mapped(lambda each: each.is_meta or pytest.fail("it stayed on the CPU"), results)
    assert np.isfinite(agent.q_values(seen)).all()


def test_any_batch_axes_and_nested_spaces():
    actions = spaces.Tuple([spaces.Discrete(3, start=7), spaces.MultiBinary(2)])
    agent = untrained(Recording(NESTED, actions))
    at, kind = torch.randn(2, 5, 2, dtype=torch.float64), torch.randint(4, (2, 5))
    choice, switches = agent.module({"at": at, "more": {"kind": kind}})
    assert (choice.shape, switches.shape) == ((2, 5), (2, 5, 2))
    one = {"at": at[1, 3].numpy(), "more": {"kind": int(kind[1, 3])}}
    for found in (agent.module(one), (choice[1, 3], switches[1, 3])):
        np.testing.assert_equal(flat(found), flat(agent.act(one)))
    assert agent.module({"at": at[0, :0], "more": {"kind": kind[0, :0]}})[0].shape == (0,)


@pytest.mark.parametrize(
    ("at", "kind", "step", "says"),
    [
        (torch.zeros(2, 3), [0, 0, 0], 0, r"does not end in \(2,\)"),
        (torch.full((2, 2), math.nan), [0, 0], 0, "not finite"),
        (torch.zeros(2, 2), [0, 4], 0, "4 is not one of its categories"),
        (torch.zeros(2, 2), [[0], [0]], 0, "batch axes"),
        (torch.zeros(2, 2), None, 0, "need a batch at"),
        (torch.zeros(2, 2), [0, 0], -1, "step"),
    ],
)
def test_what_does_not_fit_is_refused(at, kind, step, says):
    with pytest.raises(UserError, match=says):
        untrained(Recording(NESTED)).module({"at": at, "more": kind and {"kind": kind}}, step)


@pytest.mark.parametrize("categorical", [False, True])
@pytest.mark.parametrize(
    ("observations", "actions"),
    [
        (PLANE, THREE),
        (spaces.Discrete(5), spaces.MultiDiscrete([2, 3])),
        (spaces.MultiDiscrete([4, 3]), spaces.MultiBinary(2)),
        (spaces.MultiDiscrete([4, 4]), spaces.MultiDiscrete([3, 3])),
        (NESTED, spaces.Dict({"to": THREE})),
        (spaces.Box(0, 255, (2, 2, 3), np.uint8), spaces.Discrete(9)),
    ],
)
def test_a_collector_plays_the_agents_actions(observations, actions, categorical):
    agent = untrained(env := Recording(observations, actions))
    collect(wrapped(env, categorical), agent.module)
    assert len(env.history) == 12
    assert_played(agent, env)


def test_a_batch_of_environments_and_a_rollout():
    from torchrl.envs import SerialEnv

    agent, made = untrained(Recording()), []
    batched = SerialEnv(2, lambda: made.append(Recording()) or wrapped(made[-1]))
    assert collect(batched, agent.module)["action"].shape == (2, 6, 3)
    assert_played(agent, made[-1])
    single = wrapped(env := Recording())
    with pytest.raises(UserError, match="for_env"):
        single.rollout(9, agent.module)
    single.rollout(9, agent.module.for_env(single), break_when_any_done=False)
    assert_played(agent, env)


def test_an_encoding_that_would_change_the_action_is_refused():
    agent = untrained(env := Recording(actions=spaces.Discrete(3, start=1)))
    with pytest.raises(UserError, match="categorical_action_encoding=True"):
        collect(wrapped(env), agent.module)
    collect(wrapped(env, categorical=True), agent.module)
    assert_played(agent, env)

    module = untrained(Recording()).module
    collect(wrapped(Recording()), module)
    with pytest.raises(UserError, match="already serves"):
        collect(wrapped(Recording(), categorical=True), module)
    with pytest.raises(UserError, match="no observation at"):
        untrained(Recording(NESTED)).module.for_env(wrapped(Recording()))


def test_an_environment_of_other_spaces_but_the_same_shapes_is_refused():
    two = spaces.Discrete(2)
    with pytest.raises(UserError, match="not one-hot"):
        collect(wrapped(Recording(PLANE)), untrained(Recording(two)).module)
    with pytest.raises(UserError, match="is continuous"):
        collect(wrapped(Recording(actions=PLANE)), untrained(Recording(actions=two)).module)
    with pytest.raises(UserError, match="GymWrapper"):
        untrained(env := Recording()).module.for_env(env)


def test_arrays_and_lists_are_read_as_act_reads_them():
    agent, flipped = untrained(Recording()), np.random.default_rng(0).normal(size=(9, 2))[:, ::-1]
    assert agent.module(flipped).tolist() == [agent.act(each) for each in flipped]
    far = untrained(Recording(spaces.Discrete(9, start=2**24)))
    seen = [2.0**24 + each for each in range(9)]
    assert far.module(seen).tolist() == [far.act(each) for each in seen]


def test_a_plan_for_each_step_needs_a_step_counter():
    from torchrl.envs import StepCounter

    codecs = codecs_of(env := Recording(spaces.Discrete(2)))
    q = np.eye(3)[:, :, None].repeat(2, 2)  # The best action is the step's number.
    agent = Agent(TablePolicy(StateCodes(codecs.observations), q), codecs)
    with pytest.raises(UserError, match="StepCounter"):
        collect(wrapped(env), agent.module)
    collect(wrapped(env).append_transform(StepCounter()), agent.module)
    assert [action for _, _, action in env.history] == [0, 1, 2] * 4
    assert agent.module([0, 1], step=2).tolist() == [2, 2]


def test_a_gate_never_acts_silently_where_it_must_ask():
    agent = untrained(env := Recording(), Gate(np.zeros((1, 2)), np.array([2]), np.eye(2), 6.0))
    action, ask = agent.module(torch.tensor([[0, 0], [9, 9], [math.nan, 0]]))
    assert (action[0], ask.tolist()) == (2, [False, True, True])
    with pytest.raises(UserError, match="must ask a mentor"):
        collect(wrapped(env), agent.module)
    assert all(agent.act_or_ask(seen) != "ask" for seen, _, _ in env.history)

    guessing = wrapped(Recording())
    batch = collect(guessing, agent.module.for_env(guessing, guess=True))
    asks = [agent.act_or_ask(seen) == "ask" for seen in batch["observation"].numpy()]
    assert batch["ask"].tolist() == asks
    assert 0 < sum(asks) < len(asks)


def test_a_gate_that_remembers_nothing_always_asks():
    agent = untrained(Recording(), Gate(np.zeros((0, 2)), np.zeros(0, int), np.eye(2), 1.0))
    assert agent.module(torch.zeros(4, 2))[1].tolist() == [True] * 4


def test_continuous_actions_keep_to_their_space():
    class Echo(PolicyModule):
        def forward(self, rows, step):
            return rows

    env = Recording(actions=spaces.Box(-4, np.array([[5, np.inf]]), dtype=np.float64))
    policy = SimpleNamespace(act=lambda rows, step: rows)
    with pytest.raises(UserError, match="no torch module"):
        _ = Agent(policy, codecs_of(env)).module
    policy.module = Echo
    agent, program = Agent(policy, codecs_of(env)), policy_program(policy, codecs_of(env))
    wanted = torch.tensor([[[-4, -4]], [[5, 9]]], dtype=program.outputs[0].dtype)
    for module in (agent.module, traced(program).module()):
        torch.testing.assert_close(module(torch.tensor([[-9.0, -9], [9, 9]])), wanted)
    collect(wrapped(env), agent.module)
    assert_played(agent, env)


@pytest.mark.parametrize(
    ("ours", "theirs", "is_categorical"),
    [
        (spaces.Discrete(5), spaces.Discrete(2), True),
        (spaces.Discrete(3), spaces.Discrete(5), True),
        (spaces.MultiDiscrete([2, 3]), spaces.Discrete(5), False),
    ],
)
def test_an_environment_with_other_categories_is_refused(ours, theirs, is_categorical):
    from torchrl.envs import GymWrapper

    env = GymWrapper(Recording(actions=theirs), categorical_action_encoding=is_categorical)
    with pytest.raises(UserError, match="categories"):
        untrained(Recording(actions=ours)).module.for_env(env)
