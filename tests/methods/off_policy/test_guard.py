"""A source has as much weight as it earns on target steps that no expert has learned from."""

import numpy as np
import pytest
from helpers import LEARNS, TINY_TRANSFER, curves, model_bytes, summary
from hypothesis import given
from hypothesis import strategies as st

import trl_unlearn
from trl_unlearn.agents.learner import QLearner
from trl_unlearn.ops.stacking import best_mix

# The correction is held at 0, so only the guard can overrule a source.
FORK = {"env.id": "ToyFork-v0", "gamma": 1, "transfer": {"ratio": 2, "guard": True}}
LEARNERS = {
    "dqn": [LEARNS, FORK, "transfer.correction.lr=1e-9"],
    "tabular": [{"method": "tabular", "steps": 300}, FORK, "transfer.correction.ridge=1e9"],
    "sharded": [
        LEARNS,
        FORK,
        "transfer.correction.lr=1e-9",
        "method=sharded",
        "steps=600",
        "unlearning.shards=2",
    ],
}
GOOD, NEGATED = {"kwargs": {"pay": [1, 0]}}, {"kwargs": {"pay": [-1, 0]}}


@given(st.integers(0, 1000), st.integers(2, 5))
def test_no_other_mix_errs_less(seed, experts):
    rng = np.random.default_rng(seed)
    errors = rng.normal(size=(20, experts)) @ rng.normal(size=(experts, experts))
    weights, others = best_mix(errors.T @ errors), rng.dirichlet(np.full(experts, 0.3), 200)
    assert (weights.sum(), weights.min() >= 0) == (pytest.approx(1), True)
    least = np.square(errors @ others.T).sum(0).min()
    assert np.square(errors @ weights).sum() <= least + 1e-5 * np.square(errors).sum()


@pytest.mark.parametrize("learner", LEARNERS)
def test_a_negated_source_does_harm_only_without_the_guard(train, learner):
    settings = [*LEARNERS[learner], {"transfer": {"mode": "rwt", "source": NEGATED}}]
    guarded, unguarded = train(*settings), train(*settings, "transfer.guard=false")
    assert trl_unlearn.load(guarded).q_values(0) == pytest.approx([1, 0], abs=0.1)
    assert summary(guarded)["metrics"]["transfer/weight/source_0"] < 0.05
    assert trl_unlearn.load(unguarded).act(0) == 1


@pytest.mark.parametrize("learner", ["dqn", "tabular"])
def test_of_two_sources_the_true_one_has_the_weight(train, learner):
    run = train(*LEARNERS[learner], {"transfer.sources": [NEGATED, GOOD]})
    found = {tag: points[-1][1] for tag, points in curves(run).items()}
    assert found["transfer/weight/source_0"] < 0.05
    assert found["transfer/weight/source_1"] > 0.3
    assert found["transfer/held_out_error/source_0"] > 5 * found["transfer/held_out_error/source_1"]


def test_the_guard_judges_by_steps_that_no_update_has_seen(train, monkeypatch):
    learned, judged = set(), []

    def spy(name, note):
        real = getattr(QLearner, name)

        def noting(learner, rows, *more):
            note({row.tobytes() for row in rows.observation[0].numpy()})
            return real(learner, rows, *more)

        monkeypatch.setattr(QLearner, name, noting)

    spy("update", learned.update)
    spy("errors", lambda rows: judged.append((len(rows), rows & learned)))
    train(TINY_TRANSFER, "transfer.source.id=CartPole-v1", "transfer.guard=true")
    assert sum(count for count, _ in judged) == 119
    assert not any(seen for _, seen in judged)


def test_a_guarded_seed_among_others_is_that_seed_alone(train):
    how = {"sources": [{"kwargs": {"slip": 0.5}}, {"kwargs": {"shift": 1}}], "pretrain": 20}
    settings = [
        "rwt_dqn_grid",
        TINY_TRANSFER,
        {"transfer": how | {"density_ratio.method": "classifier"}},
    ]
    together, alone = train(*settings, "seeds=[0,1,2]") / "seed_1", train(*settings, "seed=1")
    assert (model_bytes(together), curves(together)) == (model_bytes(alone), curves(alone))
