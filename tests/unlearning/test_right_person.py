"""A request reaches the person that it names, in every file and spelling, or is refused."""

import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from bayes_helpers import people, table_config
from forgetting_helpers import ROSTER, SETTINGS, logged_rows, write_csv
from helpers import TESTS, TINY_TRANSFER, contents

import trl_unlearn
from trl_unlearn import UserError
from trl_unlearn.core.spellings import as_typed, likeness
from trl_unlearn.core.state import flattened, load_state, save_state
from trl_unlearn.core.table import Table
from trl_unlearn.core.table_source import TableSource
from trl_unlearn.data.preferences import read_preferences
from trl_unlearn.data.stored import load_log, load_preferences, save_preferences
from trl_unlearn.methods.base import StoredRun
from trl_unlearn.store.opening import open_run
from trl_unlearn.unlearning.subjects import resolve_request

NUMBERS = [str(at * 7 % 12) for at in range(12)]
SPELLINGS = ["Ann@x.org", "ann@x.org\u200b", "\ufeffann@x.org", "\uff41nn@x.org", "an\u00adn@x.org"]
AGENT = TINY_TRANSFER | {"env.id": "toys:Clinic"}


def without_ids(rows):
    return [{key: row[key] for key in row if key != "user_id"} for row in rows]


def log_file(path, users, ids=True):
    rows = logged_rows(users)
    return write_csv(path, rows if ids else without_ids(rows))


def vote_file(path, users, ids=True):
    chosen, rejected = np.random.default_rng(0).normal(size=(2, len(users), 3))
    np.savez(path, chosen=chosen, rejected=rejected, **({"user_id": users} if ids else {}))
    return str(path)


def table_file(path, users, ids=True):
    rows = [
        {"user_id": user, "a": row["a"], "target": row["bought"]}
        for user, row in zip(users, people(len(users)), strict=True)
    ]
    return write_csv(path, rows if ids else without_ids(rows))


KINDS = {
    "logged": (SETTINGS["logged"] | {"steps": 105}, log_file, "csv"),
    "reward": ({"method": "reward", "steps": 2, "privacy.epsilon": None}, vote_file, "npz"),
    "bayes": ({"method": "bayes"}, table_file, "csv"),
    "ledger": ({"method": "bayes", "unlearning.keep_rows": False}, table_file, "csv"),
}


@pytest.fixture
def config_of(tmp_path):
    def make(kind, users, ids=True, held_out=None, held_out_ids=True):
        config, write, ending = KINDS[kind]
        config = config | {"data.path": write(tmp_path / f"train.{ending}", users, ids)}
        if held_out:
            config["data.test_path"] = write(tmp_path / f"test.{ending}", held_out, held_out_ids)
        return config

    return make


def resolve(run, *users, by_row=False, **options):
    return resolve_request(StoredRun(*open_run(run)), frozenset(users), by_row, **options)


def test_spellings_of_one_id_are_alike_and_other_ids_are_not():
    assert set(map(likeness, SPELLINGS)) == {"ann@x.org"}
    assert likeness("Zoe\u0308") == likeness("zo\u00eb") != likeness("zoe")
    assert likeness("7.0") == likeness("7,00") == likeness("\uff17") == "7"
    assert len(set(map(likeness, ["7", "007", "70", "7.5", "a b", "ab"]))) == 6


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
def test_an_id_in_a_message_can_be_typed():
    users = [*SPELLINGS, "o'neil $HOME", "zo\u00eb's \\n", "\U0001f600"]
    line = "printf '%s\\n' " + " ".join(map(as_typed, users))
    assert line.isascii()
    echoed = subprocess.check_output([shutil.which("bash"), "-c", line], env={"LC_ALL": "C.UTF-8"})
    assert echoed.decode().splitlines() == users


@pytest.mark.parametrize("kind", ["logged", "reward", "bayes"])
def test_a_run_without_ids_forgets_only_by_row(train, config_of, kind):
    run = train(config_of(kind, NUMBERS, ids=False))
    before = contents(run)
    with pytest.raises(UserError, match="Give --by-row"):
        trl_unlearn.forget(run, "5", retrain=True)
    assert contents(run).items() >= before.items()
    assert "erased by their place" in resolve(run, "5", by_row=True).meaning
    trl_unlearn.forget(run, "5", by_row=True, retrain=True)
    assert resolve(run, "5", by_row=True).records == 0
    with pytest.raises(UserError, match="Give --by-row"):  # Person 5 has not been forgotten.
        trl_unlearn.forget(run, "5", retrain=True)
    config_of(kind, NUMBERS)
    with pytest.raises(UserError, match="forgot rows by number"):
        train(run / "config.yaml")


@pytest.mark.parametrize("kind", ["logged", "reward", "bayes"])
def test_exclusions_get_the_care_of_a_request(train, config_of, kind):
    bare = config_of(kind, NUMBERS, ids=False) | {"exclude_users": [5]}
    with pytest.raises(UserError, match="exclude_users would leave out rows by their number"):
        train(bare)
    run = train(bare, {"data.user_column": None})
    assert [resolve(run, row, by_row=True).records > 0 for row in "45"] == [True, False]
    for theirs, excluded in (("Ann", "ann"), ("77.0", "77")):
        with pytest.raises(UserError, match=f"has '{theirs}', spelt almost like an id in exclude"):
            train(config_of(kind, [*NUMBERS, theirs]), {"exclude_users": [excluded]})


@pytest.mark.parametrize("method", ["dqn", "sharded", "noisy"])
def test_a_roster_is_checked_like_a_file(train, method):
    config = SETTINGS.get(method, AGENT) | {"roster": ["ann", "Ann", "bob", "ann"]}
    with pytest.raises(UserError, match="roster has 'Ann', spelt almost like"):
        train(config, {"exclude_users": ["ann"]})
    with pytest.raises(UserError, match="has '7', spelt almost like"):
        train(config, {"roster": None, "exclude_users": ["7.0"]})
    run = train(config)
    with pytest.raises(UserError, match="has 'Ann', which the request spells another way"):
        resolve(run, "ann")
    simulated = train(config, {"roster": None})
    assert resolve(simulated, "0", "1", "2", "9999").records == 3


@pytest.mark.parametrize("kind", KINDS)
def test_no_spelling_is_passed_over(train, config_of, kind):
    run = train(config_of(kind, [*NUMBERS, "ann@x.org", *SPELLINGS, "77.0"]))
    with pytest.raises(UserError, match="leave it out"):
        resolve(run, "5", by_row=True)
    with pytest.raises(UserError, match=r"has '77\.0', which"):
        resolve(run, "77")
    for left_out in ("ann@x.org", *SPELLINGS):
        with pytest.raises(UserError, match="would pass over") as refusal:
            resolve(run, *{"ann@x.org", *SPELLINGS} - {left_out})
        is_hashed = kind == "ledger" and not left_out.isascii()
        assert ("only as a hash" if is_hashed else as_typed(left_out)) in str(refusal.value)
    everyone = resolve(run, "ann@x.org", *SPELLINGS)
    assert (everyone.meaning, everyone.outside) == (None, [])
    alone = resolve(run, "ann@x.org", exact_spelling=True)
    assert 0 < alone.records < everyone.records
    assert "declared to be other people's" in alone.outside[0]


@pytest.mark.parametrize("kind", ["reward", "bayes"])
def test_a_held_out_file_is_settled_with_the_training_file(train, config_of, kind):
    for ids in (True, False):
        with pytest.raises(UserError, match=r"has ids and .* has none"):
            train(config_of(kind, NUMBERS, ids, NUMBERS, not ids))
    with pytest.raises(UserError, match=r"has the ids '7' and '7\.0'"):
        train(config_of(kind, NUMBERS, held_out=["7.0", "a"]))
    with pytest.raises(UserError, match=r"has the id '0077'.* no leading zeros"):
        train(config_of(kind, [*NUMBERS, "0077"], held_out=["77", "a"]))
    run = train(config_of(kind, [*NUMBERS, "ann"], held_out=["Ann", "7", "7"]))
    with pytest.raises(UserError, match="has 'Ann'"):
        resolve(run, "ann")
    assert resolve(run, "7").records == 3


def test_a_held_out_rows_number_is_no_ones_id(train, config_of):
    config = config_of("reward", NUMBERS, held_out=NUMBERS * 2, held_out_ids=False)
    run = train(config, {"data.test_is_public": True, "exclude_users": [3]})
    assert resolve(run, "7").outside == [
        "The file given as data.test_path has no user ids, so any rows of theirs in it remain."
    ]
    with pytest.raises(UserError, match="has no '20'"):
        trl_unlearn.forget(run, "20", retrain=True)
    assert "data.test_path has no user ids" in str(trl_unlearn.forget(run, "7", retrain=True))
    assert len(load_preferences(run / "private" / "test_pairs.safetensors")) == 24


def test_sources_are_settled_with_the_target(train, config_of, tmp_path):
    def source(*users, ids=True):
        return {"transfer.source.path": log_file(tmp_path / "source.csv", users, ids)}

    for target in (AGENT | {"roster": ["7"]}, config_of("logged", NUMBERS)):
        with pytest.raises(UserError, match=r"has the ids '7' and '7\.0'"):
            train(target, source("7.0"))
    run = train(AGENT, source("a", "b", ids=False))
    assert "transfer.source has no user ids" in resolve(run, "0").outside[0]

    bare = config_of("logged", NUMBERS, ids=False) | source("ann", "3", "bob")
    with pytest.raises(UserError, match="has no ids and a source has"):
        train(bare)
    run = train(bare, {"data.user_column": None})
    assert "data.path has no user ids" in resolve(run, "ann").outside[0]
    with pytest.raises(UserError, match="Give --by-row"):
        resolve(run, "3")
    assert "in transfer.source was erased too" in resolve(run, "3", by_row=True).meaning


def test_a_parents_row_numbers_name_no_one_in_its_child(train, config_of):
    parent = train(config_of("logged", NUMBERS, ids=False))
    child = train(AGENT, {"transfer.source.run": parent, "roster": ["3", "4"]})
    lent = len(load_log(child / "private" / "source_0.safetensors"))
    trl_unlearn.forget(parent, "3", by_row=True, rebuild=True)
    source = load_log(child / "private" / "source_0.safetensors")
    assert (source.users, len(source) < lent) == ([], True)
    assert resolve(child, "3").records > 0


def test_a_forgotten_person_does_not_return_in_another_spelling(train, config_of, tmp_path):
    run = train(config_of("logged", [*NUMBERS, "McAnn", "Bob", "bob"]))
    trl_unlearn.forget(run, ["McAnn", "7", "Bob"], exact_spelling=True)
    for user in ("mcann", "MCANN\u200b", "7.0"):
        with pytest.raises(UserError, match="someone who was forgotten"):
            trl_unlearn.add(run, log_file(tmp_path / "new.csv", ["cy", user]))
    trl_unlearn.add(run, log_file(tmp_path / "new.csv", ["cy", "bob"]), steps=1)
    config_of("logged", [*NUMBERS, "mcann"])
    with pytest.raises(UserError, match="'mcann', spelt almost like the id of someone who was"):
        train(run / "config.yaml")


def test_a_batch_with_ids_does_not_join_a_log_without(train, config_of, tmp_path):
    run = train(config_of("logged", NUMBERS, ids=False))
    with pytest.raises(UserError, match="cannot join a log without ids"):
        trl_unlearn.add(run, log_file(tmp_path / "new.csv", ["3", "cy"]))


def as_format_1(path):
    """Take out what that format did not record."""
    state = dict(load_state(path))
    if "noted" in state:
        state["counts"] = load_preferences(path).counts
    save_state(path, {key: state[key] for key in state.keys() - {"is_named", "noted"}})


@pytest.mark.parametrize(("kind", "copy"), [("logged", "log"), ("reward", "train_pairs")])
def test_numbers_in_a_format_1_copy_are_ids_only_if_the_file_says_so(train, config_of, kind, copy):
    rising = list(map(str, range(12)))
    runs = [train(config_of(kind, rising, ids)) for ids in (False, True)]
    for run in runs:
        as_format_1(run / "private" / f"{copy}.safetensors")
    assert resolve(runs[1], "5").meaning is None
    config_of(kind, NUMBERS)  # Ids that came later say nothing of the stored numbers.
    with pytest.raises(UserError, match="--by-row"):
        resolve(runs[0], "5")
    config_of(kind, rising, ids=False)
    with pytest.raises(UserError, match=r"has no ids from data\.path"):
        resolve(runs[0], "5")
    Path(config_of(kind, rising)["data.path"]).unlink()
    for run in runs:
        with pytest.raises(UserError, match=r"did not record whether data\.path had ids"):
            resolve(run, "5")
    assert "did not record" in resolve(runs[0], "5", by_row=True).meaning
    trl_unlearn.forget(runs[0], "5", by_row=True, retrain=True)
    with pytest.raises(UserError, match="did not record"):
        resolve(runs[0], "6")


def test_the_stored_runs_with_ids_need_no_file():
    for name, user in (("logged", "7"), ("added", "7"), ("kernel", "7"), ("bayes_no_rows", "p1")):
        found = resolve(TESTS / "stored_runs" / f"format_1_{name}", user)
        assert (found.meaning, found.outside, found.records > 0) == (None, [], True)


def same_file(path, other):
    ours, theirs = (flattened(load_state(each)) for each in (path, other))
    assert ours.keys() == theirs.keys()
    for key, value in ours.items():
        is_tensor = isinstance(value, torch.Tensor)
        assert torch.equal(value, theirs[key]) if is_tensor else value == theirs[key], key


@pytest.mark.parametrize("texts", [True, False])
def test_votes_less_a_person_are_those_of_a_file_without_them(tmp_path, texts):
    votes = [("ann", 1, 2), ("bob", 3, 3), ("ann", 4, 4), ("bob", 2, 0), ("cy", 0, 1), ("di", 5, 5)]

    def read(rows):
        users, *sides = zip(*rows, strict=True)
        if texts:
            records = [{"user_id": u, "chosen": "x" * a, "rejected": "x" * b} for u, a, b in rows]
            (path := tmp_path / "v.json").write_text(json.dumps(records))
        else:
            chosen, rejected = np.array(sides)[..., None]
            np.savez(path := tmp_path / "v.npz", chosen=chosen, rejected=rejected, user_id=users)
        return read_preferences(TableSource.of(path), texts=texts)

    for user in ("ann", "di"):
        save_preferences(tmp_path / "all", read(votes))
        save_preferences(tmp_path / "less", load_preferences(tmp_path / "all").only(user.__ne__))
        save_preferences(tmp_path / "fresh", read([row for row in votes if row[0] != user]))
        same_file(tmp_path / "less", tmp_path / "fresh")


def test_a_table_less_a_person_is_that_of_a_file_without_them(train, tmp_path):
    def config(rows):
        return table_config(tmp_path, features=("a", "town"), rows=rows)

    run, rows = train(config(people(30))), people(30)
    trl_unlearn.forget(run, rows[12]["user_id"])
    fresh = train(config(rows[:12] + rows[15:]))
    same_file(*(each / "private" / "train_rows.safetensors" for each in (run, fresh)))


def test_shared_responses_are_not_left_in_the_order_of_an_erased_vote():
    index, prints = np.array([[0, 1], [2, 1]]), np.zeros(2, np.uint64)
    shared = Table({"x": np.arange(3.0)}, index, np.ones(2), ["a", "b"], prints, True)
    rest = shared.take(np.array([False, True]))
    assert (rest.columns["x"].tolist(), rest.index.tolist()) == ([2, 1], [[0, 1]])


def test_a_log_that_lost_its_whole_batch_is_one_that_never_had_it(train, config_of, tmp_path):
    run = train(config_of("logged", ROSTER))
    shutil.copyfile(run / "private" / "log.safetensors", tmp_path / "before")
    trl_unlearn.add(run, log_file(tmp_path / "new.csv", ["ivy"]), steps=1)
    trl_unlearn.forget(run, "ivy")
    same_file(run / "private" / "log.safetensors", tmp_path / "before")
    (tmp_path / "new.csv").unlink()
    same_file(train(run / "config.yaml") / "private" / "log.safetensors", tmp_path / "before")
