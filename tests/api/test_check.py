import json

import pytest
from helpers import slow

import trl_unlearn
from trl_unlearn.agents.nn.optimiser import MemberAdam
from trl_unlearn.api import checking
from trl_unlearn.api.check_cases import CASES, Case
from trl_unlearn.configs.loading import load_config


def only(monkeypatch, *names, **more):
    monkeypatch.setattr(checking, "CASES", {name: CASES[name] for name in names} | more)


def test_there_is_a_valid_case_for_each_method_that_uses_a_device():
    methods = {load_config(case.config, case.settings).method for case in CASES.values()}
    bundled = {load_config(name).method for name in trl_unlearn.configs()}
    assert bundled - methods <= {"planner", "hedge", "tabular", "kernel"}


def test_it_prints_what_passed_and_goes_on_after_a_failure(command, monkeypatch, tmp_path):
    only(monkeypatch, "shards", broken=Case("dqn", {"env.id": "Nowhere-v0"}))
    status, out, _ = command("check", "--device", "cpu")
    assert status == 1
    assert [line.split()[:2] for line in out.splitlines()] == [
        ["passed", "shards"],
        ["FAILED", "broken"],
        ["passed", "secret"],
        ["Some", "FAILED"],
    ]
    assert "a deletion equals retraining" in out
    assert not any(tmp_path.iterdir())
    assert command("check", "--device", "gpu")[0] == 2


@pytest.mark.parametrize("name", ["DQN", slow("SAC"), slow("DQN on pixels")])
def test_a_wrong_gradient_on_the_device_is_noticed(monkeypatch, name):
    only(monkeypatch, name)
    train, step = checking.train, MemberAdam.unclipped_step

    def wrongly(*given, out):
        with monkeypatch.context() as patch:
            if out.name == "device":
                patch.setattr(
                    MemberAdam, "unclipped_step", lambda own, at: step(own, at.roll(1, 1))
                )
            return train(*given, out=out)

    monkeypatch.setattr(checking, "train", wrongly)
    assert trl_unlearn.check("cpu")["checks"][0]["outcome"] == "failed"


def test_a_deletion_that_changes_nothing_is_noticed(monkeypatch):
    only(monkeypatch, "shards")
    monkeypatch.setattr(checking, "forget", lambda *_: None)
    assert not trl_unlearn.check("cpu")["passed"]


@pytest.mark.parametrize(
    "device",
    [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)],
)
def test_every_case_passes(command, device):
    status, out, _ = command("check", "--device", device, "--json")
    assert {each["outcome"] for each in json.loads(out)["checks"]} == {"passed"}
    assert status == 0
