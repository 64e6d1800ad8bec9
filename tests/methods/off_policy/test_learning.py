"""Tiny runs that must arrive at a known answer."""

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from helpers import LEARNS, job_state, model_bytes, stop_at, summary
from toys import Fork, Perceptron, Quiz, Treadmill

import trl_unlearn

PIXELS = Box(0, 255, (12, 10, 3), np.uint8)
OBSERVATIONS = {
    "box": Box(-1, 1, (3,)),
    "scalar": Box(-1, 1, ()),
    "matrix": Box(-1, 1, (2, 3), np.float64),
    "discrete": Discrete(300, start=-5),
    "multi-discrete": MultiDiscrete([[3, 4], [2, 5]], start=[[1, 0], [-1, 7]]),
    "multi-binary": MultiBinary(4),
    "tuple": Tuple([Discrete(3), Box(-1, 1, (2,))]),
    "nested dict": Dict(a=Tuple([Discrete(2), MultiBinary(2)]), b=Dict(c=Box(0, 1, (1,)))),
    "image": PIXELS,
    "channels first": Box(0, 1, (2, 9, 9)),
    "grey image": Box(0, 255, (8, 8), np.uint8),
    "stacked frames": Box(0, 255, (2, 8, 8, 3), np.uint8),
    "image and numbers": Dict(camera=PIXELS, speed=Box(-1, 1, (2,))),
}
ACTIONS = {
    "multi-discrete": MultiDiscrete([2, 3], start=[5, -1]),
    "multi-binary": MultiBinary(2),
    "dict": Dict(arm=Discrete(2, start=3), legs=Tuple([Discrete(2)])),
}


def assert_answers(run, quiz, **loading):
    agent = trl_unlearn.load(run, **loading)
    for seed in range(8):
        question, _ = quiz.reset(seed=seed)
        assert quiz.step(agent.act(question))[1] == 1


@pytest.mark.parametrize("name", OBSERVATIONS)
@pytest.mark.slow
def test_learns_from_each_kind_of_observation(train, name):
    quiz = Quiz(OBSERVATIONS[name])
    run = train(LEARNS, "lr=3e-3", env=quiz)
    assert_answers(run, quiz)
    has_cnn = any("encoders" in key for key in job_state(run)["learner"]["weights"])
    assert has_cnn == any(word in name for word in ("image", "channels", "frames"))


@pytest.mark.parametrize("name", ACTIONS)
def test_learns_each_kind_of_action(train, name):
    quiz = Quiz(Discrete(2), ACTIONS[name])
    assert_answers(train(LEARNS, env=quiz), quiz)


@pytest.mark.parametrize("dueling", [False, True])
def test_a_users_class_is_found_again_by_its_name(train, dueling):
    quiz, options = Quiz(PIXELS), {"network.dueling": dueling, "network.kwargs": {"width": 8}}
    assert_answers(train(LEARNS, "lr=1e-3", options, env=quiz, network=Perceptron), quiz)


def test_a_users_module_is_copied_and_must_be_passed_again(train):
    quiz, module = Quiz(Discrete(4)), Perceptron((4,), 2)
    before = module[1].weight.clone()
    run = train(LEARNS, env=quiz, network=module)
    assert module[1].weight.equal(before)
    assert_answers(run, quiz, network=Perceptron((4,), 2))
    with pytest.raises(trl_unlearn.UserError, match="`network=` again"):
        trl_unlearn.load(run)


@pytest.mark.parametrize(
    "options", [[], ["dqn.n_step=3"], ["dqn.double=true", "network.dueling=true"]], ids=str
)
def test_a_time_limit_is_not_an_ending(train, options):
    def value(terminates):
        env = Treadmill(terminates=terminates)
        run = train(LEARNS, "gamma=0.9", "steps=600", "dqn.loss=mse", options, env=env)
        return trl_unlearn.load(run).q_values([1.0]).mean()

    assert value(terminates=False) == pytest.approx(10, abs=0.1)
    assert value(terminates=True) < 5


def test_rwt_learns_the_targets_values_where_pooling_learns_a_blend(train):
    def first_values(mode):
        settings = {"gamma": 1, "steps": 600, "dqn.loss": "mse", "transfer.mode": mode}
        settings["transfer.correction.shrinkage"] = 0
        run = train(LEARNS, settings, env=Fork((1, 0)), source=Fork((0, 3)))
        return trl_unlearn.load(run).q_values(0), summary(run)["metrics"]

    values, metrics = first_values("rwt")
    assert values == pytest.approx([1, 0], abs=0.05)
    # The rewards differ by 0, 1 and 3, in rooms that have 1/2, 1/4 and 1/4 of the steps.
    assert metrics["train/correction_size"] == pytest.approx(2.5**0.5, abs=0.15)
    assert first_values("none")[0] == pytest.approx([1, 0], abs=0.05)
    assert first_values("pool")[0] == pytest.approx([0.5, 1.5], abs=0.3)


def test_the_best_evaluated_weights_are_the_model(train):
    reports = []
    settings = LEARNS | {"lr": 0.3, "eval": {"every": 20, "episodes": 2, "keep_best": True}}
    run = train(settings, "log.every=20", callback=reports.append)
    score, step = max((report.metrics["eval/return"], report.step) for report in reports)
    assert step < LEARNS["steps"], "this run should get worse, or it shows nothing"
    assert summary(run)["model_step"] == step
    assert summary(run)["metrics"]["eval/best_return"] == score

    stopped = train(settings, "eval.keep_best=false", "log.every=20", callback=stop_at(step))
    assert model_bytes(run) == model_bytes(stopped)
