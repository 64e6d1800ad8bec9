"""A member's passes give the same bits alone as among others, at the sizes that people train.

Exact deletion rests on it. The CPU picks its kernels by shape, so tiny layers would hide a fault.
"""

import copy
import itertools

import pytest
import torch

from trl_unlearn.agents.nn.ensemble import MemberCopies, gradient_of
from trl_unlearn.agents.nn.manual_backward import BackwardPass, make_vjp
from trl_unlearn.agents.nn.networks import perceptrons, usual_cnns
from trl_unlearn.agents.nn.optimiser import flatten_weights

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


class Awkward(torch.nn.Linear):
    """It has odd sizes and types, notes where they lie, and writes to its own tensors."""

    def __init__(self, offsets):
        super().__init__(3, 75)
        self.note = lambda each: offsets.add(each.data_ptr() % 64)
        self.calls = torch.nn.Buffer(torch.zeros(1, 16, dtype=torch.bfloat16))

    def forward(self, rows):
        for each in (self.weight, self.bias, self.calls):
            self.note(each)
        self.calls += 1
        self.weight.data.clamp_(-0.1, 0.1)
        return super().forward(rows)


@pytest.mark.parametrize("members", [1, 3])
def test_a_users_network_gets_its_own_tensors_each_on_a_cache_line(members):
    """Only some CPUs would round otherwise, so this looks at the cause."""
    offsets = set()
    online = MemberCopies([Awkward(offsets) for _ in range(members)], (3,))
    flatten_weights(online)
    for network in (online, copy.deepcopy(online).requires_grad_(False)):
        with torch.no_grad():
            network(torch.zeros(members, 1, 3))
        kept = network.member_weights(members - 1)
        assert kept["weight"].abs().max() == pytest.approx(0.1)
        assert kept["calls"].tolist() == [[1] * 16]
    assert offsets == {0}
