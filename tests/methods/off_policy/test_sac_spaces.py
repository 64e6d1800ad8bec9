"""SAC with unusual action spaces, and with sources and starts whose bounds are not its own."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from contract_helpers import differences
from export_helpers import same_answers
from gymnasium.spaces import Box, Dict, Discrete, Tuple
from helpers import TINY_SAC, curves, job_state, model_bytes, replay, stop_at
from torch import nn

import trl_unlearn
from trl_unlearn import UserError
from trl_unlearn.configs.loading import load_config
from trl_unlearn.data.slices import SlicedRows
from trl_unlearn.data.stored import load_log
from trl_unlearn.store.run_folder import RunFolder

DIAL = TINY_SAC | {"env": {"id": "test_sac_spaces:Dial"}, "steps": 60}
SHARDS = {"method": "sharded", "unlearning": {"shards": 2, "snapshot_every": 30}}
SIGNS = np.linspace(-0.9, 0.9, 7, dtype=np.float32)[:, None]


class Dial(gym.Env):
    """Pays for turning the last entry of its action as far from the middle as a sign shows."""

    observation_space = Box(-1, 1, (1,))

    def __init__(self, low=(-1,), high=(1,), space=None):
        self.action_space = space or Box(np.array(low, float), np.array(high, float), dtype=float)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.sign = self.np_random.uniform(-1, 1, 1).astype(np.float32)
        return self.sign, {}

    def share(self, action):
        assert action in self.action_space
        low, high = self.action_space.low[-1], self.action_space.high[-1]
        return 2 * (action[-1] - low) / (high - low) - 1

    def step(self, action):
        return self.sign, -abs(self.share(action) - self.sign[0]), False, True, {}


class Frozen(nn.Linear):
    def __init__(self, shape, outputs):
        super().__init__(shape[0], outputs)
        self.requires_grad_(False)


def shares(run, **bounds):
    agent = trl_unlearn.load(run)
    return np.array([Dial(**bounds).share(agent.act(sign)) for sign in SIGNS])


@pytest.mark.parametrize(
    "variant", [{}, SHARDS, {"transfer.source.id": DIAL["env"]["id"], "transfer.mode": "pool"}]
)
@pytest.mark.parametrize(("low", "high"), [(2.4e9, 2.4e9 + 10), (0, 1e-50)])
def test_bounds_that_float32_cannot_tell_apart_give_the_same_actions(train, variant, low, high):
    def trained(bounds, **options):
        source = {"transfer.source.kwargs": bounds} if "transfer.mode" in variant else {}
        return train(DIAL, variant, source, {"env.kwargs": bounds}, **options)

    bounds = {"low": [low], "high": [high]}
    run = trl_unlearn.resume(trained(bounds, callback=stop_at(30)))
    np.testing.assert_allclose(shares(run, **bounds), shares(trained({})), atol=1e-3)
    agent = trl_unlearn.load(run)
    found = [Dial(**bounds).share(each) for each in agent.module(SIGNS).numpy()]
    np.testing.assert_allclose(found, shares(run, **bounds), atol=1e-4)


@pytest.mark.parametrize("variant", [{}, SHARDS])
def test_an_entry_with_one_value_changes_nothing(train, variant):
    bounds = {"low": [5, -1], "high": [5, 1]}
    run, plain = train(DIAL, variant, {"env.kwargs": bounds}), train(DIAL, variant)
    assert curves(run) == curves(plain)
    assert shares(run, **bounds).tolist() == shares(plain).tolist()
    if variant:
        same_answers(run, trl_unlearn.export(run))


@pytest.mark.parametrize(
    ("space", "cause"),
    [
        (Box(0, 5, (2,), int), "a Box of int64 .* MultiDiscrete"),
        (Dict(push=Box(-1, 1)), "a Box inside a Dict or Tuple"),
        (Tuple([Discrete(2), Box(-1, 1)]), "a Box inside a Dict or Tuple"),
        (Box(1, 1, (2,)), "nothing to choose"),
        (Box(0, 1, (0,)), "nothing to choose"),
    ],
)
def test_a_space_that_it_cannot_take_is_named(tmp_path, space, cause):
    with pytest.raises(UserError, match=cause):
        trl_unlearn.train(DIAL, env=lambda: Dial(space=space), out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_log_and_its_density_ratio_keep_actions_that_float32_would_round(train, tmp_path):
    rows = (f"ann,0.5,{2.4e9 + at},1,0.5,1\n" for at in range(10))
    path = tmp_path / "log.csv"
    path.write_text("user_id,obs_0,action,reward,next_obs_0,terminated\n" + "".join(rows))
    keys = {"transfer": {"source.path": path, "density_ratio.method": "classifier"}}
    run = train(DIAL, keys, {"env.kwargs": {"low": [2.4e9], "high": [2.4e9 + 10]}})
    kept = load_log(RunFolder(run).source_log(0)).steps["action"]
    assert (kept.ravel() - 2.4e9).tolist() == list(range(10))


def test_the_target_critics_take_a_starts_frozen_weights_too(train):
    start = train(DIAL, "seed=5", "steps=1", network=Frozen)
    run = train(DIAL, {"transfer.start": start, "steps": 1}, network=Frozen)
    learner = job_state(run)["learner"]
    assert all(own.equal(learner["weights"][key]) for key, own in learner["target_critics"].items())


def test_a_start_with_other_bounds_is_pointed_out(train, caplog):
    train(DIAL, {"transfer.start": train(DIAL, "steps=1"), "steps": 1})
    assert "bounds" not in caplog.text
    train(DIAL, {"transfer.start": train(DIAL, "env.kwargs.high=[9]", "steps=1"), "steps": 1})
    assert "other bounds on its actions" in caplog.text


@pytest.mark.parametrize(
    "variant", [{}, SHARDS, {"transfer": {"mode": "finetune", "pretrain": 20}}]
)
def test_a_sources_steps_beyond_the_bounds_are_left_out(train, variant, caplog, monkeypatch):
    wide, drawn = train(DIAL, "env.kwargs.high=[2]", "sac.warmup=60"), []

    def sample(rows, count, real=SlicedRows.sample):
        drawn.append(real(rows, count))
        return drawn[-1]

    monkeypatch.setattr(SlicedRows, "sample", sample)
    train(DIAL, variant, {"transfer.source.run": wide})
    assert 0.5 < torch.cat([each.action for each in drawn], 1).max() <= 1
    beyond = int((replay(wide)["action"] > 1).sum())
    assert f"{beyond} of the 50 steps in transfer.source" in caplog.text


def test_shards_forget_exactly_with_such_a_source(train):
    source = {"transfer.source.run": train(DIAL, "env.kwargs.high=[9]", "sac.warmup=60")}
    within = (replay(source["transfer.source.run"])["action"] < 1).ravel()
    people = replay(source["transfer.source.run"])["user"].ravel()[within]
    gone = [str(each) for each in people.tolist()]
    run = train(DIAL, SHARDS, source)
    never = train(DIAL, SHARDS, source, {"exclude_users": gone[1:]})
    assert model_bytes(run) != model_bytes(never)
    trl_unlearn.forget(run, gone[1:])
    assert not differences(run, never)


def test_a_source_that_is_wholly_beyond_the_bounds_is_refused(train):
    far = train(DIAL, {"env.kwargs": {"low": [5], "high": [6]}, "steps": 9})
    with pytest.raises(UserError, match=r"every action in transfer\.source is beyond"):
        train(DIAL, {"transfer.source.run": far})


def test_a_config_of_sac_stays_one_in_shards():
    assert load_config({"method": "sac", "sac.tau": 0.5}, "method=sharded").algorithm == "sac"
    assert load_config({"method": "sac"}, "method=sharded", "algorithm=dqn").algorithm == "dqn"


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (("sac", "network.dueling=true"), "'network.dueling': it is a key of dqn, .* is sac$"),
        (("exact_rwt_dqn_grid", "sac.tau=1"), "'sac': it is a key of sac, .* is dqn$"),
    ],
)
def test_a_key_of_the_other_algorithm_is_called_so(given, cause):
    with pytest.raises(UserError, match=cause):
        load_config(*given)


def test_it_learns_from_simulated_votes_on_a_continuous_task(train):
    votes = {"env": DIAL["env"]["id"], "env_features": "observation_action", "pairs": 40}
    model = train("chain_reward", {"steps": 3, "data.generate": votes | {"users": 10}})
    run = train(DIAL, {"reward.run": model, "reward.features": "observation_action"})
    rows = {name: column[:, 0].numpy() for name, column in replay(run).items()}
    paid = trl_unlearn.load(model).score(np.hstack([rows["observation"], rows["action"]]))
    np.testing.assert_allclose(rows["reward"], paid, rtol=1e-4, atol=1e-6)


def test_a_gate_keeps_answers_that_float32_cannot_tell_apart(train):
    bounds = {"low": [2.4e9], "high": [2.4e9 + 10]}
    run = train(DIAL, {"env.kwargs": bounds}, mentor=lambda _: [2.4e9 + 9])
    assert (replay(run)["action"] - 2.4e9 - 9).abs().max() <= 0.5
    assert abs(trl_unlearn.load(run).act([0.1])[0] - 2.4e9 - 9) <= 0.5
