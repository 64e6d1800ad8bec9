"""What a model card says, and what an export holds of people."""

import datetime
import json
import math
import re
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from bayes_helpers import people, table_config
from export_helpers import all_bytes, same_answers
from gymnasium import spaces
from helpers import TESTS, TINY, summary
from markdown_it import MarkdownIt
from reward_helpers import DENSE, SMALL

import trl_unlearn
from trl_unlearn import UserError, export
from trl_unlearn.agents.mentor.gate import Gate, GatedPolicy
from trl_unlearn.core.codecs import Codecs
from trl_unlearn.core.guarantees import Guarantee, best_guess, budget, in_plain_words
from trl_unlearn.core.policy_module import PolicyModule
from trl_unlearn.core.spaces import describe
from trl_unlearn.exporting.facts import describe_metrics
from trl_unlearn.exporting.markdown import escaped
from trl_unlearn.exporting.programs import traced
from trl_unlearn.methods.lookup import method_of
from trl_unlearn.methods.rl import programs
from trl_unlearn.store.opening import open_run, read_whole_model

HOSTILE = "<b>*x*</b> [a](http://b.example) ![c](d) www.e.example &lt; `f` _g_ ~~h~~\n# i"


def card(exported):
    return (exported / "README.md").read_text()


def stored(name, tmp_path):
    return shutil.copytree(TESTS / "stored_runs" / f"format_1_{name}", tmp_path / name)


def guarantee(epsilon, unit="user", **more):
    return Guarantee(
        unit=unit, epsilon=epsilon, delta=1e-5, total_epsilon=epsilon, total_delta=1e-5, **more
    )


@pytest.mark.parametrize("name", ["gated_dqn", "hedge", "kernel", "mentored", "tabular"])
def test_peoples_rows_are_exported_only_by_choice(command, tmp_path, name):
    status, _, error = command("export", run := stored(name, tmp_path))
    assert (status, "--with-personal-data" in error) == (2, True)
    assert not [*tmp_path.glob("*-export*"), *run.glob("private/exports/*.json")]
    if name == "gated_dqn":
        assert command("export", run, "--with-personal-data")[0] == 0
        text = card(exported := tmp_path / f"{name}-export")
        assert "**These files hold personal data." in text.partition("##")[0]
        assert "which its gate remembers" in text
        assert json.loads((exported / "export.json").read_text())["has_personal_data"]


def test_an_export_names_no_person_and_no_file(train, tmp_path):
    named = {"roster": ["ZQann", "ZQbob", "ZQcy"], "exclude_users": ["ZQcy"], "eval.every": 0}
    assert b"ZQ" not in all_bytes(export(train(TINY, {"env.id": "toys:Clinic"}, named)))

    header = "user_id,obs_0,action,reward,next_obs_0,terminated\n"
    for file in "ab":
        rows = (f"ZQ{file}{at},0.{at}71,{at % 2},1,0,true\n" for at in range(8))
        (tmp_path / f"ZQ{file}.csv").write_text(header + "".join(rows))
    small = "steps=20", "batch_size=4", "network.hidden=[4]", "unlearning.shards=2"
    run = train("exact_dqn_logged", *small, {"data.path": str(tmp_path / "ZQa.csv")})
    trl_unlearn.add(run, tmp_path / "ZQb.csv")
    assert not re.search(rb"ZQ[ab]", all_bytes(exported := export(run)))
    assert "logged episodes, read from a file.\n\n- Trained on: 16 steps, 16 users." in card(
        exported
    )


def test_a_file_in_a_networks_arguments_is_not_exported_unasked(train, tmp_path):
    rows = [row | {"note": f"note {at} of {row['tier']}"} for at, row in enumerate(people())]
    folder, config = open_run(train(table_config(tmp_path, features=("a", "note"), rows=rows)))
    for kwargs, count in (({"width": "wide"}, 0), ({"parts": [{"file": "/data/ann.pt"}]}, 1)):
        network = config.network.model_copy(update={"kwargs": kwargs})
        changed = config.model_copy(update={"network": network})
        held = method_of(config).describe(changed, read_whole_model(folder)).personal
        assert held.count("the name of a file, in network.kwargs") == count


@pytest.mark.parametrize("substitutes", [False, True])
def test_an_exported_gate_asks_at_what_is_not_finite(substitutes):
    class Lookup(PolicyModule):
        def q_values(self, rows, step):
            return torch.eye(2)[rows[:, 0].long()]

    for space in (spaces.Box(0, 1, (2,)), spaces.MultiBinary(2), spaces.MultiDiscrete([2, 2])):
        described = {"observations": describe(space), "actions": describe(spaces.Discrete(2))}
        gate = Gate(np.zeros((1, 2)), np.zeros(1, int), np.eye(2), 1e30)
        program = programs.policy_program(
            GatedPolicy(SimpleNamespace(module=Lookup), [gate], substitutes),
            Codecs.from_description(described),
        )
        seen = torch.tensor([[0, 0], [math.nan, 0], [0, math.inf], [-math.inf, 0]])
        actions, asks = traced(program).module()(seen)
        assert (actions.tolist(), asks.tolist()) == ([0] * 4, [False, True, True, True])


def test_a_card_has_the_data_the_metrics_the_date_and_the_limits(train):
    run = train("reward_sparse", SMALL, DENSE, "privacy.epsilon=null")
    began = datetime.datetime.now(datetime.UTC).date()
    text = card(export(run))
    assert datetime.date.fromisoformat(re.search(r", on ([\d-]+)\.", text)[1]) >= began
    assert "**made up by a simulation**.\n\n- Trained on: 300 pairs, 30 users" in text
    assert f"| `eval/accuracy` | {summary(run)['metrics']['eval/accuracy']:.4g} |" in text
    assert "exactly 12 finite numbers" in text


def test_a_card_gives_no_score_of_weights_that_are_not_exported():
    last = {"step": 9, "finished": True, "metrics": {"eval/return": 1.5, "eval/best_return": 7.5}}
    assert "1.5" in describe_metrics({"step": 9}, last, {})
    assert re.findall(r"\d\.\d", describe_metrics({"step": 3}, last, {})) == ["7.5"]


def test_a_private_models_export_has_no_exact_count(train, tmp_path, seeded_noise):
    sides, votes = np.random.default_rng(0).standard_normal((2, 4567, 3)), tmp_path / "votes.npz"
    np.savez(votes, chosen=sides[0], rejected=sides[1], user_id=np.arange(4567) % 1234)
    counts = {"data.path": str(votes)}
    exported = export(train("reward_sparse", SMALL, DENSE, counts, "privacy.epsilon=0.1"))
    text = card(exported)
    assert re.search(r"about [\d,]+ users", text)
    assert not re.search(r"\b(4,?567|1,?234)\b", text + (exported / "privacy.json").read_text())
    assert "whether one person's data was used" in text
    assert "People are not protected" not in text

    exported = export(stored("reward_sparse", tmp_path))
    assert "Trained on:" not in card(exported)
    assert "eval/" not in card(exported)
    assert "**People are not protected at this ε**" in card(exported)
    assert "units" not in json.loads((exported / "privacy.json").read_text())


def test_epsilon_in_plain_words():
    # Randomised response meets the bound: it tells the truth with odds of e^ε to 1.
    assert best_guess(math.log(3), 0) == pytest.approx(0.75)
    assert best_guess(0, 0.2) == pytest.approx(0.6)
    assert "right at most 89 times in 100" in in_plain_words(guarantee(2))
    assert "right almost every time" in in_plain_words(guarantee(1000))
    assert "at most 89 times" in in_plain_words(guarantee(1, count_is_public=True))
    for unit in ("pair", "label"):
        assert "People are not protected at this ε" in in_plain_words(guarantee(2, unit))
    assert budget(1.00001, 3 * 1e-5) == "**ε = 1.001** and **δ = 3e-05**"


def test_a_users_text_stays_text(train, tmp_path):
    parser = MarkdownIt().enable("strikethrough")
    (line,) = (token for token in parser.parse(f"- x {escaped(HOSTILE)}") if token.children)
    assert {child.type for child in line.children} == {"text"}

    rows = [row | {HOSTILE: row["town"]} for row in people()]
    run = train(table_config(tmp_path, features=("a", HOSTILE), rows=rows))
    with pytest.raises(UserError, match="--with-personal-data"):
        export(run)
    same_answers(run, exported := export(run, with_personal_data=True))
    assert not re.search(r"<(b|a|img|em|s|h1>i)\b", parser.render(card(exported)))
