import functools
import json
import re
import runpy
import shutil
import sys
import zipfile

import numpy as np
import pytest
import torch
from bayes_helpers import HER_TOWN, MARKED, Frozen, people, table_config, traces
from export_helpers import all_bytes, program_in, same_answers
from gymnasium import spaces
from helpers import ROOT, TESTS, TINY, TINY_PLANNER, TINY_TRANSFER, run_python
from markdown_it import MarkdownIt
from reward_helpers import DENSE, SMALL
from torch import nn
from toys import Perceptron, Quiz

import trl_unlearn
from trl_unlearn import RunError, UserError
from trl_unlearn.exporting.programs import pickled_members

# tests/test_cards.py has what happens without this choice.
export = functools.partial(trl_unlearn.export, with_personal_data=True)

BRIEF = {"steps": 30, "eval.every": 0}
TRACK = {"device": "cpu", "steps": 150, "eval.every": 0}
ODD_KEY = "a `key` <b>\n```"
NESTED = spaces.Dict(
    {
        "picture": spaces.Box(0, 255, (9, 7, 3), np.uint8),
        ODD_KEY: spaces.Tuple([spaces.Discrete(4, start=-2), spaces.Box(-1, 1, ())]),
        "dials": spaces.MultiDiscrete([2, 3], start=[5, 1]),
    }
)
NESTED_ACTIONS = spaces.Dict({"to": spaces.Discrete(3, start=7), "on": spaces.MultiBinary(2)})


def stored(name, tmp_path):
    return shutil.copytree(TESTS / "stored_runs" / f"format_1_{name}", tmp_path / name)


def card(exported):
    return (exported / "README.md").read_text()


def example_in(exported):
    tokens = MarkdownIt().parse(card(exported))
    (block,) = (token.content for token in tokens if token.type == "fence")
    return block


@pytest.fixture(scope="module")
def nested(tmp_path_factory):
    out = tmp_path_factory.mktemp("nested") / "run"
    settings = TINY, BRIEF, "network.dueling=true"
    return trl_unlearn.train("dqn", *settings, env=Quiz(NESTED, NESTED_ACTIONS), out=out)


@pytest.fixture(scope="module")
def gated(tmp_path_factory):
    out = tmp_path_factory.mktemp("gated") / "run"
    settings = {"env.id": "trl_unlearn/Track-v0", "mentor.id": "env", "gate.radius": 0.3}
    return trl_unlearn.train("dqn", TINY, TRACK, settings, out=out)


@pytest.mark.parametrize(
    ("name", "says"),
    [
        ("logged", "Deletions so far: 1, all exact"),
        ("noisy", "`step`, int64 `[n]`"),
        ("reward_sparse", "each **pair**, with **ε = 0.7445** and **δ = 1e-05**"),
        ("bayes_flow", "inducing points"),
        ("bayes_no_rows", "of which **1 approximate**"),
    ],
)
def test_a_stored_run_of_each_kind(tmp_path, name, says):
    run = stored(name, tmp_path)
    shutil.rmtree(run / "private")
    same_answers(run, exported := export(run))
    assert says in card(exported)
    assert "Later deletions do not reach this export" in card(exported)
    for path in (tmp_path, ROOT, sys.prefix):
        assert str(path).encode() not in all_bytes(exported)


@pytest.mark.parametrize(
    ("config", "settings", "says"),
    [
        ("rwt_dqn_grid", [TINY_TRANSFER, BRIEF, "transfer.guard=true"], "no training rows"),
        ("rwt_tabular_grid", [TINY_PLANNER, BRIEF], "by which its table is keyed"),
        ("rwt_kernel_grid", [TINY_PLANNER, BRIEF, "transfer.guard=true"], "landmarks"),
        ("ask_for_help_paper", [TRACK], "which its gate remembers"),
        ("reward_sparse", [SMALL, DENSE, "network.hidden=[5]"], "In plain words"),
    ],
)
def test_other_learners(train, config, settings, says):
    run = train(config, *settings)
    same_answers(run, exported := export(run))
    assert says in card(exported)


def test_cards_and_programs_work_without_this_package(nested, gated, tmp_path):
    folders = [export(run, out=tmp_path / run.parent.name) for run in (nested, gated)]
    for run, exported in zip((nested, gated), folders, strict=True):
        same_answers(run, exported)
        assert "<b>" not in MarkdownIt().render(card(exported))
    script = "import os, sys\nsys.modules['trl_unlearn'] = None\n"
    for exported in folders:
        script += f"os.chdir({str(exported)!r})\n{example_in(exported)}\n"
    script += (
        "seen = torch.rand(300, 2, dtype=torch.float64)\n"
        "print([each.tolist() for each in (seen, *policy(seen))])"
    )
    result = run_python("-c", script)
    assert result.returncode == 0, result.stderr
    seen, actions, asks = json.loads(result.stdout.lower())
    agent = trl_unlearn.load(gated)
    assert actions == [agent.act(each, guess=True) for each in seen]
    assert asks == [agent.act_or_ask(each) == "ask" for each in seen]
    assert 0 < sum(asks) < len(asks)

    policy = program_in(folders[1])
    assert [len(each) for each in policy(np.zeros((0, 2)))] == [0, 0]
    with pytest.raises(Exception, match="shape"):
        policy(np.zeros((4, 3)))


def test_onnx(nested, gated, tmp_path, monkeypatch):
    for run in (nested, gated):
        exported = export(run, out=tmp_path / run.parent.name, format="onnx")
        same_answers(run, exported)
        assert str(ROOT).encode() not in all_bytes(exported)
    (script := tmp_path / "example.py").write_text(example_in(exported))
    monkeypatch.chdir(exported)
    assert runpy.run_path(script)["ask"].dtype == bool


class Branches(nn.Linear):
    def __init__(self, input_shape, outputs):
        super().__init__(input_shape[0], outputs)

    def forward(self, rows):
        return super().forward(rows if rows.sum() > 0 else -rows)


def test_own_networks(train, tmp_path):
    def network(shape, outputs):
        return Perceptron(shape, outputs)

    run = train("dqn", TINY, BRIEF, env=Quiz(spaces.Discrete(5, start=3)), network=network)
    with pytest.raises(UserError, match="`network=` again"):
        export(run)
    same_answers(run, export(run, network=network), network=network)

    run = train("dqn", TINY, BRIEF, "env.id=CartPole-v1", network=Branches)
    with pytest.raises(UserError, match="must not branch") as refused:
        export(run, out=tmp_path / "new" / "export")
    assert "\n" not in str(refused.value)
    assert not list((tmp_path / "new").iterdir())


@pytest.mark.parametrize(
    ("target", "settings"),
    [
        ("spent", {"model.kind": "gp", "kernel.name": "matern52", "kernel.inducing": 6}),
        ("bought", {"model.kind": "gp", "kernel.name": "matern32", "kernel.inducing": 6}),
        ("bought", {"network": {"module": f"bayes_helpers:{Frozen.__name__}", "outputs": 3}}),
    ],
)
def test_bayesian_models_on_raw_cells(train, tmp_path, brief_tuning, target, settings):
    rows = people()
    rows[0]["a"] = rows[1]["town"] = rows[2]["town"] = rows[3]["town"] = ""
    run = train(table_config(tmp_path, target, ("a", "town", "income"), rows), settings)
    same_answers(run, exported := export(run))
    assert "the categories of the columns `town`" in card(exported)
    unknown = program_in(exported)(np.array([[0.5, 5e4, -1]]))
    wanted = trl_unlearn.load(run).predict([[0.5, 5e4, "Oz"]], return_std=True)
    np.testing.assert_allclose(unknown, wanted, rtol=1e-5)


def test_free_text_needs_the_package_and_a_forgotten_person_is_gone(train, tmp_path):
    rows = [row | {"<i>note": f"note {at} of {row['tier']}"} for at, row in enumerate(people())]
    config = table_config(tmp_path, features=("a", "town", "<i>note"), rows=rows)
    run = train(config, {"exclude_users": ["p17"], "seeds": [3]})
    assert traces(export(run, out=tmp_path / "before")) == {HER_TOWN}
    trl_unlearn.forget(run, [MARKED])
    same_answers(run, exported := export(run))
    assert not traces(exported)
    assert not re.search(rb"p17|people\.csv", all_bytes(exported))
    assert "needs `trl_unlearn`" in card(exported)
    assert "Deletions so far: 1" in card(exported)
    assert "<i>" not in MarkdownIt().render(card(exported))
    with pytest.raises(UserError, match="no ONNX form"):
        export(run, out=tmp_path / "onnx", format="onnx")


def test_a_model_whose_parent_has_forgotten_someone_says_so(train, tmp_path, caplog):
    votes = train("reward_sparse", SMALL, DENSE, {"data.generate": {"features": 4, "nonzero": 2}})
    agent = train("dqn", TINY, BRIEF, {"env.id": "CartPole-v1", "reward.run": str(votes)})
    fresh = card(export(agent, out=tmp_path / "fresh"))
    assert "built from other runs (`reward.run`)" in fresh
    assert "out of date" not in fresh + caplog.text

    trl_unlearn.forget(votes, ["0"], retrain=True)
    assert "fitted 2 times" in card(export(votes))
    stale = export(agent, out=tmp_path / "stale")
    assert "is out of date" in card(stale)
    assert "is out of date" in caplog.text
    assert str(tmp_path).encode() not in all_bytes(stale)
    shutil.rmtree(votes)
    assert "may be out of date" in card(export(agent))


def test_a_pickle_in_an_archive_is_found(tmp_path):
    program = torch.export.export(nn.Linear(1, 1), (torch.zeros(2, 1),))
    torch.export.save(program, path := tmp_path / "plain.pt2")
    (member,) = pickled_members(path)
    with zipfile.ZipFile(path) as archive:
        assert b"data.pkl" in archive.read(member)


def test_the_command_and_its_refusals(command, tmp_path, monkeypatch):
    run = stored("rwt_dqn", tmp_path)
    assert "name one, such as" in command("export", run)[2]
    assert "pt2, onnx or adapter" in command("export", run / "seed_0", "--format", "zip")[2]
    status, out, _ = command("export", run / "seed_0", "--out", "shipped", "--json")
    assert (status, json.loads(out)) == (0, {"folder": "shipped"})
    assert {path.name for path in (tmp_path / "shipped").iterdir()} == {
        "README.md",
        "policy.pt2",
        "export.json",
        "checksums.json",
    }
    assert "not an empty folder" in command("export", run / "seed_0", "--out", "shipped")[2]
    with pytest.raises(RunError, match="cannot write"):
        export(run / "seed_0", out="shipped/README.md/inside")

    monkeypatch.delitem(sys.modules, "trl_unlearn.exporting.onnx_files", raising=False)
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    status, _, error = command("export", run / "seed_0", "--format", "onnx")
    assert status == 2
    assert "pip install 'trl_unlearn[onnx]'" in error


def test_a_seed_is_exported_outside_the_run_and_an_agent_tells_of_its_votes(tmp_path):
    run = stored("rwt_dqn", tmp_path)
    assert export(run / "seed_0") == tmp_path / "rwt_dqn-seed_0-export"
    chain = stored("chain", tmp_path)
    assert "deletions replaced, the total is **ε = 4**" in card(export(chain / "agent"))
    account = json.loads((export(chain / "reward") / "privacy.json").read_text())
    assert account["refits"]["total_epsilon"] == 4
