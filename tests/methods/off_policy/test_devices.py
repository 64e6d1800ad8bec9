"""Networks and replay stay on the device. Meta tensors stand in for a GPU's."""

import numpy as np
import pyro
import pytest
import torch
from bayes_helpers import FIXED_GP, Frozen, gap, table_config
from forgetting_helpers import KINDS, MARKED, settings_of, traces
from gymnasium.spaces import Box, Dict, Discrete
from helpers import LEARNS, TINY, TINY_SAC, TINY_TRANSFER, job_state, stop_at, summary
from reward_helpers import FEATURE_CASES, SMALL, TEXTS, tiny_text
from torch.fx.experimental import _config as fx_config
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from toys import Fork, Perceptron, Quiz, Recurrent

import trl_unlearn
from trl_unlearn.agents.nn.features import Features
from trl_unlearn.core import seeding
from trl_unlearn.core.state import load_state
from trl_unlearn.data import replay
from trl_unlearn.rewards.backbone import Backbone
from trl_unlearn.training import devices

aten = torch.ops.aten
SHORT = {"steps": 30, "seeds": [0, 1], "eval.max_steps": 3}
MIXED = Quiz(Dict(camera=Box(0, 255, (8, 8, 3), "uint8"), mode=Discrete(3)))
DARC = {"transfer": {"mode": "darc", "pretrain": 15, "density_ratio.method": "known"}}
CASES = {
    "dqn": (["dqn", TINY, "network.dueling=true", "eval.keep_best=true"], {}),
    "rwt": (["rwt_dqn_grid", TINY_TRANSFER], {}),
    "pool": (["rwt_dqn_cartpole", TINY_TRANSFER, "transfer.mode=pool"], {}),
    "classifiers": (
        ["rwt_dqn_grid", TINY_TRANSFER, "transfer.density_ratio.method=classifier"],
        {},
    ),
    "darc": (["rwt_dqn_grid", TINY_TRANSFER, DARC], {}),
    "batched": (["rwt_dqn_grid", TINY_TRANSFER, "speed.batched=true", "env.kwargs.slip=0.1"], {}),
    "batched pole": (["rwt_dqn_cartpole", TINY_TRANSFER, "speed.batched=true"], {}),
    "batched track": ([TINY, "env.id=trl_unlearn/Track-v0", "speed.batched=true"], {}),
    "images": ([TINY], {"env": MIXED}),
    "boards": ([TINY, "network.cnn=nature", "num_envs=2"], {"env": MIXED}),
    "screens": ([TINY, "network.cnn=nature"], {"env": Quiz(Box(0, 255, (2, 36, 36), "uint8"))}),
    "own network": ([TINY], {"network": Perceptron}),
    "own recurrent network": ([TINY], {"network": Recurrent}),
    "sac": (
        [TINY_SAC, "transfer={mode: rwt, source.kwargs.offset: 0.5}", "network.layer_norm=true"],
        {},
    ),
    "sac with an encoder": ([TINY_SAC], {"network": Perceptron}),
}
BAYES_CASES = {
    "softmax": ("tier", {"batch_size": 16}, "eubo"),
    "gp": ("bought", {"model.kind": "gp", "kernel.inducing": 4}, "repair"),
    "subtraction": ("spent", FIXED_GP, "sites"),
    "flow": (
        "bought",
        {"model.posterior": "flow", "batch_size": 16, "network.hidden": [3]},
        "repair",
    ),
    "own network": (
        "bought",
        {"network.module": f"bayes_helpers:{Frozen.__name__}", "network.outputs": 3},
        "reverse_kl",
    ),
}


class OneDevice(TorchDispatchMode):
    """Refuses an operation on two devices, as CUDA does. What is copied off meta reads as zero."""

    def __init__(self):
        super().__init__()
        self.on_meta = set()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if operation.overloadpacket is aten.to:  # In inference mode it arrives whole.
            with self:
                return operation.decompose(*args, **kwargs)
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        devices = {tensor.device.type for tensor in tensors if tensor.dim() or tensor.is_meta}
        if operation is aten._local_scalar_dense.default and args[0].is_meta:
            return torch.zeros((), dtype=args[0].dtype).item()
        if operation is aten._to_copy.default and args[0].is_meta:
            if kwargs.get("device") == torch.device("cpu"):
                return torch.zeros(args[0].shape, dtype=kwargs.get("dtype") or args[0].dtype)
        elif operation is not aten.copy_.default:
            assert len(devices) < 2, f"{operation} mixes devices"
        if "meta" in devices:
            self.on_meta.add(operation.overloadpacket)
        return operation(*args, **kwargs)


@pytest.fixture
def on_meta(monkeypatch):
    monkeypatch.setattr(devices, "resolve_device", lambda _: torch.device("meta"))
    with OneDevice() as mode:
        yield mode


@pytest.mark.parametrize("case", CASES)
def test_no_tensor_is_left_on_the_cpu(train, on_meta, case):
    config, user_objects = CASES[case]
    run = trl_unlearn.resume(
        train(*config, SHORT, **user_objects, callback=stop_at(20)), **user_objects
    )
    assert (summary(run)["device"], summary(run)["finished"]) == ("meta", True)
    assert {aten.index_select, aten._fused_adamw_} <= on_meta.on_meta


def offline_on(env_id):
    keys = {"steps": 4, "env.id": env_id, "env.kwargs.max_episode_steps": 4, "eval.episodes": 1}
    return keys | {
        "data.generated_episodes": 6,
        "unlearning": {"shards": 2, "slices": 1, "snapshot_every": 2},
    }


@pytest.mark.parametrize("env_id", ["CartPole-v1", "Pendulum-v1"])
def test_no_tensor_of_iql_is_left_on_the_cpu(train, on_meta, env_id):
    assert summary(train("exact_logged", offline_on(env_id)))["device"] == "meta"
    assert aten._fused_adamw_ in on_meta.on_meta


@pytest.mark.gpu
@pytest.mark.parametrize("env_id", ["CartPole-v1", "Pendulum-v1"])
def test_iql_learns_on_cuda_what_it_does_on_the_cpu(train, env_id):
    runs = (
        train("exact_logged", offline_on(env_id), device)
        for device in ("device=cuda", "device=cpu")
    )
    on_cuda, on_cpu = (summary(run)["metrics"]["train/imitation_loss"] for run in runs)
    assert on_cuda == pytest.approx(on_cpu, rel=1e-3)


def test_no_tensor_of_a_pupil_is_left_on_the_cpu(train, on_meta):
    settings = {"steps": 40, "seeds": [0, 1], "gate.distance": "learned", "eval.max_steps": 3}
    run = trl_unlearn.resume(train("ask_for_help_track", settings, callback=stop_at(20)))
    assert (summary(run)["device"], summary(run)["finished"]) == ("meta", True)
    assert aten._fused_adamw_ in on_meta.on_meta


@pytest.mark.parametrize("kind", KINDS)
def test_no_tensor_of_a_deletion_is_left_on_the_cpu(train, tmp_path, on_meta, kind):
    run = train(settings_of(kind, tmp_path))
    assert trl_unlearn.forget(run, "ann")["forgotten"] == 1
    assert (summary(run)["device"], summary(run)["finished"]) == ("meta", True)
    assert on_meta.on_meta


@pytest.mark.parametrize("case", FEATURE_CASES)
def test_no_tensor_of_a_reward_model_is_left_on_the_cpu(train, on_meta, case):
    run = train(
        "reward_sparse", SMALL, *FEATURE_CASES[case], "batch_size=null", callback=stop_at(3)
    )
    assert summary(trl_unlearn.resume(run))["device"] == "meta"
    assert {aten.mm, aten.mv} & on_meta.on_meta


@pytest.mark.parametrize("tune", ["head", "lora", "full"])
def test_no_tensor_of_a_text_model_is_left_on_the_cpu(
    train, tiny_model, request, monkeypatch, tune
):
    config = tiny_text(tiny_model("bert"), tune) | {"batch_size": None, "steps": 1}
    monkeypatch.setattr(Backbone, "save", lambda _, folder: folder.mkdir())  # Meta has no bytes.
    mode = request.getfixturevalue("on_meta")
    assert summary(train("reward_text", config))["device"] == "meta"
    assert aten.embedding in mode.on_meta


@pytest.mark.parametrize("case", BAYES_CASES)
def test_no_tensor_of_a_bayesian_model_is_left_on_the_cpu(
    train, tmp_path, on_meta, monkeypatch, case
):
    target, more, method = BAYES_CASES[case]
    monkeypatch.setattr("trl_unlearn.bayes.tuning.LONG", (2, 0.1))
    monkeypatch.setattr("trl_unlearn.bayes.objectives.STEPS", 2)
    # Pyro's spline uses masks, and its checks read values.
    with fx_config.patch(meta_nonzero_assume_all_nonzero=True), pyro.validation_enabled(False):
        run = train(table_config(tmp_path, target), more, "steps=8", callback=stop_at(2))
        trl_unlearn.forget(trl_unlearn.resume(run), "p1", method=method)
    assert summary(run)["device"] == "meta"
    assert aten.linalg_cholesky_ex in on_meta.on_meta


def test_replay_left_on_the_cpu_would_be_noticed(train, on_meta, monkeypatch):
    empty = replay._empty
    monkeypatch.setattr(replay, "_empty", lambda *how: empty(*how[:2], torch.device("cpu")))
    monkeypatch.setattr(replay.Replay, "add", lambda self, _: setattr(self, "_written", 5))
    with pytest.raises(AssertionError, match="mixes devices"):
        train(TINY, SHORT)


def test_a_constant_left_on_the_cpu_would_be_noticed(train, on_meta, monkeypatch):
    monkeypatch.setattr(Features, "register_buffer", lambda *how: setattr(*how))
    with pytest.raises(AssertionError, match="mixes devices"):
        train("rwt_dqn_grid", TINY_TRANSFER, SHORT)


@pytest.mark.parametrize(("has_cuda", "expected"), [(True, "cuda"), (False, "cpu")])
def test_auto_takes_a_gpu_where_there_is_one(monkeypatch, has_cuda, expected):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: has_cuda)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: int(has_cuda))
    assert devices.resolve_device("auto").type == expected


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES)
def test_the_gpu_agrees_with_the_cpu_and_resumes_from_it(train, case):
    config, user_objects = CASES[case]
    same_data = {"lr": 1e-4, "transfer.correction.lr": 1e-4}
    same_data |= {} if TINY_SAC in config else {"exploration.end": 1}
    cpu = train(*config, SHORT, same_data, **user_objects)
    gpu = train(*config, SHORT, same_data, "device=cuda", **user_objects)
    moved = train(*config, SHORT, same_data, **user_objects, callback=stop_at(20))
    for run in (gpu, trl_unlearn.resume(moved, device="cuda", **user_objects)):
        assert summary(run)["device"] == "cuda"
        ours, theirs = (job_state(each / "seed_1")["learner"]["weights"] for each in (run, cpu))
        torch.testing.assert_close(ours, theirs, rtol=0, atol=2e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["sharded", "transfer", "logged"])
def test_a_deletion_on_the_gpu_equals_retraining_bit_for_bit(train, tmp_path, kind):
    settings = settings_of(kind, tmp_path) | {"device": "cuda"}
    run, fresh = train(settings), train(settings, {"exclude_users": [MARKED]})
    assert trl_unlearn.forget(run, MARKED)["equal_bits"]
    ours, theirs = (load_state(each / "model.safetensors")["shards"] for each in (run, fresh))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    assert not traces(run)


@pytest.mark.gpu
def test_a_noisy_learners_encoder_on_the_gpu_is_the_cpus(train, tmp_path):
    runs = [train(settings_of("noisy", tmp_path), {"device": each}) for each in ("cuda", "cpu")]
    ours, theirs = (load_state(run / "model.safetensors")["encoder"] for run in runs)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-3)
    assert trl_unlearn.forget(runs[0], MARKED)["forgotten"] == 1


@pytest.mark.gpu
def test_a_pupil_learns_on_the_gpu_and_loads_on_the_cpu(train):
    run = train("ask_for_help_track", "device=cuda", "steps=2500", "gate.distance=learned")
    assert summary(run)["metrics"]["mentor/query_rate"] < 0.2
    assert trl_unlearn.eval(run, episodes=2)["runs"][0]["catastrophes"] == 0


@pytest.mark.gpu
def test_rwt_learns_on_the_gpu_and_loads_on_either_device(train):
    settings = {"device": "cuda", "gamma": 1, "steps": 600, "transfer.correction.shrinkage": 0}
    run = train(LEARNS, settings, "transfer.mode=rwt", env=Fork((1, 0)), source=Fork((0, 3)))
    for device in ("cpu", "cuda"):
        assert trl_unlearn.load(run, device=device).q_values(0) == pytest.approx([1, 0], abs=0.1)


@pytest.mark.gpu
@pytest.mark.parametrize("case", [*FEATURE_CASES, "head", "lora", "full"])
def test_a_reward_model_on_the_gpu_agrees_with_the_cpu(train, tiny_model, monkeypatch, case):
    monkeypatch.setattr(seeding, "secret_generator", lambda: np.random.default_rng(0))
    if case in FEATURE_CASES:
        config, responses = ["reward_sparse", SMALL, *FEATURE_CASES[case]], np.eye(12)
    else:
        config, responses = ["reward_text", tiny_text(tiny_model("bert"), case)], TEXTS
    cpu, gpu = train(*config), train(*config, "device=auto")
    assert summary(gpu)["device"] == "cuda"
    for device in ("cpu", "cuda"):
        found = trl_unlearn.load(gpu, device=device).score(responses)
        assert found == pytest.approx(trl_unlearn.load(cpu).score(responses), abs=2e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("case", BAYES_CASES)
def test_a_bayesian_model_fits_and_forgets_on_the_gpu_as_on_the_cpu(train, tmp_path, case):
    target, more, method = BAYES_CASES[case]
    cpu, gpu = (
        train(table_config(tmp_path, target), more, {"device": each}) for each in ("cpu", "cuda")
    )
    for run in (cpu, gpu):
        trl_unlearn.forget(run, [f"p{at}" for at in range(5, 12)], method=method)
    assert summary(gpu)["device"] == "cuda"
    assert gap(cpu, gpu, device="cuda") < 1e-2
