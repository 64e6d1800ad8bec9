"""A Q-network's results do not depend on the units of the rewards, or of any input."""

import csv

import gymnasium as gym
import numpy as np
import pytest
import torch
from contract_helpers import SMALL
from helpers import curves, job_state, same_weights, stop_at
from torch import nn

import trl_unlearn
from trl_unlearn.agents.nn.units import Units
from trl_unlearn.core.codecs import Codecs
from trl_unlearn.core.errors import UserError
from trl_unlearn.core.state import load_state
from trl_unlearn.ops.rows import LIMIT


class Cue(gym.Env):
    """Pays `pay` for naming the sign of the first number. The last one never changes."""

    action_space = gym.spaces.Discrete(2)
    observation_space = gym.spaces.Box(-np.inf, np.inf, (3,), np.float64)

    def __init__(self, pay=1.0, factor=(1, 1, 1), offset=(0, 0, 0), bonus=0.0, lost=0.0):
        self.pay, self.factor, self.offset, self.bonus, self.lost = pay, factor, offset, bonus, lost

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = 5
        return self.show(), {}

    def step(self, action):
        reward, self.left = self.pay * (float(action == self.cue) + self.bonus), self.left - 1
        return self.show(), reward, not self.left, False, {}

    def show(self):
        plain = np.r_[self.np_random.uniform(-1, 1, 2), 0.5]
        self.cue, seen = int(plain[0] > 0), plain * self.factor + self.offset
        return np.r_[-9999, seen[1:]] if self.np_random.random() < self.lost else seen


class MaskedCue(Cue):
    def action_masks(self):
        return [1, self.left != 3]


class Small(nn.Sequential):
    def __init__(self, shape, outputs):
        super().__init__(nn.Linear(*shape, 8), nn.Tanh(), nn.Linear(8, outputs))


def write_log(path, people=40, **units):
    env, rng = Cue(**units), np.random.default_rng(0)
    with path.open("w", newline="") as file:
        writer, seen = csv.writer(file), [f"obs_{at}" for at in range(3)]
        reached = [f"next_{name}" for name in seen]
        writer.writerow(["user_id", *seen, "action", "reward", *reached, "terminated"])
        for person in range(people):
            (now, _), ended = env.reset(seed=person), False
            while not ended:
                then, reward, ended, *_ = env.step(action := int(rng.integers(2)))
                writer.writerow([f"u{person}", *now, action, reward, *then, ended])
                now = then
    return path


def cues(**units):
    env = Cue(**units)
    return [(env.reset(seed=10_000 + seed)[0], env.cue) for seed in range(300)]


def accuracy(run, **units):
    agent = trl_unlearn.load(run)
    return np.mean([agent.act(seen) == cue for seen, cue in cues(**units)])


SHARDS = {"method": "sharded", "unlearning.shards": 2, "unlearning.snapshot_every": 40}
VARIANTS = {
    "dqn": {},
    "own network": {"network.module": "test_units:Small"},
    "masks": {"env.id": "test_units:MaskedCue"},
    "rwt": {"transfer.mode": "rwt"},
    "guard": {"transfer.mode": "rwt", "transfer.guard": True, "transfer.pretrain": 24},
    "pool": {"transfer.mode": "pool"},
    "darc": {"transfer.mode": "darc"},
    "finetune": {"transfer.mode": "finetune", "transfer.pretrain": 24},
    "shards": SHARDS,
    "shards from a start": SHARDS | {"transfer.mode": "rwt", "unlearning.pretrain": 24},
    "log": {},
    "log and source": {"transfer.mode": "rwt"},
}


@pytest.fixture
def train_in(train, tmp_path):
    def train_in(variant, units, *more, **options):
        keys = {"env.id": "test_units:Cue", "env.kwargs": units} | VARIANTS[variant]
        if "transfer.mode" in keys:
            keys |= {"transfer.source.kwargs": {"bonus": 0.5}, "transfer.ratio": 2}
        if not variant.startswith("log"):
            return train("dqn", SMALL["dqn"], keys, *more, **options)
        keys["data.path"] = write_log(tmp_path / "log.csv", **units)
        return train("exact_dqn_logged", SMALL["exact_dqn_logged"], keys, *more, **options)

    return train_in


def random_units(seed):
    """Rewards from 1e-4 to 1e6, and inputs of any size, as far from 0 as a timestamp."""
    rng = np.random.default_rng(seed)
    factor = 10 ** rng.uniform(-6, 6, 3)
    offset = factor * rng.choice([-1e3, 0, 1e6], 3)
    return {"pay": [1e-4, 1e6][seed % 2], "factor": factor.tolist(), "offset": offset.tolist()}


def values(run, **units):
    agent = trl_unlearn.load(run)
    return np.array([agent.q_values(seen) for seen, _ in cues(**units)[:20]]) / units.get("pay", 1)


@pytest.mark.parametrize(("seed", "variant"), list(enumerate(VARIANTS)))
def test_other_units_give_the_same_values_in_those_units(train_in, seed, variant):
    units = random_units(seed)
    plain, other = train_in(variant, {}), train_in(variant, units)
    assert np.ptp(values(plain)) > 0.05
    np.testing.assert_allclose(values(other, **units), values(plain), atol=1e-3)
    ours, theirs = curves(plain), curves(other)
    for tag in ours.keys() & {"train/q_value", "train/return", "train/correction_size"}:
        shown = np.array(theirs[tag])[:, 1] / units["pay"]
        np.testing.assert_allclose(shown, np.array(ours[tag])[:, 1], atol=1e-3)


def test_untrained_weights_are_never_kept_as_the_best(train_in):
    run = train_in("dqn", {"pay": 0, "bonus": 0}, "dqn.warmup=50", callback=stop_at(40))
    assert [step for step, _ in curves(run)["eval/return"]] == [0, 40]
    assert "eval/best_return" not in curves(run)
    assert not job_state(run)["shipping"]["best"]


def test_without_standardising_they_do_not(train_in):
    units = random_units(0)
    plain, other = (train_in("dqn", each, "standardise=false") for each in ({}, units))
    assert not np.allclose(values(other, **units), values(plain), atol=0.1)


def test_the_general_config_learns_past_units_and_placeholders(train):
    units = {"pay": 1e6, "factor": [1, 1e3, 1], "offset": [70, 1.7e9, 0]}
    keys = {"env.id": "test_units:Cue", "env.kwargs": units | {"lost": 0.01}}
    assert accuracy(train("dqn", keys, "steps=3000"), **units) > 0.95


@pytest.mark.slow
def test_a_log_with_placeholders_and_noisy_returns_is_learned(train, tmp_path):
    path = write_log(tmp_path / "log.csv", people=400, pay=1e-4, lost=0.01)
    assert accuracy(train("exact_dqn_logged", {"data.path": path})) > 0.95


class Drifting(Cue):
    """Its second number is a clock that starts at `now`. With a `tail`, its cue is lognormal."""

    def __init__(self, now=0, tail=0):
        super().__init__()
        self.now, self.tail = now, tail

    def show(self):
        seen, self.now = super().show(), self.now + 1
        size = np.exp(self.tail * seen[0] * abs(self.np_random.normal()) / abs(seen[0]))
        return np.array([size if self.tail else seen[0], 1.7e9 + self.now, seen[2]])


def test_a_heavy_tailed_cue_is_learned_and_still_followed_when_the_clock_has_moved_on(
    train, tmp_path
):
    run = train("dqn", {"env.id": "test_units:Drifting", "env.kwargs.tail": 3}, "steps=3000")
    agent, env = trl_unlearn.load(run), Drifting(now=10**6, tail=3)
    seen, wanted = zip(*((env.reset(seed=seed)[0], env.cue) for seed in range(300)), strict=True)
    actions = [agent.act(each) for each in seen]
    assert np.equal(actions, wanted).mean() > 0.9
    trl_unlearn.export(run, out=tmp_path / "out")
    program = torch.export.load(tmp_path / "out" / "policy.pt2").module()
    assert program(torch.tensor(np.array(seen))).tolist() == actions


def fitted_units(*columns):
    """Return `Units` of one number, fitted to the first column and then, as a start, the rest."""
    spaces = gym.spaces.Box(-np.inf, np.inf, (1,), np.float64), gym.spaces.Discrete(2)
    units = Units(Codecs.from_spaces(*spaces).observations, 1)
    for column in columns:
        units.fit_inputs(0, column[:, None], keeps_fitted=True)
    return lambda values: units(torch.tensor(values).double().view(1, -1, 1)).ravel().numpy()


def test_a_clock_reads_as_its_latest_time_however_its_traffic_grew():
    for times in (np.arange(1000.0), np.arange(1000.0) ** 0.5):
        latest, later = fitted_units(times)([times[-1], 1e9])
        assert latest < later < latest + 0.7


@pytest.mark.parametrize(("factor", "offset"), [(1, 50), (1e-3, 0), (1e3, 0), (3, 1)])
def test_a_starts_scale_gives_way_if_it_would_hide_the_targets_values(factor, offset):
    source = np.linspace(-1, 1, 101)
    read = fitted_units(source, target := source * factor + offset)(target)
    assert np.diff(read).min() > 0.01
    assert np.allclose(read, target / source.std()) == (factor == 3)


@pytest.mark.parametrize("zeros", [0, 9000])
def test_a_heavy_tail_keeps_its_order_and_leaves_room_for_the_rest(zeros):
    amounts = np.random.default_rng(0).lognormal(0, 3, 1000)
    column, points = (
        np.r_[amounts, np.zeros(zeros)],
        np.quantile(amounts, [0.25, 0.75, 0.99, 0.995]),
    )
    read = fitted_units(column)(points)
    assert np.diff(read).min() > 0.2
    assert fitted_units(column * 1e-6 + 1)(points * 1e-6 + 1) == pytest.approx(read, abs=1e-4)


def test_a_source_far_from_the_target_does_not_hide_the_targets_cue(train):
    units = {"offset": [500, 0, 0]}
    keys = {"env.id": "test_units:Cue", "env.kwargs": units, "transfer.mode": "rwt"}
    run = train("dqn", keys, {"transfer.source.kwargs": {"offset": [0, 0, 0]}}, "steps=2000")
    assert accuracy(run, **units) > 0.9


def test_a_start_keeps_the_scales_of_its_inputs(train, train_in):
    first = train_in("dqn", {})
    keys = {"transfer.mode": None, "transfer.start": first}
    later = train_in("dqn", {"factor": [3, 3, 3], "pay": 100}, keys, "eval.keep_best=false")
    start = load_state(first / "model.safetensors")["weights"]
    weights = job_state(later)["learner"]["weights"]
    assert torch.equal(weights["features.factor"], start["features.factor"])
    assert weights["features.reward_scale"] == 100
    with pytest.raises(UserError, match="has standardise=True, and"):
        train_in("dqn", {}, keys, "standardise=false")


def test_the_scales_are_resumed_and_exported(train_in, tmp_path):
    units = random_units(1)
    whole, stopped = train_in("dqn", units), train_in("dqn", units, callback=stop_at(40))
    assert same_weights(whole, trl_unlearn.resume(stopped))
    trl_unlearn.export(whole, out=tmp_path / "out")
    program = torch.export.load(tmp_path / "out" / "policy.pt2").module()
    seen, agent = np.array([seen for seen, _ in cues(**units)]), trl_unlearn.load(whole)
    assert program(torch.tensor(seen)).tolist() == [agent.act(each) for each in seen]


def test_only_numbers_are_scaled_and_an_image_as_a_whole():
    spaces, rng = gym.spaces, np.random.default_rng(0)
    parts = {
        "a": spaces.Discrete(3),
        "b": spaces.Box(0, 1e4, (2,)),
        "c": spaces.Box(0, 4000, (1, 5, 5)),
        "d": spaces.Box(0, 255, (5, 5), np.uint8),
    }
    space = spaces.Dict(parts, seed=0)
    codec = Codecs.from_spaces(space, spaces.Discrete(2)).observations
    rows = codec.encode_all([space.sample() for _ in range(100)])
    rows[rng.integers(100), 1] = 1e9
    units, given = Units(codec, 2), torch.tensor(rows).expand(2, -1, -1)
    units.fit_inputs(0, rows)
    (fitted, unfitted), plain = units(given), units.plain(given)[0]
    assert torch.equal(fitted[:, :3], plain[:, :3])
    assert torch.equal(fitted[:, 30:], plain[:, 30:])
    assert fitted[:, 3].max() == LIMIT
    assert fitted[:, 4:30].std() == pytest.approx(1, abs=0.01)
    assert len(units.factor[0, 0, 3:28].unique()) == 1
    assert not unfitted[:, 3:30].any()


@pytest.mark.parametrize("has_a_source", [False, True])
def test_an_agent_that_learns_to_hold_still_keeps_its_scale_and_large_amounts_do_not(has_a_source):
    rng, space = np.random.default_rng(0), gym.spaces.Box(-np.inf, np.inf, (2,))
    units = Units(Codecs.from_spaces(space, Cue.action_space).observations, 1)
    rows = swinging = rng.normal(size=(1000, 2)).astype("f")
    units.fit_inputs(0, rows)
    for _ in range(20):
        held, amounts = rng.normal(0, 1e-3, 500), rng.lognormal(0, 4, 500)
        rows = np.concatenate([rows, np.stack([held, amounts], 1)], dtype="f")
        if has_a_source:
            units.fit_inputs(0, np.concatenate([rows, swinging]), target=rows)
        else:
            units.fit_inputs(0, rows)
    assert units.compression.flatten().tolist() == [0, 1]
    assert units.factor[0, 0, 0] < 4
