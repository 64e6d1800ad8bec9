"""A text model that trains on from one of our exports has that export's run for a parent."""

import json
import re
import shutil

import numpy as np
import pytest
from export_helpers import TEXTS, all_bytes
from helpers import TESTS
from reward_helpers import tiny_text

import trl_unlearn
from trl_unlearn import UserError, export, forget, load
from trl_unlearn.store.descendants import descendants, relatives
from trl_unlearn.store.opening import open_run
from trl_unlearn.store.origins import ORIGIN_KEY
from trl_unlearn.store.run_folder import RunFolder

OPEN = {"privacy.epsilon": None}
BY_USER = {"privacy.unit": "user"}


def text_run(backbone, out, *settings):
    return trl_unlearn.train("reward_text", tiny_text(backbone), "eval.every=0", *settings, out=out)


def children(run):
    return [each.path for each in descendants(RunFolder(run)).found]


def exported_claims(run):
    """The card's section on privacy, and the account."""
    exported = export(run)
    section = re.search(r"## Privacy\n\n(.*?)\n## ", (exported / "README.md").read_text(), re.S)
    return section[1], json.loads((exported / "privacy.json").read_text())


@pytest.fixture
def parent(tmp_path, tiny_model):
    return text_run(tiny_model("bert"), tmp_path / "home" / "parent", OPEN)


def test_a_rebuild_gives_what_runs_without_the_person_give(tmp_path, tiny_model):
    def line(home, *settings):
        first = text_run(tiny_model("bert"), home / "first", OPEN, "seeds=[0,1]", *settings)
        second = text_run(export(first / "seed_1"), home / "second", OPEN, *settings)
        return first, second, text_run(export(second), home / "third", OPEN, *settings)

    first, second, third = line(tmp_path / "all")
    old = tmp_path / "all" / "first-seed_1-export"
    before = load(third).score(TEXTS)
    assert list(forget(first, "3", retrain=True)["out_of_date"]) == [str(second), str(third)]
    with pytest.raises(UserError, match="has been forgotten since: export that again"):
        text_run(old, tmp_path / "late", OPEN)
    assert not (tmp_path / "late").exists()

    shutil.rmtree(old)  # It is recalled.
    rebuilt = forget(first, "3", rebuild=True)["rebuilt"]
    assert [each["guarantee"] for each in rebuilt.values()] == ["exact", "exact"]
    never = load(line(tmp_path / "never", {"exclude_users": ["3"]})[2]).score(TEXTS)
    np.testing.assert_array_equal(load(third).score(TEXTS), never)
    assert not np.array_equal(before, never)

    # A run's own copy of its backbone has the same people in it.
    aside = text_run(second / "backbone", tmp_path / "aside", OPEN)
    assert aside in children(first)


def test_a_deletion_in_the_child_alone_is_not_exact(parent, tmp_path):
    child = text_run(export(parent), tmp_path / "child", OPEN)
    receipt = forget(child, "3", retrain=True)
    assert (receipt["guarantee"], "reward.backbone" in receipt["reason"]) == ("approximate", True)
    assert any("../home/parent, and what this run took" in each for each in receipt["outside"])

    other = text_run(f"{parent}-export", tmp_path / "other", OPEN)
    forget(parent, "4", retrain=True)
    receipt = forget(other, "4", retrain=True)
    assert (receipt["guarantee"], receipt["rebuilt_for"]) == ("exact", ["reward.backbone"])
    assert forget(other, "5", retrain=True)["guarantee"] == "approximate"


def test_an_export_holds_no_path_and_still_leads_to_its_run(parent, tmp_path, caplog):
    exported = export(parent, out=tmp_path / "far" / "away" / "model")
    assert not re.search(rb"\bhome\b|\bparent\b", all_bytes(exported))
    shutil.copytree(parent, parent.with_name("a_backup"))
    copied = shutil.copytree(exported, tmp_path / "deep" / "er" / "copy")
    renamed = text_run(copied, tmp_path / "one", OPEN)
    assert children(parent) == [renamed]

    shutil.rmtree(parent.with_name("a_backup"))
    parent = parent.rename(parent.with_name("renamed"))
    assert text_run(exported, tmp_path / "two", OPEN) in children(parent)

    shutil.rmtree(parent)
    orphan = text_run(exported, tmp_path / "three", BY_USER)
    assert "is not found, so `forget` there will not name this run" in caplog.text
    assert exported_claims(orphan)[0].startswith(
        "**No privacy is claimed for anyone in its backbone's"
    )
    assert "may be out of date" in caplog.text


def test_a_child_inherits_its_parents_privacy(parent, tmp_path, tiny_model):
    text, account = exported_claims(text_run(export(parent), tmp_path / "open", BY_USER))
    assert text.startswith("**No privacy is claimed for anyone in its backbone's data**")
    assert (account["backbones"], account["with_backbones"]) == ([None], None)
    text, _ = exported_claims(text_run(tmp_path / "open-export", tmp_path / "grandchild", BY_USER))
    assert text.startswith("**No privacy is claimed")

    first = text_run(tiny_model("bert"), tmp_path / "first", BY_USER, "privacy.epsilon=1")
    second = text_run(export(first), tmp_path / "second", BY_USER, "privacy.epsilon=3")
    text, account = exported_claims(second)
    assert re.match(r"Differentially private for each \*\*user\*\*, with \*\*ε = (4|3\.99)", text)
    assert account["with_backbones"]["delta"] == pytest.approx(2 * account["delta"])
    text, _ = exported_claims(text_run(f"{first}-export", tmp_path / "pairs", "privacy.unit=pair"))
    assert "guarantees for each pair and user do not add up" in text

    forget(first, "3", retrain=True, rebuild=True)
    shutil.rmtree(f"{second}-export")
    total = exported_claims(second)[1]["with_backbones"]["total_epsilon"]
    assert total == pytest.approx(2**0.5 * (1 + 3), 0.02)


def test_a_bayesian_child_is_named_and_told_what_to_do(parent, tmp_path):
    settings = {"reward.backbone": str(export(parent)), "data.generate.rows": 20, "steps": 5}
    child = trl_unlearn.train("bayes_reward", settings, out=tmp_path / "child")
    assert "reward.backbone learned from people" in forget(child, "1")["reason"]
    told = forget(parent, "3", retrain=True, rebuild=True)["out_of_date"][str(child)]
    assert f"export {parent} again, train a new run" in told


def test_an_export_of_format_1_is_a_parent_too(tmp_path):
    run = shutil.copytree(TESTS / "stored_runs" / "format_1_reward_lora", tmp_path / "old")
    exported = export(run)
    # As that release wrote it.
    config = json.loads((exported / "config.json").read_text())
    del config[ORIGIN_KEY]
    (exported / "config.json").write_text(json.dumps(config))
    stated = json.loads((TESTS / "stored_runs/format_1_reward_lora/summary.json").read_text())
    (exported / "privacy.json").write_text(json.dumps(stated["privacy"]))
    for name in ("export.json", "checksums.json"):
        (exported / name).unlink()
    shutil.rmtree(run / "private" / "exports")

    child = text_run(exported, tmp_path / "child", BY_USER, "reward.max_length=32")
    assert children(run) == [child]
    text, account = exported_claims(child)
    assert account["with_backbones"]["epsilon"] == pytest.approx(6.2698 + account["epsilon"], 1e-4)
    assert "not proved to hide who took part" in text

    (child / "built_from.json").unlink()  # That release kept no link.
    outside = forget(child, "3", retrain=True)["outside"]
    assert any(each.startswith("../old, and what this run took") for each in outside)
    outside = relatives(*open_run(run))
    assert any(each.startswith("../child, which an earlier version") for each in outside)


def test_our_loaders_name_a_damaged_file_of_an_export(parent, tmp_path, tiny_model):
    counting = text_run(tiny_model("bert"), tmp_path / "counting", "reward.length_feature=true")
    for run, reader in ((parent, lambda at: text_run(at, tmp_path / "child")), (counting, load)):
        exported = export(run)
        (exported / "README.md").write_text("The owner's own words.")
        for path in sorted(exported.rglob("*.*")):
            if path.name != "README.md":
                sound = path.read_bytes()
                at = next(at for at in range(len(sound) // 2, len(sound)) if sound[at] > 64)
                path.write_bytes(sound[:at] + bytes([sound[at] ^ 1]) + sound[at + 1 :])
                with pytest.raises(UserError, match=rf"{path.name}\b.* damaged"):
                    reader(exported)
                path.write_bytes(sound)
        reader(exported)
