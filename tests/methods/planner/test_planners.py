"""Tabular RWT-Q and kernel OFU-RWT, against answers that can be worked out."""

import gymnasium as gym
import numpy as np
import pytest
import toys  # noqa: F401  It registers ToyFork-v0.
from helpers import TINY_PLANNER, curves, job_state, model_bytes, replay, stop_at, summary
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import trl_unlearn
from trl_unlearn import UserError
from trl_unlearn.agents.planning.bases import GaussianBasis
from trl_unlearn.core.state import as_arrays
from trl_unlearn.envs import RandomRewardGrid
from trl_unlearn.methods.planner.model import build_plan_spec
from trl_unlearn.ops.kernels import gaussian_kernel
from trl_unlearn.ops.ridge import CellDesign, DenseDesign, tally
from trl_unlearn.store.opening import read_whole_model
from trl_unlearn.store.run_folder import RunFolder

SMALL = {"size": 3, "dims": 2, "horizon": 3}
GRID = {
    "steps": 300,
    "gamma": 1,
    "env": {"id": "trl_unlearn/RandomRewardGrid-v0", "kwargs": SMALL},
    "planner": {"horizon": 3, "every": 100, "ridge": 1e-6},
    "exploration.end": 1,
    "eval": {"every": 300, "episodes": 1},
}
METHODS = {
    "tabular": {"method": "tabular"},
    "kernel": {"method": "kernel", "kernel.bandwidth": 0.3},
}


def labelled(rng, states, rows, actions=1):
    state, action = rng.integers(states, size=rows), rng.integers(actions, size=rows)
    label, weight = rng.normal(size=rows), rng.random(rows)
    return state, label, weight, tally(state, action, label, np.zeros(rows), state, weight, states)


@given(st.integers(0, 100))
def test_a_table_is_ridge_regression_on_one_hot_features(seed):
    *_, rows = labelled(np.random.default_rng(seed), 5, 12, actions=3)
    found = []
    for design in (CellDesign(np.arange(5), 5), DenseDesign(np.eye(5))):
        solve, inverse = design.solver(rows, 3, 0.3)
        found.append([design.predict(solve(rows.reward)), design.width(inverse, 0.3)])
    assert_allclose(*found)


def test_with_a_landmark_for_each_state_it_is_kernel_ridge_regression():
    rng, ridge = np.random.default_rng(0), 0.3
    states, anywhere = rng.normal(size=(12, 2)), rng.normal(size=(30, 2))
    state, label, weight, rows = labelled(rng, 12, 40)
    basis = GaussianBasis(0.5, landmarks=12, has_units=np.ones(2, bool))
    fitted = basis.fit(states)
    solve, inverse = basis.design(fitted, states).solver(rows, 1, ridge)
    design = basis.design(fitted, anywhere)

    seen, asked = (each / (0.5 * states.std(0)) for each in (states[state], anywhere))
    across = gaussian_kernel(asked, seen)
    smoother = across @ np.linalg.inv(gaussian_kernel(seen, seen) + np.diag(ridge / weight))
    assert_allclose(design.predict(solve(rows.reward))[:, 0], smoother @ label, atol=1e-8)
    variance = 1 - (smoother * across).sum(1)
    assert_allclose(design.width(inverse, ridge)[:, 0], np.sqrt(variance / ridge), atol=1e-6)


@pytest.mark.parametrize("method", METHODS)
def test_rwt_finds_the_targets_values_where_the_target_has_never_been(train, method):
    how = {"source.kwargs.shift": 1.0, "ratio": 16, "correction.ridge": 1e-6}
    grid, errors = RandomRewardGrid(**SMALL), {}
    for mode in ("rwt", "pool", "none"):
        agent = trl_unlearn.load(train(GRID, METHODS[method], {"transfer": how | {"mode": mode}}))
        values = np.array([agent.q_values(each) for each in grid.observations(0)])
        errors[mode] = np.abs(values - grid.optimal_q()).max()
    assert errors["rwt"] < 1e-3
    assert min(errors["pool"], errors["none"]) > 0.1


@pytest.mark.parametrize("kind", ["cells", "kernel"])
def test_a_freer_correction_learns_a_shift_without_structure(train, kind):
    source = {"kwargs": {"shift": 1.0, "shift_kind": "independent"}}
    correction = {"ridge": 1e-6, "bandwidth": [0.3, 0.3, 50]}
    settings = [
        GRID,
        "method=tabular",
        "steps=1500",
        {"transfer": {"source": source, "ratio": 2, "correction": correction}},
    ]
    scores = [
        summary(train(*settings, {"transfer.correction.kind": each}))["metrics"]["eval/optimality"]
        for each in (kind, "linear")
    ]
    assert scores[0] == pytest.approx(1, abs=0.01)
    assert scores[1] < 0.9


def test_the_bonus_has_a_part_for_each_stage_and_is_not_in_the_model(train):
    how = {"source.kwargs.pay": [0, 1], "ratio": 3, "correction": {"bonus": 5, "ridge": 2}}
    settings = {"method": "tabular", "env.id": "ToyFork-v0", "steps": 20, "transfer": how}
    run = train(settings, {"planner": {"every": 20, "bonus": 3, "ridge": 1, "horizon": 2}})
    model, plan = read_whole_model(RunFolder(run)), as_arrays(job_state(run)["learner"])
    spec = build_plan_spec(model)
    bonus = spec.bonus(spec.designs(plan["bases"], np.zeros((1, 1), np.uint8)), plan)

    def visits(role):
        rows = replay(run, role)
        return np.bincount(rows["action"][rows["observation"][..., 0] == 0], minlength=2)

    assert_allclose(bonus[0], 3 / np.sqrt(visits("source") + 1) + 5 / np.sqrt(visits("target") + 2))
    assert trl_unlearn.load(run).q_values(0).max() <= 1


def test_the_bonus_finds_a_reward_that_greed_does_not(train):
    settings = {"method": "tabular", "env.id": "trl_unlearn/RiverSwim-v0", "steps": 1000}
    settings |= {"exploration": {"start": 0, "end": 0}, "planner.horizon": 20}
    hopeful, greedy = (summary(train(settings, {"planner.bonus": b}))["metrics"] for b in (0.1, 0))
    assert hopeful["eval/optimality"] > 0.95 > 0.6 > greedy["eval/optimality"]
    assert hopeful["train/regret"] < greedy["train/regret"] / 2


def test_regret_is_the_best_return_less_the_one_received(train):
    run = train(GRID, "method=tabular")
    rows, best = replay(run), RandomRewardGrid(**SMALL).optimal_q().max(1).reshape(3, 3)
    first = rows["observation"][::3, 0].numpy()
    expected = best[first[:, 0], first[:, 1]].sum() - rows["reward"].sum().item()
    assert summary(run)["metrics"]["train/regret"] == pytest.approx(expected, abs=1e-3)


def test_the_exact_score_of_a_listed_task_is_what_its_episodes_pay(train):
    run = train(
        {"method": "tabular", "env.id": "FrozenLake-v1", "steps": 1500}, "planner.every=300"
    )
    env, rng = gym.make("FrozenLake-v1"), np.random.default_rng(0)
    actions, wins = [trl_unlearn.load(run).act(cell) for cell in range(16)], 0
    for _ in range(500):
        (cell, _), over = env.reset(seed=int(rng.integers(2**31))), False
        while not over:
            cell, paid, ended, cut, _ = env.step(actions[cell])
            wins, over = wins + paid, ended or cut
    random, best = 0.0139, 0.7442  # The chances of reaching the goal within 100 steps.
    expected = (wins / 500 - random) / (best - random)
    assert summary(run)["metrics"]["eval/optimality"] == pytest.approx(expected, abs=0.08)


@pytest.mark.parametrize("name", ["rwt_tabular_grid", "rwt_kernel_grid"])
def test_a_seed_among_others_is_that_seed_alone(train, name):
    settings = [name, TINY_PLANNER, "transfer.density_ratio.method=classifier"]
    together, alone = train(*settings, "seeds=[0,1]") / "seed_1", train(*settings, "seed=1")
    assert (model_bytes(together), curves(together)) == (model_bytes(alone), curves(alone))


def test_a_run_that_stopped_before_its_first_plan_loads_and_goes_on(train):
    settings = ["rwt_kernel_grid", TINY_PLANNER]
    run = train(*settings, callback=stop_at(10))
    assert trl_unlearn.load(run).act([0, 0, 0, 0]) == 0
    assert model_bytes(trl_unlearn.resume(run)) == model_bytes(train(*settings))


def test_a_kernel_balances_the_pole_on_continuous_states(train):
    settings = {"method": "kernel", "steps": 1000, "planner.every": 100, "kernel.landmarks": 64}
    assert trl_unlearn.eval(train(settings, "eval.every=0"), episodes=5)["return"] > 80


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"method": "tabular"}, "a table needs discrete observations"),
        ({"method": "kernel", "kernel.bandwidth": [1, 2]}, "has 2 entries, and an observation 4"),
        ({"method": "kernel", "steps": 10**11}, "a plan"),
        ({"method": "kernel", "transfer.mode": "darc"}, "transfer.mode"),
    ],
)
def test_what_a_planner_cannot_do_is_refused(train, tmp_path, settings, cause):
    with pytest.raises(UserError, match=cause):
        train(settings)
    assert not list(tmp_path.iterdir())
