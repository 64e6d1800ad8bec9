"""Two processes under torchrun train the model that one does, given the same draws."""

import json
import socket

import numpy as np
import pytest
import torch
from helpers import TESTS, TINY, run_python, stop_at, summary
from reward_helpers import FEATURE_CASES, SMALL, tiny_text

import trl_unlearn
from trl_unlearn import UserError
from trl_unlearn.core import seeding
from trl_unlearn.core.state import load_state

BY_USER = ["reward_sparse", SMALL, *FEATURE_CASES["mlp by user"], "privacy.clip=0.01"]


def weights(run):
    return load_state(max(run.rglob("model.safetensors")))["weights"]


@pytest.mark.slow
def test_two_processes_against_one(train, tmp_path, tiny_model, monkeypatch):
    chosen, rejected = 1e3 * np.random.default_rng(0).normal(5, size=(2, 2000, 3))
    np.savez(votes := tmp_path / "votes.npz", chosen=chosen, rejected=rejected)
    cases = {
        "scaled": ["reward_sparse", SMALL, *FEATURE_CASES["dense"], f"data.path={votes}"],
        "lora": ["reward_text", tiny_text(tiny_model("bert"), "lora"), "privacy.unit=user"],
        "users": BY_USER,
        "empty batches": ["reward_sparse", SMALL, *FEATURE_CASES["dense"], "batch_size=1"],
        "resumed": [*BY_USER, "seeds=[3,4]"],
        "split users": BY_USER,
        "other clip": BY_USER,
    }
    (tmp_path / "cases.json").write_text(json.dumps(cases))
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))  # The loopback interface.
    launch = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    script = [TESTS / "torchrun_script.py", tmp_path / "cases.json"]
    done = run_python("-m", "torch.distributed.run", *launch, *script)
    assert "differ in their seeds, data or privacy" in done.stderr, done.stderr
    assert not (tmp_path / "other clip/model.safetensors").exists()

    monkeypatch.setattr(seeding, "secret_generator", lambda: np.random.default_rng(0))
    for name in ("scaled", "lora", "users", "empty batches", "resumed"):
        one = train(*cases[name], callback=stop_at(3) if name == "resumed" else None)
        trl_unlearn.resume(one)
        torch.testing.assert_close(weights(tmp_path / name), weights(one), rtol=0, atol=1e-5)
        assert summary(tmp_path / name)["privacy"] == summary(one)["privacy"]
    wrong, right = weights(tmp_path / "split users"), weights(tmp_path / "users")
    with pytest.raises(AssertionError, match="not close"):
        torch.testing.assert_close(wrong, right, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ([TINY], "a dqn run does not train under torchrun"),
        ([*BY_USER, "privacy.epsilon=null"], "only a reward model that trains by DP-SGD"),
        (BY_USER, "needs a script that torchrun has started"),
    ],
)
def test_what_cannot_be_shared_is_refused(train, config, message):
    with pytest.raises(UserError, match=message):
        train(*config, distributed=True)
