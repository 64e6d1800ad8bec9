"""A seed's result depends on its own seed and data, and on nothing else."""

import random

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from helpers import TINY, TINY_SAC, TINY_TRANSFER, curves, model_bytes, same_weights, summary
from toys import Perceptron, Quiz

from trl_unlearn.agents.nn import optimiser

IMAGES = Quiz(Box(0, 255, (9, 11, 3), np.uint8))
CASES = {
    "dqn": (["dqn", TINY, "network.dueling=true"], {}),
    "odd sizes": (["dqn", TINY, "network.hidden=[37,5]", "batch_size=13"], {}),
    "rwt": (["rwt_dqn_grid", TINY_TRANSFER, "transfer.correction.hidden=[5]"], {}),
    "pool": (["rwt_dqn_cartpole", TINY_TRANSFER, "transfer.mode=pool"], {}),
    "images": ([TINY], {"env": IMAGES}),
    "own network": ([TINY], {"network": Perceptron}),
}
ALWAYS_CLIP = "dqn.max_grad_norm=0.01"


@pytest.mark.parametrize("case", CASES)
def test_a_seed_among_others_equals_that_seed_alone(train, case):
    config, user_objects = CASES[case]
    together = train(*config, ALWAYS_CLIP, "seeds=[4,7,1]", **user_objects)
    alone = train(*config, ALWAYS_CLIP, "seed=7", **user_objects)
    assert model_bytes(together / "seed_7") == model_bytes(alone)
    assert model_bytes(together / "seed_4") != model_bytes(alone)
    assert curves(together / "seed_7").keys() == curves(alone).keys()


def test_so_does_a_seed_of_sac_whose_actions_show_any_rounding(train):
    keys = "sac", TINY_SAC, "network.hidden=[128,128]"
    together = train(*keys, "seeds=[4,7,1]")
    assert model_bytes(together / "seed_7") == model_bytes(train(*keys, "seed=7"))


def test_clipping_all_seeds_together_would_be_noticed(train, monkeypatch):
    each_alone = optimiser.clipping_factor
    monkeypatch.setattr(
        optimiser, "clipping_factor", lambda norm, most: each_alone(norm.norm().view(1), most)
    )
    together = train(TINY, ALWAYS_CLIP, "seeds=[4,7,1]")
    assert not same_weights(together / "seed_7", train(TINY, ALWAYS_CLIP, "seed=7"))


@pytest.mark.parametrize(
    "change", ["eval.every=0", "eval.every=9", "log.every=3", "checkpoint.every=0"]
)
def test_watching_a_run_does_not_change_it(train, change):
    config = ["rwt_dqn_cartpole", TINY_TRANSFER]
    assert same_weights(train(*config), train(*config, change))


def test_the_saved_config_repeats_the_run(train):
    run = train("rwt_dqn_grid", TINY_TRANSFER, "seeds=[2,3]")
    assert model_bytes(train(run / "seed_3" / "config.yaml")) == model_bytes(run / "seed_3")
    assert model_bytes(train(run / "config.yaml") / "seed_2") == model_bytes(run / "seed_2")


def test_the_summary_of_several_seeds_has_their_mean(train):
    run = train(TINY, "seeds=[0,1]")
    each = [summary(run / f"seed_{seed}")["metrics"]["train/loss"] for seed in (0, 1)]
    assert summary(run)["metrics"]["train/loss"] == pytest.approx(np.mean(each))


def test_the_callers_generators_and_threads_are_left_alone(train):
    def state():
        generators = (
            random.getstate(),
            np.random.get_state()[1].tolist(),
            torch.get_rng_state().tolist(),
        )
        return generators, torch.get_num_threads()

    before = state()
    train(TINY, "threads=2", network=Perceptron)
    assert state() == before
