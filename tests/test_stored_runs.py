"""Run folders that releases wrote. They must open in every later one: never regenerate them."""

import shutil

import pytest
from helpers import TESTS, curves, summary

import trl_unlearn


@pytest.fixture
def stored(tmp_path):
    return lambda name: shutil.copytree(TESTS / "stored_runs" / name, tmp_path / name)


def test_an_agent_of_format_1_acts_and_resumes(stored):
    run = stored("format_1_rwt_dqn")
    q_values = trl_unlearn.load(run / "seed_1").q_values([0.1, 0, -0.05, 0.2])
    assert q_values == pytest.approx([0.4310602843761444, 0.45599251985549927], rel=1e-4)
    assert len(trl_unlearn.eval(run, episodes=1)["runs"]) == 2

    before = curves(run / "seed_1")["train/base_loss"]
    assert summary(trl_unlearn.resume(run))["finished"]
    after = curves(run / "seed_1")["train/base_loss"]
    assert after[: len(before)] == before
    assert (before[-1][0], after[-1][0]) == (50, 120)
