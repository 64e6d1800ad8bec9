"""A receipt can be filed, and the folder keeps nothing that tells of a forgotten person."""

import hashlib
import json
import shutil

import pytest
from forgetting_helpers import MARKED, ROSTER, logged_rows, settings_of, traces, write_csv
from helpers import TESTS, TINY, contents, model_bytes, summary
from hypothesis import given
from hypothesis import strategies as st

import trl_unlearn
from trl_unlearn import UserError
from trl_unlearn.core.people import Forgotten
from trl_unlearn.core.stored import read_json
from trl_unlearn.store.mentions import mentions
from trl_unlearn.store.transaction import Transaction
from trl_unlearn.unlearning import filing


@pytest.fixture
def logged(train, tmp_path):
    return train(settings_of("logged", tmp_path))


def sha256(run):
    return hashlib.sha256((run / "model.safetensors").read_bytes()).hexdigest()


def holding(run, text):
    return [path.name for path, held in contents(run).items() if text.encode() in held]


def test_the_operators_copy_has_all_that_is_filed(logged, command, tmp_path):
    old = sha256(logged)
    exported = trl_unlearn.export(logged, out=tmp_path / "exported")
    asked = "--user", MARKED, "--reference", "DSR-2041", "--audit", "--out", "copy.txt"
    status, out, _ = command("forget", logged, *asked)
    assert (status, (tmp_path / "copy.txt").read_text()) == (0, out)
    records = sum(row["user_id"] == MARKED for row in logged_rows())
    filed = [
        f"Run: {logged.name}",
        f"trl_unlearn {trl_unlearn.__version__}",
        "Reference: DSR-2041",
        sha256(logged),
        str(exported),
        "The deletion is exact",
        "Passed.",
    ]
    assert all(each in out for each in [*filed, old, f"Records removed: {records}\n"])
    stored = (logged / "receipts" / "0001.txt").read_text()
    assert all(each in stored for each in filed)
    assert not holding(logged, old) + holding(logged, "Records") + holding(logged, '"cost"')
    assert read_json(logged / "receipts" / "0001.json")["audit"]["passed"]


def test_a_later_deletion_takes_its_people_out_of_earlier_receipts(logged):
    trl_unlearn.forget(logged, "bob", reference=f"sent by {MARKED.upper()}")
    (logged / "receipts" / "0001.json").unlink()  # Handed on.
    with_them = sha256(logged)
    assert holding(logged, with_them)
    assert holding(logged, MARKED.upper())
    receipt = trl_unlearn.forget(logged, MARKED, reference=f"ticket for {MARKED}")
    assert receipt["replaced_model_sha256"] == {"model.safetensors": with_them}
    assert receipt["reference"] == f"ticket for {MARKED}"
    assert not holding(logged, with_them) + holding(logged, MARKED.upper())
    assert not traces(logged)


def test_the_search_finds_a_count_that_was_filed(logged, monkeypatch):
    monkeypatch.setattr(filing, "OPERATOR_ONLY", ())
    old = sha256(logged)
    trl_unlearn.forget(logged, MARKED)
    assert holding(logged, old)


def test_a_receipt_of_format_1_loses_its_cost_and_keeps_its_claim(tmp_path):
    run = shutil.copytree(TESTS / "stored_runs" / "format_1_logged", tmp_path / "old")
    before = json.loads((run / "receipts" / "0001.json").read_text())
    assert trl_unlearn.forget(run, MARKED)["equal_bits"] is False
    after = read_json(run / "receipts" / "0001.json")
    assert {key for key in before if before[key] != after.get(key)} == {"cost"}


def test_an_audit_is_filed_only_for_the_model_on_the_receipt(logged):
    assert trl_unlearn.audit(logged)["receipt"] is None
    trl_unlearn.forget(logged, "bob")
    assert "None has been made" in (logged / "receipts" / "0001.txt").read_text()
    assert trl_unlearn.audit(logged)["receipt"] == str(logged / "receipts" / "0001.json")
    assert "equal bit for bit" in " ".join((logged / "receipts" / "0001.txt").read_text().split())
    trl_unlearn.forget(logged, MARKED)
    assert trl_unlearn.audit(trl_unlearn.resume(logged, steps=200))["receipt"] is None


def test_a_tiny_divergence_is_called_rounding(train, brief_tuning):
    run = train("bayes_logistic", "data.generate.rows=80", "model.prior_scale=1")
    receipt = trl_unlearn.forget(run, "3", method="repair", audit=True)
    assert receipt["guarantee"] == "approximate"
    assert "the same but for rounding error" in receipt["audit"]["finding"]
    assert not {"method", "cost"} & read_json(run / "receipts" / "0001.json").keys()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"out": "run0/receipt.txt"}, "must not stay"),
        ({"out": "log.csv"}, "exists"),
        ({"out": "nowhere/receipt.txt"}, "cannot write"),
        ({"reference": "two\nlines"}, "one line"),
    ],
)
def test_a_mistake_in_the_request_changes_nothing(logged, tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    before = contents(tmp_path)
    with pytest.raises(UserError, match=message):
        trl_unlearn.forget(logged, MARKED, **options)
    assert contents(tmp_path) == before


def test_an_audit_that_the_run_has_not_is_refused_first(train):
    before = contents(run := train(TINY))
    with pytest.raises(UserError, match="no claim to audit"):
        trl_unlearn.forget(run, "0", retrain=True, audit=True)
    assert contents(run) == before


@pytest.mark.parametrize("seeds", ["null", "[0,1]"])
def test_no_id_of_the_config_is_outside_private(train, tmp_path, seeds):
    run = train(settings_of("sharded", tmp_path), "exclude_users=[left-out]", f"seeds={seeds}")
    shown = b"".join(held for path, held in contents(run).items() if "private" not in path.parts)
    assert MARKED.encode() not in shown
    assert b"left-out" not in shown
    own = run / "seed_1" if seeds != "null" else run
    assert model_bytes(train(own / "config.yaml")) == model_bytes(own)

    for private in list(run.rglob("private")):
        shutil.rmtree(private)
    assert trl_unlearn.eval(run, episodes=1)["runs"]
    with pytest.raises(UserError, match=r"exclude_users is kept in the run's private/config\.json"):
        train(run / "config.yaml")


@pytest.mark.parametrize(
    ("name", "people"), [(MARKED, [MARKED, "new"]), ("Zoe Smith", [MARKED])], ids=["id", "alone"]
)
def test_the_name_of_an_added_file_goes_with_its_person(train, tmp_path, name, people):
    run = train(settings_of("logged", tmp_path, [user for user in ROSTER if user != MARKED]))
    trl_unlearn.add(run, write_csv(tmp_path / f"visits {name}.csv", logged_rows(people)))
    assert set(holding(run, name)) >= {"config.json"}
    assert not {"config.yaml", "summary.json"} & set(holding(run, name))
    trl_unlearn.forget(run, MARKED)
    assert not holding(run, name)
    assert not trl_unlearn.audit(run)["refuted"]


def test_a_path_that_names_the_person_goes_and_another_key_is_named(train, tmp_path):
    (folder := tmp_path / MARKED).mkdir()
    run = train(settings_of("logged", folder))
    assert holding(run, str(folder))
    trl_unlearn.forget(run, MARKED)
    assert not traces(run)
    assert summary(trl_unlearn.resume(run, steps=200))["finished"]

    run = train(settings_of("sharded", tmp_path, ["ann", "Clinic"]))
    assert any("config's env.id" in each for each in trl_unlearn.forget(run, "Clinic")["outside"])


@given(
    st.from_regex(r"[a-z]{3,8}([-.@_ ][a-z0-9]{1,6}){0,3}", fullmatch=True)
    | st.binary().map(lambda text: "a" + hashlib.sha256(text).hexdigest())
)
def test_an_id_is_found_as_whole_words(user):
    forgotten = Forgotten().adding([user])
    assert mentions(f"/data/2026_{user.upper()}.v2.csv", forgotten)
    assert not mentions(f"/0/x{user}", forgotten)


@pytest.mark.parametrize("next_command", ["resume", "forget"])
def test_a_killed_add_leaves_no_rows(train, tmp_path, monkeypatch, next_command):
    run = train(settings_of("logged", tmp_path, [user for user in ROSTER if user != MARKED]))
    with monkeypatch.context() as killed:
        for step in ("commit", "discard", "finish"):
            killed.setattr(Transaction, step, lambda *_: None)
        trl_unlearn.add(run, write_csv(tmp_path / "more.csv", logged_rows([MARKED])))
    assert "id" in traces(run)
    if next_command == "resume":
        trl_unlearn.resume(run)
    else:
        with pytest.raises(UserError, match="has no"):
            trl_unlearn.forget(run, MARKED)
    assert not traces(run)


def test_a_run_inside_the_folder_is_named_and_a_missing_seed_is_refused(train, tmp_path):
    run = train(settings_of("logged", tmp_path), "seeds=[0,1]")
    (run / "seed_1").rename(run / "best")
    with pytest.raises(UserError, match="seed_1 is missing"):
        trl_unlearn.forget(run, MARKED)
    shutil.copytree(run / "best", run / "seed_1")
    outside = trl_unlearn.forget(run, MARKED)["outside"]
    assert [line for line in outside if "inside" in line] == [
        "best, another run inside this folder: forget there too"
    ]


def test_a_childs_receipt_counts_the_request_and_its_name_is_not_filed(train, tmp_path):
    parent = train(settings_of("logged", tmp_path))
    trl_unlearn.forget(parent, "bob")
    source = {"env.id": "toys:Clinic", "roster": ROSTER, "transfer.source.run": parent}
    child = trl_unlearn.train(TINY, source, out=tmp_path / f"for {MARKED}")
    assert any(child.name in line for line in trl_unlearn.forget(parent, MARKED)["outside"])
    assert not holding(parent / "receipts", MARKED)
    trl_unlearn.forget(child, MARKED, retrain=True)
    assert "People forgotten: 1\n" in (child / "receipts" / "0001.txt").read_text()


def test_row_numbers_are_not_carried_over_to_a_file_that_may_have_changed(train, tmp_path):
    rows = [{key: row[key] for key in row if key != "user_id"} for row in logged_rows()]
    run = train(settings_of("logged", tmp_path), {"data.path": write_csv(tmp_path / "a.csv", rows)})
    trl_unlearn.forget(run, 5, by_row=True)
    with pytest.raises(UserError, match="forgot rows by number"):
        train(run / "config.yaml")


def test_a_missing_summary_is_named_and_can_be_written_again(train):
    ((run := train(TINY)) / "summary.json").unlink()
    with pytest.raises(UserError, match=r"summary\.json is missing"):
        trl_unlearn.forget(run, "0", retrain=True)
    assert trl_unlearn.forget(trl_unlearn.resume(run), "0", retrain=True)["forgotten"] == 1
