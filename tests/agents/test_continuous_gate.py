"""The gate on continuous actions: one answer must be near in both the state and the action."""

import io
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch
from export_helpers import same_answers
from forgetting_helpers import MARKED, ROSTER, write_csv
from helpers import curves, events, job_state, model_bytes, replay, slow, stop_at, summary
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from toy_algorithm import Aim

import trl_unlearn
from trl_unlearn import RunError, UserError
from trl_unlearn.agents.agent import Agent
from trl_unlearn.agents.mentor import neighbours
from trl_unlearn.agents.mentor.gate import Gate, GatedPolicy
from trl_unlearn.agents.mentor.memory import NearActions
from trl_unlearn.core.answers import is_ask
from trl_unlearn.core.codecs import Codecs
from trl_unlearn.core.policy_module import PolicyModule
from trl_unlearn.envs.track import Track
from trl_unlearn.methods.off_policy.algorithms import ALGORITHMS
from trl_unlearn.ops.asking import APART, action_box

SAC = {
    "method": "sac",
    "algorithm": "sac",
    "device": "cpu",
    "batch_size": 8,
    "network.hidden": [8],
    "sac": {"warmup": 9, "train_every": 7, "updates": 1},
}
AIM = SAC | {
    "env.id": "toy_algorithm:Aim",
    "steps": 90,
    "eval": {"every": 40, "episodes": 2},
    "log.every": 10,
    "mentor.id": "test_continuous_gate:at_the_point",
    "gate": {"distance": "plain", "radius": 0.3},
}
TRACK = SAC | {
    "env": {"id": "trl_unlearn/Track-v0", "kwargs": {"continuous": True}},
    "mentor.id": "env",
    "eval.every": 0,
}
SHARDS = {"method": "sharded", "roster": ROSTER, "unlearning": {"shards": 3, "snapshot_every": 35}}
NAN = float("nan")


def at_the_point(observation):
    return observation[:, None]


def answers(run):
    saved = job_state(run)["target"]["supervisor"]["answers"]
    return {name: column.numpy() for name, column in saved.items()}


def gate_of(states, actions, ranges, radius=1.0, share=0.125):
    states, near = np.array(states, float), {"share": np.array(share), "ranges": np.array(ranges)}
    return Gate(states, np.float32(actions), np.eye(states.shape[1]), radius, near)


class Proposing(PolicyModule):
    """Proposes the entries of the observation that follow the first."""

    def forward(self, rows, step):
        return rows[:, 1:]


PROPOSING = SimpleNamespace(act=lambda rows, step=0: rows[..., 1:].copy(), module=Proposing)


def test_one_answer_must_be_near_in_both_state_and_action():
    gate = gate_of([[0], [1.5], [9]], [[-1, 0], [1, 40], [0, 0]], [2, 80])
    assert gate.allows(np.array([1.0]), [-0.75, 10])
    assert gate.allows(np.array([1.0]), [1, 30])
    assert not gate.allows(np.array([1.0]), [-0.74, 10])
    assert not gate.allows(np.array([1.0]), [-1, 40])  # Each entry is another answer's.
    assert not gate.allows(np.array([1.0]), [0, 20])  # Between two answers, as round an obstacle.
    assert not gate.allows(np.array([1.0]), [0, 0])  # It was taken, but far away.
    assert not gate.allows(np.array([NAN]), [0, 0])


def test_the_substitute_is_the_nearest_familiar_action_and_minus_one_is_no_ask():
    gate = gate_of([[0], [1.5]], [[-1, -1], [1, 40]], [2, 80])
    rows = np.float32([[1, -1, -1], [1, -0.5, 40], [1, 0.5, 0], [-1, 1, 40], [5, 1, 40]])
    rows = np.vstack([rows, np.float32([[1, NAN, 0], [1, np.inf, 0]])])[None]

    def screened(substitutes):
        return GatedPolicy(PROPOSING, [gate], substitutes).screen(rows[..., :1], rows[..., 1:])[0]

    assert is_ask(screened(False)).tolist() == [False, *[True] * 6]
    assert is_ask(screened(True)).tolist() == [*[False] * 4, *[True] * 3]
    assert screened(True)[:4].tolist() == [[-1, -1], [-0.75, 9], [0.75, 30], [-0.75, 9]]


@given(st.integers(0, 999), st.sampled_from([0, 0.01, 0.3]), st.sampled_from([0, 1e6]))
def test_rounding_never_widens_what_an_answer_vouches_for(seed, margin, offset):
    actions = np.random.default_rng(seed).normal(offset, 1, (9, 2)).astype(np.float32)
    low, high = action_box(actions, np.full(2, margin)).swapaxes(0, 1)
    for corner, outwards in ((low, -np.inf), (high, np.inf)):
        assert (np.abs(corner - actions.astype(float)) <= margin).all()
        assert (np.abs(np.nextafter(corner, outwards) - actions.astype(float)) > margin).all()


def test_the_units_of_an_action_do_not_matter():
    rng = np.random.default_rng(0)
    states, actions = rng.normal(0, 2, (2, 40, 1)), rng.uniform(-1, 1, (2, 40, 2))

    def screened(scale, offset):
        known, proposed = (actions * [1, scale] + [0, offset]).astype(np.float32)
        policy = GatedPolicy(PROPOSING, [gate_of(states[0], known, [2, 2 * scale], 0.2)], True)
        return (policy.screen(states[1:], proposed[None]) - [0, offset]) / [1, scale]

    plain = screened(1, 0)
    assert 0 < is_ask(plain).sum() < 20
    np.testing.assert_allclose(screened(1e4, 3e4), plain, atol=1e-5)


def test_the_tree_finds_every_near_answer_among_categories():
    rng = np.random.default_rng(0)
    points = np.column_stack([APART * rng.integers(3, size=900), rng.normal(size=(900, 2))])
    index = neighbours.Neighbours(points[:800])
    for point in points[750:]:
        (near,) = np.nonzero(cdist(point[None], points[:800])[0] <= 0.3)
        assert index.within(point, 0.3).tolist() == near.tolist()


@pytest.mark.parametrize("substitutes", [False, True])
@pytest.mark.parametrize("known", [0, 30])
def test_the_module_acts_and_asks_as_the_agent_does(substitutes, known):
    rng, box = np.random.default_rng(0), gym.spaces.Box
    rows = rng.uniform(-1, 1, (200, 3)).astype(np.float32)
    rows[0, 1] = NAN
    gate = gate_of(rng.uniform(-1, 1, (known, 3)), rng.uniform(-1, 1, (known, 2)), [2, 2], 0.5, 0.3)
    codecs = Codecs.from_spaces(box(-1, 1, (3,)), box(-1, 1, (2, 1)))
    agent = Agent(GatedPolicy(PROPOSING, [gate], substitutes), codecs)
    actions, asks = agent.module(torch.from_numpy(rows))
    assert 30 < asks.sum() < 170 or not known
    for row, action, ask in zip(rows, actions.numpy(), asks, strict=True):
        assert isinstance(agent.act_or_ask(row), str) == ask
        assert np.isnan(row).any() or np.array_equal(agent.act(row, guess=True), action)


@pytest.mark.parametrize("variant", ["right", "asking", "any action", "any state", "no gate"])
def test_random_steering_falls_only_without_the_right_gate(train, monkeypatch, variant):
    corners = NearActions._corners
    if variant == "any action":
        monkeypatch.setattr(NearActions, "allows", lambda *how: corners(*how[:3]).size > 0)
    if variant == "any state":
        monkeypatch.setattr(NearActions, "_corners", lambda *how: corners(*how[:2], 9))
    reckless = {
        "steps": 1200,
        "sac.warmup": 1190,
        "env.kwargs.dims": 1,
        "env.kwargs.half_width": 0.1,
    }
    gate = {"distance": "plain", "radius": 0.02, "enabled": variant != "no gate"}
    run = train(TRACK, reckless, {"gate": gate | {"substitute": variant != "asking"}})
    metrics = summary(run)["metrics"]
    assert metrics["safety/catastrophes"] == (variant not in ("right", "asking"))
    assert variant != "right" or metrics["mentor/queries"] < 20


@pytest.mark.parametrize("substitute", [False, True])
def test_replay_holds_the_mentors_action_or_one_near_an_answer(train, substitute):
    gate = {"distance": "plain", "radius": 0.05, "action_radius": 0.2, "substitute": substitute}
    run = train(TRACK, {"gate": gate, "steps": 19, "mentor.regret": True})
    told, rows = answers(run), replay(run)
    seen, taken = rows["observation"][:, 0].numpy(), rows["action"][:, 0].numpy()
    assert 0 < len(told["step"]) < 19
    mentor = Track(continuous=True).mentor
    assert np.array_equal(taken[told["step"]], list(map(mentor, seen[told["step"]])))
    is_near = (cdist(seen, told["observation"]) <= 0.05) & (cdist(taken, told["action"]) <= 0.4)
    assert (is_near & (told["step"] <= np.arange(19)[:, None])).any(1).all()
    steered = rows["next_observation"][:, 0, 1].numpy() - seen[:, 1]
    assert steered == pytest.approx(0.03 * taken[:, 0], abs=0.0101)
    assert "mentor/map" in events(run / "private" / "events")


def test_stops_and_other_seeds_change_no_bit(train, monkeypatch):
    monkeypatch.setattr(neighbours, "LEAST_RECENT", 4)
    settings = AIM, {"gate.distance": "scaled", "mentor": {"checks": 9, "regret": True}}
    alone, together = train(*settings), train(*settings, "seeds=[1,0]") / "seed_0"
    resumed = trl_unlearn.resume(train(*settings, callback=stop_at(50)))
    assert model_bytes(alone) == model_bytes(resumed) == model_bytes(together)
    assert curves(alone) == curves(resumed)


def test_each_shard_has_its_own_gate_and_forgets_exactly(train):
    run, never = train(AIM, SHARDS), train(AIM, SHARDS, {"exclude_users": [MARKED]})
    assert model_bytes(run) != model_bytes(never)
    receipt = trl_unlearn.forget(run, MARKED)
    assert model_bytes(run) == model_bytes(never)
    assert (receipt["guarantee"], receipt["cost"]["shards_rewound"]) == ("exact", 1)
    assert trl_unlearn.load(run).act_or_ask([9, 9]) == "ask"


def test_every_command_keeps_the_gate(train, tmp_path):
    run = train(AIM, "steps=20")
    agent, known = trl_unlearn.load(run), answers(run)["observation"][0]
    assert np.abs(agent.act(known)[:, 0] - known).max() <= 0.3 + 0.05 * 4
    with pytest.raises(UserError, match="must ask a mentor"):
        agent.act([9, 9])
    assert agent.act([9, 9], guess=True) in Aim().action_space
    rows = [{"obs_0": a, "obs_1": b} for a, b in (known.tolist(), (9, 9))]
    first, second = agent.act(known)[:, 0].tolist()
    predicted = trl_unlearn.predict(run, write_csv(tmp_path / "points.csv", rows))
    assert predicted == {"action_0": [first, "ask"], "action_1": [second, "ask"]}
    (played,) = trl_unlearn.eval(run, episodes=5)["runs"]
    assert 0 < played["query_rate"] < 1
    assert played["return"] > 0.75 * played["episode_length"]


@pytest.mark.parametrize(
    ("form", "substitute"), [("pt2", True), slow("onnx", True), slow("onnx", False)]
)
def test_an_export_keeps_the_gate(train, form, substitute):
    gate = {"gate": {"radius": 0.1, "action_radius": 0.2, "substitute": substitute}}
    run = train(AIM, gate)
    with pytest.raises(UserError, match="which its gate remembers"):
        trl_unlearn.export(run, format=form)
    exported = trl_unlearn.export(run, format=form, with_personal_data=True)
    same_answers(run, exported)
    card = (exported / "README.md").read_text()
    assert "the action is within 0.2 of each entry's range of one that the mentor took" in card
    assert ("gives way to the nearest familiar one" in card) == substitute


def test_a_run_and_a_person_can_be_the_mentor(train, monkeypatch):
    teacher = train({key: AIM[key] for key in AIM.keys() - {"mentor.id", "gate"}})
    told = answers(train(AIM, {"mentor": {"id": None, "run": teacher}}))
    act = trl_unlearn.load(teacher).act
    assert np.array_equal(told["action"], [act(each)[:, 0] for each in told["observation"]])

    monkeypatch.setattr("sys.stdin", io.StringIO("[-1, -1]\n[[2], [0.5]]\n"))
    typed = train(AIM, "mentor.id=terminal", "steps=2", "eval.every=0", "gate.radius=0")
    assert replay(typed)["action"][:, 0].tolist() == [[-1, -1], [2, 0.5]]
    monkeypatch.setattr("sys.stdin", io.StringIO("-1\n"))
    assert answers(train(TRACK, "mentor.id=terminal", "steps=1"))["action"].tolist() == [[-1]]


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        ([0, 2.5], "entry 1 is 2.5, and its bounds are -2.0 and 2.0"),
        ([0, NAN], "it is not finite"),
        ([0, 1e300], "it is not finite"),
        (0.5, r"its shape is \(\), not \(2, 1\)"),
        ([[0, 1]], r"its shape is \(1, 2\), not \(2, 1\)"),
        (None, "it is not an array of numbers"),
        (["0", "1"], "it is not an array of numbers"),
        ([0, [1]], "it is not an array of numbers"),
    ],
)
def test_an_answer_that_is_no_action_stops_the_run(train, answer, cause):
    with pytest.raises(RunError, match=f"at step 1, the mentor's answer.* in Box.*: {cause}"):
        train(AIM, "mentor.id=null", "eval.every=0", mentor=lambda _seen: answer)


def test_a_bound_that_float32_cannot_hold_is_still_an_action():
    for dtype in (np.float32, np.float64):
        codec = Codecs.from_spaces(Aim.observation_space, gym.spaces.Box(-0.7, 0.1, (2,), dtype))
        assert codec.actions.checked([-0.7, 0.1]) == pytest.approx([-0.7, 0.1])


def test_demonstrations_are_answers_and_can_be_forgotten(train, tmp_path):
    rows = [
        {"user_id": name, "obs_0": at, "obs_1": at, "action_0": at, "action_1": -1.5}
        for name, at in (("ann", -0.5), ("bob", 0.5))
    ]
    shown = {"mentor.demonstrations": write_csv(tmp_path / "shown.csv", rows), "steps": 9}
    run = train(AIM, shown)
    assert answers(run)["action"][:2].tolist() == [[-0.5, -1.5], [0.5, -1.5]]
    trl_unlearn.forget(run, "ann", retrain=True)
    assert model_bytes(run) == model_bytes(train(AIM, shown, {"exclude_users": ["ann"]}))
    lone = write_csv(tmp_path / "lone.csv", [{"obs_0": 0.5, "obs_1": 0.5, "action": -0.25}])
    assert answers(train(TRACK, {"mentor.demonstrations": lone}, "steps=1"))["action"][0] == -0.25


@pytest.mark.parametrize(
    ("row", "keys", "cause"),
    [
        (
            {"obs_0": 0, "obs_1": 0, "action_0": 3, "action_1": 0},
            {},
            "line 2.*'action_0': it is 3.0",
        ),
        ({"obs_0": 0, "obs_1": 0, "action": 1}, {}, "1 action columns, and an action has 2"),
    ],
)
def test_demonstrations_that_do_not_fit_are_refused(train, tmp_path, row, keys, cause):
    shown = write_csv(tmp_path / "shown.csv", [row])
    with pytest.raises(UserError, match=cause):
        train(AIM, {"mentor": keys | {"demonstrations": shown}})


def test_an_action_radius_needs_continuous_actions_with_bounds(train, monkeypatch):
    monkeypatch.setitem(ALGORITHMS, "sac", "toy_algorithm:Toy")  # SAC would refuse them first.
    with pytest.raises(UserError, match="actions have no finite bounds"):
        train(AIM, {"env.kwargs.reach": np.finfo(np.float32).max.item()})
    with pytest.raises(UserError, match=r"gate\.action_radius is for continuous actions"):
        train("ask_for_help_track", "gate.action_radius=0.2")
