"""A member's passes give the same bits alone as among others, at the sizes that people train.

Exact deletion rests on it. The CPU picks its kernels by shape, so tiny layers would hide a fault.
"""

import itertools

import pytest
import torch

from trl_unlearn.agents.nn.ensemble import MemberCopies, gradient_of
from trl_unlearn.agents.nn.manual_backward import BackwardPass, make_vjp
from trl_unlearn.agents.nn.networks import perceptrons, usual_cnns

ROWS = 1, 2, 3, 8, 17, 64, 128


def differing(figures, build, sizes):
    """The names of those that differ for the middle one of three members."""
    rng = torch.Generator().manual_seed(0)
    drawn = [torch.randn(3, *size, generator=rng) for size in sizes]
    among = figures(build([0, 1, 2]), *drawn)
    alone = figures(build([1]), *(each[1:2].clone() for each in drawn))
    return [name for name in among if not torch.equal(among[name][1], alone[name][0])]


def both_ways(network, inputs, pull):
    with torch.no_grad():
        outputs, backward = make_vjp(network)(inputs)
        by_hand = {"outputs": outputs, "gradient": backward(pull)}
    plain = network(inputs)
    gradient = gradient_of(plain, network, pull)
    torch.testing.assert_close(by_hand["gradient"], gradient, rtol=1e-3, atol=1e-3)
    return by_hand | {"module": plain, "autograd": gradient}


def through_actions(network, inputs, pull):
    own = BackwardPass(network, inputs.shape[1], inputs.shape[1] // 2, 2)
    own.inputs[:], own.grad_outputs[:] = inputs, pull
    return {"outputs": own.forward(), "gradient": own.backward(), "actions": own.grad_actions}


@pytest.mark.parametrize("hidden", [[], [16], [64, 64], [128, 128], [256, 256]], ids=str)
def test_a_perceptron(hidden):
    found = {}
    for inputs, outputs, rows in itertools.product((3, 40), (1, 2, 18), ROWS):

        def build(seeds, widths=(inputs, *hidden, outputs)):
            return perceptrons(widths, seeds, "q")

        for figures, count in ((both_ways, rows), (through_actions, 2 * rows)):
            if names := differing(figures, build, [(count, inputs), (count, outputs)]):
                found[figures.__name__, inputs, outputs, count] = names
    assert not found


@pytest.mark.parametrize("shape", [(4, 10, 10), (1, 36, 36)], ids=str)
@pytest.mark.parametrize("rows", [1, 2, 32])
@pytest.mark.parametrize("hidden", [[], [128]], ids=str)
def test_a_cnn(shape, rows, hidden):
    def build(seeds):
        return usual_cnns([shape], [*hidden, 6], seeds, False)

    assert not differing(both_ways, build, [(rows, torch.Size(shape).numel()), (rows, 6)])


def test_each_member_of_a_users_network_gets_its_matrices_on_a_cache_line():
    """Only some CPUs would round otherwise, so this looks at the cause."""
    offsets, layers = [], [torch.nn.Linear(3, 75) for _ in range(3)]
    layers[0].register_forward_pre_hook(lambda own, _: offsets.append(own.weight.data_ptr() % 64))
    MemberCopies(layers, (3,))(torch.zeros(3, 1, 3))
    assert offsets == [0, 0, 0]
