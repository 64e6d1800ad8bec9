"""What is captured as a CUDA graph can be replayed. On the CPU, a tape of kernels stands in."""

import pytest
import torch
from helpers import TINY, TINY_SAC, TINY_TRANSFER, curves, job_state, model_bytes, replay, stop_at
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import trl_unlearn
from trl_unlearn.agents.learner import TargetNetwork
from trl_unlearn.core import graphs
from trl_unlearn.methods.off_policy import dqn, sac
from trl_unlearn.methods.rl import collectors

aten = torch.ops.aten
NEEDS_THE_HOST = {aten._local_scalar_dense, aten.item, aten.is_nonzero, aten.nonzero}
CASES = {
    "cartpole": ["dqn", TINY, "seeds=[0,1]"],
    "rwt": ["rwt_dqn_grid", TINY_TRANSFER, "env.kwargs.slip=0.3", "seeds=[1]"],
    "shifted": ["rwt_dqn_cartpole", TINY_TRANSFER, "transfer.mode=pool", "seeds=[1]"],
    "track": [TINY, "env.id=trl_unlearn/Track-v0", "eval.every=0", "seeds=[1]"],
    "own network": [TINY, "network.module=toys:Perceptron", "seeds=[1]"],
    "sac": [
        TINY_SAC,
        "transfer={mode: rwt, source.kwargs.offset: 0.5}",
        "steps=150",
        "seeds=[0,1]",
    ],
}


class Tape(TorchDispatchMode):
    """Like a graph, it replays the same kernels on the same memory, and none of the Python."""

    replays = 0

    def __init__(self):
        super().__init__()
        self.calls, self.has_just_run = [], True

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        assert operation.overloadpacket not in NEEDS_THE_HOST, operation
        result = operation(*args, **(kwargs or {}))
        self.calls.append((operation, args, kwargs or {}, result))
        return result

    @torch.inference_mode()
    def replay(self):
        calls, self.has_just_run = [] if self.has_just_run else self.calls, False
        Tape.replays += bool(calls)
        for operation, args, kwargs, kept in calls:
            results = tree_leaves(operation(*args, **kwargs))
            for old, new in zip(tree_leaves(kept), results, strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


@pytest.fixture
def taping(monkeypatch):
    def record(work, device):
        with Tape() as tape:
            return work(), tape.replay

    monkeypatch.setattr(graphs, "record", record)
    monkeypatch.setattr(Tape, "replays", 0)
    for module in (collectors, dqn, sac):
        monkeypatch.setattr(module, "uses_graphs", lambda speed, _: speed.graphs)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.slow
def test_replayed_kernels_give_the_same_run(train, taping, monkeypatch, case):
    run = train(*CASES[case], "speed.graphs=true", callback=stop_at(50))
    taped = trl_unlearn.resume(run) / "seed_1"
    assert Tape.replays > 15
    monkeypatch.setattr(graphs.Graphed, "__call__", lambda own, *how: own._function(*how))
    plain = train(*CASES[case], "speed.graphs=true") / "seed_1"
    assert (model_bytes(taped), curves(taped)) == (model_bytes(plain), curves(plain))
    torch.testing.assert_close(replay(taped), replay(train(*CASES[case]) / "seed_1"))


def test_a_tensor_that_is_replaced_would_be_noticed(train, taping, monkeypatch):
    def replace(own):
        for layer, online in zip(own._frozen.modules(), own._online.modules(), strict=True):
            for name, weight in online.named_parameters(recurse=False):
                setattr(layer, name, torch.nn.Parameter(weight.detach().clone(), False))

    expected = model_bytes(train(TINY))
    monkeypatch.setattr(TargetNetwork, "sync", replace)
    assert model_bytes(train(TINY)) == expected
    assert model_bytes(train(TINY, "speed.graphs=true")) != expected


def test_a_cpu_ignores_the_key(train):
    assert model_bytes(train(TINY, "speed.graphs=true")) == model_bytes(train(TINY))


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES)
def test_real_graphs_agree_with_the_cpu(train, case):
    config = [*CASES[case], {"lr": 1e-4, "transfer.correction.lr": 1e-4}]
    config += [] if case == "sac" else ["exploration.end=1"]
    cpu, gpu = train(*config), train(*config, "device=cuda", "speed.graphs=true")
    ours, theirs = (job_state(each / "seed_1")["learner"]["weights"] for each in (gpu, cpu))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=5e-4)
