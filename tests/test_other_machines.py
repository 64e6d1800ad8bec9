"""What a GPU, several GPUs or Windows would need, as far as a CPU under Linux can show it."""

import os
import sys
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import pytest
import torch
from contract_helpers import SMALL
from forgetting_helpers import MARKED, settings_of
from helpers import TINY, TINY_SAC, model_bytes, run_python, same_weights, stop_at, summary
from reward_helpers import tiny_text
from toys import Recurrent

import trl_unlearn
from trl_unlearn.agents.dqn import DqnUpdate
from trl_unlearn.api.sweeping import executors
from trl_unlearn.api.sweeping.tasks import Task
from trl_unlearn.configs.loading import load_config
from trl_unlearn.core import files
from trl_unlearn.core.people import Forgotten
from trl_unlearn.core.precision import full_precision
from trl_unlearn.methods.lookup import training_context
from trl_unlearn.methods.off_policy.method import OffPolicyMethod
from trl_unlearn.methods.user_objects import UserObjects
from trl_unlearn.nn import PrivateGradients
from trl_unlearn.privacy import distributed
from trl_unlearn.training import devices

SHORT = {"steps": 2, "eval.every": 0, "device": "auto", "speed.workers": 0}


@pytest.fixture
def cpu_as_gpu(monkeypatch):
    monkeypatch.setattr(devices, "is_a_gpu", lambda _: True)
    monkeypatch.setattr(devices, "full_precision", lambda _: full_precision("cuda"))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "a GPU")


@pytest.mark.parametrize(
    ("config", "keys", "said"),
    [
        ("dqn", {}, "CPU, since an update is about 3 million"),
        ("dqn_cartpole", {}, "CPU"),
        ("dqn", {"seeds": list(range(64))}, "GPU, since"),
        ("dqn", {"speed.graphs": True}, "GPU, for speed.graphs"),
        ("dqn_pixels", {"env.id": "trl_unlearn/Catch-v0", "env.kwargs.screen": True}, "GPU"),
        ("sac", {"network.hidden": [256, 256], "batch_size": 256}, "GPU"),
    ],
)
def test_auto_takes_a_gpu_for_large_updates_and_says_why(cpu_as_gpu, config, keys, said):
    with ExitStack() as cleanup:
        configs = load_config(config, SHORT, keys).for_each_seed()
        context = training_context(configs, UserObjects(), Forgotten(), cleanup)
        assert f"Training on the {said}" in OffPolicyMethod().build(context).notice


@pytest.mark.parametrize("config", ["dqn", "ask_for_help_track"])
def test_a_small_agent_stays_on_the_cpu_and_a_run_on_its_device(train, monkeypatch, capsys, config):
    monkeypatch.setattr(devices, "resolve_device", lambda _: torch.device("cuda"))
    run = train(config, SMALL[config], "device=auto", callback=stop_at(20), progress=True)
    assert "Training on the CPU, since" in capsys.readouterr().err
    assert summary(trl_unlearn.resume(run, progress=True))["device"] == "cpu"
    assert "CPU, as this run has done so far" in capsys.readouterr().err


def kernels():
    cudnn = torch.backends.cudnn
    return cudnn.allow_tf32, cudnn.benchmark, torch.are_deterministic_algorithms_enabled()


def test_a_gpu_trains_each_shard_alone_with_kernels_that_repeat(
    train, tmp_path, cpu_as_gpu, monkeypatch
):
    seen, update = set(), DqnUpdate.__call__

    def noting(rule, target, sources):
        seen.add((len(target.action), *kernels()))
        return update(rule, target, sources)

    monkeypatch.setattr(DqnUpdate, "__call__", noting)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    settings = settings_of("sharded", tmp_path)
    run = trl_unlearn.resume(train(settings, callback=stop_at(1)))
    assert trl_unlearn.forget(run, MARKED)["equal_bits"]
    assert model_bytes(run) == model_bytes(train(settings, {"exclude_users": [MARKED]}))
    assert seen == {(1, False, False, True)}
    assert kernels() == (True, True, False)

    seen.clear()
    assert not trl_unlearn.forget(train(settings, "speed.batched=true"), MARKED)["equal_bits"]
    assert max(seen)[0] > 1


PRECISIONS = """
import torch
from trl_unlearn.core.precision import full_precision
cudnn, mkldnn = torch.backends.cudnn, torch.backends.mkldnn
kinds = mkldnn.matmul, mkldnn.conv, mkldnn.rnn, cudnn.conv, cudnn.rnn, torch.backends.cuda.matmul
read = lambda: [each.fp32_precision for each in kinds]

def check(device):
    before = read()
    with full_precision(device):
        assert not {"tf32", "bf16"} & set(read()[: 3 if device == "cpu" else 6]), read()
        assert device == "cpu" or set(read()) == {"ieee"}
        assert device == "cpu" or not (cudnn.allow_tf32 or torch.backends.cuda.matmul.allow_tf32)
    assert read() == before

for asked in ("none", "tf32"):  # What followed the general setting still does so afterwards.
    torch.backends.fp32_precision = asked
    check("cpu")
    torch.backends.fp32_precision = "ieee"
    assert read()[:3] == ["ieee"] * 3
torch.backends.fp32_precision = "tf32"
check("cuda")
torch.backends.fp32_precision = "none"
for asked in ("highest", "high", "medium"):
    torch.set_float32_matmul_precision(asked)
    for device in ("cpu", "cuda"):
        check(device)
        assert torch.get_float32_matmul_precision() == asked
"""


def test_lowered_precision_is_off_however_it_was_asked_for_and_is_then_put_back():
    done = run_python("-c", PRECISIONS)
    assert done.returncode == 0, done.stderr


@contextmanager
def in_float64():
    torch.set_default_dtype(torch.float64)
    try:
        yield
        assert torch.get_default_dtype() == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize(
    "setting",
    [
        in_float64,
        torch.inference_mode,
        partial(torch.autocast, "cpu"),
        partial(torch.device, "meta"),
    ],
    ids=["float64", "inference", "autocast", "device"],
)
def test_a_users_settings_of_torch_change_no_run_and_no_deletion(train, setting):
    keys = "sac", TINY_SAC, {"method": "sharded", "unlearning.shards": 2, "roster": [*"abcd"]}
    with setting():
        run = train(*keys, network=Recurrent)
        trl_unlearn.forget(run, "a")
        agent = trl_unlearn.load(run)
        assert {each.device.type for each in agent.module.buffers()} == {"cpu"}
    fresh = train(*keys, "exclude_users=[a]", network=Recurrent)
    assert model_bytes(run) == model_bytes(fresh)
    assert agent.act([0.8, -0.5]).tolist() == trl_unlearn.load(fresh).act([0.8, -0.5]).tolist()


def test_nor_does_a_module_that_sets_them_as_it_is_imported(train, tmp_path, monkeypatch):
    code = "import torch\nfrom toys import Recurrent\ntorch.set_default_dtype(torch.float64)\n"
    (tmp_path / "doubling.py").write_text(code)
    monkeypatch.syspath_prepend(tmp_path)
    run = train(TINY, "network.module=doubling:Recurrent")
    assert same_weights(run, train(TINY, network=Recurrent))


def test_nor_does_turning_the_cpus_convolutions_off(train, monkeypatch):
    seen = set()
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    train(TINY, callback=lambda _: seen.add(torch.backends.mkldnn.enabled))
    assert (seen, torch.backends.mkldnn.enabled) == ({True}, False)


@pytest.mark.parametrize("is_own_loop", [False, True])
def test_a_recurrent_layer_is_kept_off_cudnn(train, monkeypatch, is_own_loop):
    enabled, forward = set(), torch.nn.GRU.forward

    def noting(*given):
        if torch.is_grad_enabled():
            enabled.add(torch.backends.cudnn.enabled)
        return forward(*given)

    monkeypatch.setattr(torch.nn.GRU, "forward", noting)
    monkeypatch.setattr(torch.backends.cudnn, "is_acceptable", lambda _: True)
    if is_own_loop:
        keys = {"users": None, "epsilon": 1, "steps": 1, "pairs_per_pass": 1}
        PrivateGradients(Recurrent((4,), 1), *torch.ones(2, 3, 4), **keys).backward()
    else:
        train(TINY, network=Recurrent)
    assert enabled == {False}
    assert torch.backends.cudnn.enabled


@pytest.mark.parametrize(("gpus", "taken", "by_host"), [(1, 0, True), (2, 1, False)])
def test_processes_share_a_gpu_where_there_are_too_few(monkeypatch, gpus, taken, by_host):
    chosen = []
    monkeypatch.setenv("LOCAL_RANK", "1")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setattr(torch.cuda, "set_device", chosen.append)
    for name in ("is_torchelastic_launched", "is_initialized", "is_nccl_available"):
        monkeypatch.setattr(distributed.distributed, name, lambda: True)
    for name in ("get_rank", "get_world_size", "all_reduce"):
        monkeypatch.setattr(distributed.distributed, name, lambda *_: 1)
    assert distributed.ProcessGroup.join(torch.device("cuda")).by_host == by_host
    assert chosen == [taken]


def test_a_sweeps_workers_take_the_gpus_in_turn(monkeypatch):
    def note(*_, env, **__):
        monkeypatch.setenv(devices.WORKER, env[devices.WORKER])
        raise InterruptedError

    monkeypatch.setattr(executors.subprocess, "Popen", note)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    executor, taken = executors.LocalExecutor(), []
    for thread in (7, 8, 9, 8):
        with monkeypatch.context() as patch:
            patch.setattr(executors.threading, "get_ident", lambda own=thread: own)
            with pytest.raises(InterruptedError):
                executor.do(Task("resume", "", ""), 1, False)
        taken.append(devices.resolve_device("cuda").index)
    assert taken == [0, 1, 0, 1]
    assert devices.resolve_device("cuda:0").index == 0


@pytest.fixture
def as_on_windows(monkeypatch):
    """Refuses to replace a folder, or to replace or remove a file that is mapped."""
    if sys.platform != "linux":
        pytest.skip("reads /proc")
    refused, replace, unlink = [], os.replace, os.unlink

    def require_free(path):
        if (
            Path(path).is_dir()
            or f"{Path(path).resolve()}\n" in Path("/proc/self/maps").read_text()
        ):
            refused.append(Path(path))
            raise PermissionError(path)

    monkeypatch.setattr(os, "replace", lambda old, new: require_free(new) or replace(old, new))
    monkeypatch.setattr(os, "unlink", lambda at, **how: require_free(at) or unlink(at, **how))
    monkeypatch.setattr(files, "CAN_REPLACE_ANYTHING", False)
    return refused


@pytest.mark.parametrize("config", ["exact_logged", "dqn", "bayes_logistic", "reward_text"])
def test_windows_can_resume_forget_and_export(train, tiny_model, tmp_path, as_on_windows, config):
    more = tiny_text(tiny_model("bert")) if config == "reward_text" else {}
    run = trl_unlearn.resume(train(config, SMALL[config], more, callback=stop_at(1)))
    assert trl_unlearn.forget(run, "1", retrain=True)["forgotten"] == 1
    (tmp_path / "empty").mkdir()
    assert (trl_unlearn.export(run, out=tmp_path / "empty") / "README.md").exists()
    assert not as_on_windows


def test_windows_can_begin_a_sweep_and_would_refuse_a_mapped_log(
    train, tmp_path, as_on_windows, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(executors.LocalExecutor, "do", lambda *_: None)
    assert len(trl_unlearn.sweep("dqn", TINY, grid={"seed": [0, 1]})["runs"]) == 2
    run = train("exact_logged", SMALL["exact_logged"])
    monkeypatch.setattr(files, "CAN_REPLACE_ANYTHING", True)
    with pytest.raises((OSError, trl_unlearn.RunError, trl_unlearn.UserError)):
        trl_unlearn.forget(run, "1")
    assert as_on_windows[0].suffix == ".safetensors"
