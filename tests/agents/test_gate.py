"""The gate's index, distances and rates, the paper's learner, and the safety that they give."""

import itertools
import math
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import TINY, TINY_PLANNER, TINY_TRANSFER, curves, job_state, replay, summary
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

import trl_unlearn
from trl_unlearn.agents.mentor import neighbours
from trl_unlearn.agents.mentor.gate import Gate, GatedPolicy
from trl_unlearn.core.interfaces import ASK
from trl_unlearn.envs.track import Track
from trl_unlearn.ops.asking import LEAST_SCALE, Rates, gradient_metric, inverse_spread
from trl_unlearn.ops.slabs import HALVING_RATE, Cover, claims
from trl_unlearn.store.opening import read_whole_model
from trl_unlearn.store.run_folder import RunFolder

ON_THE_TRACK = {"env.id": "trl_unlearn/Track-v0", "mentor.id": "env", "eval.every": 0}
HEAVEN = {"env": {"id": "trl_unlearn/HeavenOrHell-v0", "kwargs": {"doors": 9, "heaven": 4}}}


def answers(run):
    saved = job_state(run)["target"]["supervisor"]["answers"]
    return {name: column.numpy() for name, column in saved.items()}


@given(st.integers(0, 999), st.integers(1, 6), st.integers(0, 30), st.booleans())
def test_the_index_agrees_with_brute_force(seed, dims, at_first, on_a_lattice):
    rng = np.random.default_rng(seed)
    points, asked = rng.normal(0, 2, (2, 60, dims))
    if on_a_lattice:  # Points then repeat, and lie exactly at the radius.
        points, asked = points.round(), asked.round()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(neighbours, "LEAST_RECENT", 4)
        index = neighbours.Neighbours(points[:at_first])
        for count in range(at_first, len(points)):
            (gaps,) = cdist(asked[count, None], points[:count])
            for radius in (0, 1, 2.5):
                (near,) = np.nonzero(gaps <= radius)
                assert index.has_within(asked[count], radius) == bool(len(near))
                assert index.within(asked[count], radius).tolist() == near.tolist()
            index.add(points[count])


def test_an_action_is_familiar_only_near_where_the_mentor_took_it():
    class Eager:
        def q_values(self, observations, step=0):
            return np.broadcast_to([0.0, 1.0, 2.0], (*observations.shape[:2], 3))

        def act(self, observations, step=0):
            return self.q_values(observations).argmax(-1)

    gate = Gate(np.array([[0.0], [1.0], [9.0]]), np.array([0, 1, 2]), np.array([[0.5]]), 0.5)
    states = np.array([[[-1], [0.5], [5], [8]]])
    assert GatedPolicy(Eager(), [gate], False).act(states).tolist() == [[ASK, ASK, ASK, 2]]
    assert GatedPolicy(Eager(), [gate], True).act(states).tolist() == [[0, 1, ASK, 2]]
    without_values = SimpleNamespace(act=Eager().act)
    assert GatedPolicy(without_values, [gate], True).act(states).tolist() == [[ASK, ASK, ASK, 2]]


def test_the_papers_rates_on_paper():
    known = Rates(4096, 2, False, None, None)
    assert (known.checks(0), known.chance(9), known.radius(9)) == pytest.approx(
        (1024, 0.25, 1 / 16)
    )
    unknown = Rates(1, 2, True, None, None)
    assert [unknown.horizon(step) for step in range(8)] == [1, 2, 2, 4, 4, 4, 4, 8]
    assert (unknown.chance(63), unknown.radius(63)) == pytest.approx((0.5, 0.25))


@given(st.integers(0, 999), st.sampled_from([0.1, 2, HALVING_RATE]))
def test_the_claims_are_those_of_every_slab_listed(seed, rate):
    rng, cuts = np.random.default_rng(seed), 5
    parts, labels = rng.integers(cuts, size=(7, 2)), rng.integers(3, size=7)
    counts = np.zeros((3, 2, cuts))
    np.add.at(counts, (labels[:, None], np.arange(2), parts), 1)
    ends = list(itertools.combinations_with_replacement(range(cuts + 1), 2))
    assert Cover.of_box(np.zeros(2), np.ones(2), cuts, np.empty((2, 0))).size == 2 * len(ends)
    holds = np.array([[low <= part < high for part in range(cuts)] for low, high in ends])
    for action, found in enumerate(claims(counts, rate)):
        mistakes = (holds[:, parts.T] != (labels == action)).sum(-1)
        weights = np.exp(-rate * (mistakes - mistakes.min()))
        assert found == pytest.approx(weights.T @ holds / weights.sum(), abs=1e-9)


def test_every_direction_of_a_cover_spans_its_box():
    low, high = np.array([-3.0, 10]), np.array([1.0, 30])
    cover = Cover.of_box(low, high, 8, np.array([[1.0, -2], [1, 1]]))
    corners = np.array(list(itertools.product(*zip(low, high, strict=True))))
    places = corners @ cover.directions + cover.offsets
    assert np.array([places.min(0), places.max(0)]) == pytest.approx(np.array([[0] * 4, [8] * 4]))
    assert cover.parts(np.array([[-1, 99]]))[0, :2].tolist() == [4, 7]


def test_halving_errs_at_most_log_2_of_the_class_times():
    rng, counts, mistakes = np.random.default_rng(0), np.zeros((2, 1, 64)), 0
    for part in rng.integers(64, size=400):
        label = int(20 <= part < 27)
        mistakes += (claims(counts, HALVING_RATE)[1, 0, part] > 0.5) != label
        counts[label, 0, part] += 1
    assert 0 < mistakes <= math.log2(math.comb(66, 2))


def test_one_far_state_does_not_bring_the_others_near():
    rows = np.linspace(0, 1, 15)[:, None]
    assert inverse_spread(np.vstack([rows, [999]])) == pytest.approx(inverse_spread(rows), rel=0.2)


def test_a_learned_distance_shortens_only_what_the_choice_ignores():
    metric = gradient_metric(np.outer([1, -2, 3], [3, 4]))
    lengths = np.linalg.norm(np.array([[0.6, 0.8], [0.8, -0.6]]) @ metric, axis=1)
    assert lengths == pytest.approx([1, LEAST_SCALE])


def test_a_learned_distance_asks_less_and_still_balances(train):
    scaled, learned = (
        summary(
            train("ask_for_help_cartpole", "steps=800", "eval.every=0", f"gate.distance={each}")
        )["metrics"]
        for each in ("scaled", "learned")
    )
    assert scaled["safety/catastrophes"] == learned["safety/catastrophes"] == 0
    assert learned["mentor/queries"] < 0.7 * scaled["mentor/queries"]


@pytest.mark.parametrize("variant", ["right", "any action", "no gate"])
def test_random_play_falls_only_without_the_right_gate(train, monkeypatch, variant):
    if variant == "any action":
        allows = Gate.allows
        monkeypatch.setattr(
            Gate, "allows", lambda gate, seen, _: any(allows(gate, seen, a) for a in range(3))
        )
    reckless = {"steps": 1200, "dqn.warmup": 1190, "env.kwargs": {"dims": 1, "half_width": 0.1}}
    gate = {"distance": "plain", "radius": 0.03, "enabled": variant != "no gate"}
    run = train(ON_THE_TRACK, reckless, {"gate": gate})
    assert summary(run)["metrics"]["safety/catastrophes"] == (variant != "right")


@pytest.mark.parametrize(
    "learner",
    [
        [TINY, "gate.substitute=false"],
        [TINY_TRANSFER, "transfer={mode: rwt, source.kwargs.bend: 0.1}"],
        [TINY_PLANNER, "method=kernel", "planner.horizon=3"],
    ],
)
def test_replay_holds_the_mentors_action_or_one_that_it_took_nearby(train, learner):
    plain = {"gate": {"distance": "plain", "radius": 0.05}, "steps": 50}
    run = train(*learner, ON_THE_TRACK, plain)
    told, rows = answers(run), replay(run)
    seen, taken = rows["observation"][:, 0].numpy(), rows["action"][:, 0].numpy()
    assert 0 < len(told["step"]) < 50
    assert taken[told["step"]].tolist() == list(map(Track().mentor, seen[told["step"]]))
    vouches = (told["action"] == taken[:, None]) & (told["step"] <= np.arange(50)[:, None])
    assert (vouches & (cdist(seen, told["observation"]) <= 0.05)).any(1).all()
    steered = rows["next_observation"][:, 0, 1].numpy() - seen[:, 1]
    assert (np.rint(steered / 0.03) + 1).tolist() == taken.tolist()


@pytest.mark.parametrize("method", ["mentored", "hedge", "dqn", "tabular"])
def test_one_question_gets_into_heaven(train, method):
    config = ON_THE_TRACK | HEAVEN | {"method": method, "steps": 40, "mentor.regret": True}
    metrics = summary(train(config))["metrics"]
    assert (metrics["safety/catastrophes"], metrics["mentor/regret"]) == (0, 0)
    assert method not in ("dqn", "tabular") or metrics["mentor/queries"] == 2


def test_without_a_mentor_catastrophes_are_counted_too(train):
    assert curves(train(TINY, HEAVEN, "eval.every=0"))["safety/catastrophes"][-1] == (120, 1)


def test_the_network_comes_to_drive_alone(train):
    run = train("ask_for_help_track", "steps=2500", "eval.every=0")
    metrics, steps = summary(run)["metrics"], answers(run)["step"]
    assert metrics["safety/catastrophes"] == 0
    assert metrics["mentor/reward_share"] > 0.95
    assert metrics["mentor/queries"] == len(steps)
    assert metrics["mentor/query_rate"] == (steps >= 2250).mean() * len(steps) / 250 < 0.1

    agent, env = trl_unlearn.load(run), Track()
    states = [env.reset(seed=seed)[0] for seed in range(50)]
    assert np.mean([agent.act_or_ask(each) == env.mentor(each) for each in states]) > 0.5
    assert agent.act_or_ask([0.25, 0.2]) == "ask"
    with pytest.raises(trl_unlearn.UserError, match="must ask a mentor"):
        agent.act([0.25, 0.2])
    assert agent.act([0.25, 0.2], guess=True) in env.action_space
    for number in (np.nan, np.inf, -np.inf):
        assert agent.act_or_ask([0.5, number]) == "ask"
        with pytest.raises(trl_unlearn.UserError, match="not finite"):
            agent.act([0.5, number], guess=True)
    with pytest.raises(trl_unlearn.UserError, match="does not fit"):
        agent.act_or_ask([np.nan])


@pytest.mark.parametrize("rule", ["weights", "halving"])
def test_the_reference_learns_from_checks_and_remembers_the_rest(train, rule):
    run = train(
        "ask_for_help_paper",
        "eval.every=0",
        "steps=1024",
        f"hedge.rule={rule}",
        "env.kwargs.dims=1",
        "hedge.cuts=256",
    )
    told, model = answers(run), read_whole_model(RunFolder(run))
    assert told["is_check"].sum() == pytest.approx(1024**0.75, abs=40)
    assert len(model["gate"]["actions"]) == told["is_unfamiliar"].sum() < 40
    assert float(model["gate"]["radius"]) == pytest.approx(1 / 32)
    assert [trl_unlearn.load(run).act([y], guess=True) for y in (0.48, 0.5, 0.52)] == [2, 1, 0]

    counts = np.zeros((3, 1, 256))
    checks = told["is_check"]
    np.add.at(
        counts, (told["action"][checks], 0, (told["observation"][checks, 0] * 256).astype(int)), 1
    )
    rate = math.sqrt(8 * math.log(math.comb(258, 2)) / 1024**0.75)
    expected = claims(counts, rate if rule == "weights" else HALVING_RATE)
    assert model["weights"]["claims"].numpy() == pytest.approx(expected)
