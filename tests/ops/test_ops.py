import numpy as np
import pytest
import torch
from torch.testing import assert_close

from trl_unlearn.ops.bellman import double_q_value, dueling_q, n_step_return, td_target
from trl_unlearn.ops.losses import clipping_factor, regression
from trl_unlearn.ops.schedules import exploration_rate

tensor = torch.tensor


def test_td_target():
    assert td_target(tensor([1.0, 1]), tensor([0.5, 0]), tensor([4.0, 4])).tolist() == [3, 1]


def test_double_q_values_the_other_networks_choice():
    assert double_q_value(tensor([[0.0, 1]]), tensor([[9.0, 2]])).tolist() == [2]


def test_dueling_centres_the_advantages():
    assert dueling_q(tensor([[10.0, 1, 3]])).tolist() == [[9, 11]]


@pytest.mark.parametrize(
    ("terminated", "valid", "expected"),
    [
        ([0, 0, 0], [1, 1, 1], (1 + 1 + 1, 1 / 8)),
        ([0, 1, 0], [1, 1, 0], (1 + 1, 0)),
        ([0, 0, 1], [1, 1, 0], (1 + 1, 1 / 4)),
    ],
    ids=["whole window", "true ending", "time limit"],
)
def test_n_step_return(terminated, valid, expected):
    result = n_step_return(tensor([1.0, 2, 4]), tensor(terminated) > 0, tensor(valid) > 0, 0.5)
    assert tuple(map(float, result)) == expected


@pytest.mark.parametrize(("kind", "expected"), [("huber", [1.5, 0]), ("mse", [5.0, 0])])
def test_each_member_has_its_own_loss(kind, expected):
    assert (
        regression(tensor([[1.0, -3], [0, 0]]), torch.zeros(2, 2), kind)[0].mean(-1).tolist()
        == expected
    )


def test_clipping_only_shrinks():
    assert_close(clipping_factor(tensor([0.0, 5, 40]), 10), tensor([1, 1, 0.25]))


def test_exploration_is_random_in_the_warmup_and_then_falls_in_a_line():
    rates = exploration_rate(np.array([0, 9, 10, 50, 100, 500]), 0.6, 0.1, 100, warmup=10)
    assert rates == pytest.approx([1, 1, 0.55, 0.35, 0.1, 0.1])
