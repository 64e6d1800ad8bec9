"""What `forget` promises for every learner."""

import json
import shutil

import pytest
from forgetting_helpers import KINDS, MARKED, ROSTER, settings_of, traces
from helpers import TESTS, TINY, contents, curves, model_bytes, run_python, slow, stop_at, summary
from toys import Clinic, Perceptron

import trl_unlearn
from trl_unlearn import RunError, UserError
from trl_unlearn.rollout import determinism
from trl_unlearn.store import transaction
from trl_unlearn.store.run_folder import RunFolder
from trl_unlearn.unlearning import filing, rewriting

NOISE = {"noisy": {"unlearning.rho": 0.5}}


@pytest.fixture(params=KINDS)
def kind(request):
    return request.param


@pytest.fixture
def settings(kind, tmp_path):
    return settings_of(kind, tmp_path)


def assert_same_run(run, fresh):
    assert model_bytes(run) == model_bytes(fresh)
    assert curves(run) == curves(fresh)
    ours, theirs = (summary(each) for each in (run, fresh))
    del theirs["metrics"]["time/steps_per_second"]
    ours["metrics"].pop("time/steps_per_second", None)
    assert ours == theirs


def test_requests_in_turn_and_further_training_equal_a_run_without_those_people(train, settings):
    run, gone = train(settings), []
    for request in ([MARKED], ["007", "ann", "hal"]):
        before, gone = model_bytes(run), gone + request
        assert trl_unlearn.forget(run, request)["guarantee"] == "exact"
        assert model_bytes(run) != before
        assert_same_run(run, train(settings, {"exclude_users": gone}))

    trl_unlearn.forget(trl_unlearn.resume(run, steps=245), "di")
    longer = {"steps": 245, "unlearning.planned_steps": 150, "exclude_users": [*gone, "di"]}
    assert model_bytes(run) == model_bytes(train(settings, longer))
    assert not traces(run)
    assert len(list((run / "receipts").glob("*.json"))) == 3


def test_a_stopped_run_forgets_and_the_person_stays_away(train, settings):
    run = train(settings, callback=stop_at(70))
    trl_unlearn.forget(run, MARKED)
    assert not summary(run)["finished"]
    assert_same_run(trl_unlearn.resume(run), train(settings, {"exclude_users": [MARKED]}))
    assert not traces(run)


def test_a_resumed_run_equals_an_unbroken_one(train, settings):
    assert_same_run(trl_unlearn.resume(train(settings, callback=stop_at(70))), train(settings))


def test_no_file_keeps_the_persons_id_or_values(train, kind, settings, tmp_path):
    run = train(settings, NOISE.get(kind, {}), "seeds=[0,1]")
    run = run.rename(tmp_path / "moved")
    (tmp_path / "log.csv").unlink(missing_ok=True)
    for leftover in (".model.safetensors.partial", "private/.checkpoint.safetensors.partial"):
        (run / "seed_1" / leftover).mkdir()
        (run / "seed_1" / leftover / "killed").write_text(MARKED)
    assert traces(run) == {"id", "observation", "reward"}
    trl_unlearn.forget(run, "bob")
    assert traces(run) == {"id", "observation", "reward"}
    trl_unlearn.forget(run, MARKED)
    assert not traces(run)
    assert trl_unlearn.load(run / "seed_1").act([0.5, 0.5]) in (0, 1)


def test_the_search_finds_a_roster_that_was_left(train, tmp_path, monkeypatch):
    monkeypatch.setattr(rewriting, "unnamed", lambda config, _forgotten: config)
    run = train(settings_of("sharded", tmp_path))
    trl_unlearn.forget(run, MARKED)
    assert "id" in traces(run)


def test_seeds_forget_together_and_only_together(train, settings):
    run = train(settings, "seeds=[3,4]")
    with pytest.raises(UserError, match="is one seed of"):
        trl_unlearn.forget(run / "seed_3", MARKED)
    trl_unlearn.forget(run, MARKED)
    assert_same_run(run / "seed_4", train(settings, {"seed": 4, "exclude_users": [MARKED]}))


def test_training_from_the_saved_config_repeats_the_run_without_them(train, settings):
    run = train(settings)
    trl_unlearn.forget(run, MARKED)
    again = train(run / "config.yaml")
    assert model_bytes(again) == model_bytes(run)
    assert not traces(again)


def test_an_unknown_id_is_named_and_a_repeat_is_harmless(train, settings, command):
    run = train(settings)
    before = contents(run)
    status, _, error = command("forget", run, "--user", MARKED, "--user", "07")
    assert (status, contents(run)) == (2, before)
    assert "has no '07'; nothing has changed" in error

    status, out, _ = command("forget", run, "--user", MARKED, "--json")
    first, before = json.loads(out), contents(run)
    assert first["forgotten"] == 1
    status, out, _ = command("forget", run, "--user", MARKED)
    assert (status, contents(run)) == (0, before)
    assert "already forgotten: 1" in out
    assert "The deletion is exact" in command("forget", run, "--user", MARKED, "--user", "7")[1]


@pytest.mark.parametrize("kind", ["sharded", "noisy"])
def test_the_default_roster_forgets_by_number(train, settings):
    run = train(settings, "roster=null")
    for unknown in ("05", "9999", "ann"):
        with pytest.raises(UserError, match=f"has no '{unknown}'"):
            trl_unlearn.forget(run, unknown)
    trl_unlearn.forget(run, [5, "20"])
    assert_same_run(run, train(settings, "roster=null", "exclude_users=[5,20]"))


@pytest.mark.parametrize(
    ("kind", "key"),
    [("sharded", "env.id"), ("transfer", "transfer.source.id"), ("noisy", "env.id")],
)
def test_an_environment_that_does_not_replay_is_not_called_exact(train, settings, key):
    run = train(settings, {key: "toys:MoodyClinic"})
    receipt = trl_unlearn.forget(run, MARKED)
    assert receipt["guarantee"] == "approximate"
    assert "does not play stored episodes the same way" in receipt["reason"]
    assert not traces(run)


@pytest.mark.parametrize("kind", ["sharded", "noisy"])
def test_an_environment_that_remembers_people_is_not_called_exact(train, settings):
    run = train(settings, "env.id=toys:AttentiveClinic")
    assert trl_unlearn.forget(run, "bob")["guarantee"] == "approximate"


@pytest.mark.parametrize("kind", ["sharded"])
def test_no_deletion_is_exact_after_one_that_was_not(train, settings, monkeypatch):
    run = train(settings)
    with monkeypatch.context() as patch:
        patch.setattr(determinism, "replays_alike", lambda *_, **__: False)
        trl_unlearn.forget(run, "bob")
    assert trl_unlearn.forget(run, MARKED)["guarantee"] == "approximate"


def test_a_backup_copied_over_the_run_is_not_taken_for_forgotten(train, settings, tmp_path):
    run = train(settings)
    backup = shutil.copytree(run, tmp_path / "backup")
    trl_unlearn.forget(run, MARKED)
    shutil.copytree(backup, run, dirs_exist_ok=True)
    for user in (MARKED, "bob"):
        with pytest.raises(UserError, match="before and after a deletion"):
            trl_unlearn.forget(run, user)


@pytest.mark.parametrize("kind", ["logged"])
def test_links_are_refused_and_the_operators_files_stay(train, settings, tmp_path):
    run = train(settings)
    for name in ("private", "private/log.safetensors", "private/snapshots", "model.safetensors"):
        (run / name).symlink_to(elsewhere := (run / name).rename(tmp_path / "elsewhere"))
        with pytest.raises(UserError, match=f"{name} is a link"):
            trl_unlearn.forget(run, MARKED)
        (run / name).unlink()
        elsewhere.rename(run / name)
    (run / "private" / "notes.txt").write_text("mine")
    (tmp_path / "latest").symlink_to(run)
    trl_unlearn.forget(tmp_path / "latest", MARKED)
    assert (run / "private" / "notes.txt").read_text() == "mine"
    assert not traces(run)


@pytest.mark.parametrize("kind", ["sharded"])
def test_training_from_the_config_finishes_a_committed_deletion(train, settings, monkeypatch):
    run = train(settings)
    with monkeypatch.context() as patch:
        patch.setattr(transaction.Transaction, "finish", lambda _: None)
        trl_unlearn.forget(run, MARKED)
    assert not traces(train(run / "config.yaml"))


@pytest.mark.parametrize("kind", ["logged"])
def test_a_mistyped_exclusion_or_length_is_named(train, settings, caplog):
    run = train(settings, "exclude_users=[ann,07]")
    assert "has no ['07'] of exclude_users" in caplog.text
    with pytest.raises(UserError, match="can only be raised, from 150"):
        trl_unlearn.resume(run, steps=100)


@pytest.mark.parametrize("kind", ["sharded", "noisy"])
def test_an_environment_and_a_network_from_python(train, settings):
    parts = {"env": lambda: Clinic(), "network": lambda *how: Perceptron(*how)}
    run = train(settings, **parts)
    with pytest.raises(UserError, match="env"):
        trl_unlearn.forget(run, MARKED)
    trl_unlearn.forget(run, MARKED, **parts)
    assert_same_run(run, train(settings, {"exclude_users": [MARKED]}, **parts))


@pytest.mark.parametrize("kind", ["sharded", "logged"])
def test_a_request_that_cannot_be_honoured_changes_nothing(train, settings, monkeypatch):
    run = train(settings)
    before = contents(run)
    with pytest.raises(UserError, match="no one would be left"):
        trl_unlearn.forget(run, ROSTER)
    with RunFolder(run).locked(), pytest.raises(UserError, match="another process"):
        trl_unlearn.forget(run, MARKED)

    def full_disk(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(filing, "write_receipt", full_disk)
    with pytest.raises(RunError, match=r"No space left on device; nothing in .* has changed"):
        trl_unlearn.forget(run, MARKED)
    assert contents(run) == before

    shutil.rmtree(run / "private")
    with pytest.raises(UserError, match="is missing"):
        trl_unlearn.forget(run, MARKED)


def test_a_plain_run_says_that_it_cannot_forget_but_takes_exclude_users(train):
    settings = TINY | {"env.id": "toys:Clinic", "roster": ROSTER}
    with pytest.raises(UserError, match="cannot forget"):
        trl_unlearn.forget(train(settings), MARKED)
    without = train(settings, {"roster": [user for user in ROSTER if user != MARKED]})
    assert model_bytes(train(settings, {"exclude_users": [MARKED]})) == model_bytes(without)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("ids.txt", "007\nann\n"),
        ("ids.txt", "\ufeffUser ID\r\n\r\n 007 \r\nann"),
        ("ids.csv", "Requests\nDate;User ID\n1.2.2026;007\n;\n2.2.2026;ann\n"),
        ("ids.jsonl", '{"user_id": "007"}\n{"user_id": "ann"}\n'),
    ],
)
def test_a_file_of_ids(train, tmp_path, command, name, text):
    run = train(settings_of("noisy", tmp_path))
    (tmp_path / name).write_bytes(text.encode())
    assert "People forgotten: 2\n" in command("forget", run, "--users-file", name)[1]
    assert trl_unlearn.forget(run, ["007", "ann", "7"])["already_forgotten"] == 2


def test_an_empty_file_of_ids_is_refused(train, tmp_path):
    (tmp_path / "ids.txt").write_text("user_id\n")
    with pytest.raises(UserError, match="has no ids"):
        trl_unlearn.forget(train(TINY), "ann", users_file=tmp_path / "ids.txt")


@pytest.mark.parametrize("kind", [slow("logged"), "noisy"])
def test_a_kill_at_any_change_to_the_disk_leaves_the_old_run_or_the_new(train, settings, tmp_path):
    settings = settings | {"steps": 105, "eval.every": 0}
    run, fresh = train(settings), train(settings, {"exclude_users": [MARKED]})
    killing = run_python(TESTS / "kill_forget.py", run, tmp_path / "killed", MARKED)
    assert killing.returncode == 0, killing.stderr

    found = []
    for killed in sorted((tmp_path / "killed").iterdir()):
        assert model_bytes(killed) in (model_bytes(run), model_bytes(fresh))
        trl_unlearn.load(killed)  # Any command finishes a deletion that was committed.
        found.append(is_new := (killed / "receipts").exists())
        expected = fresh if is_new else run
        assert (model_bytes(killed), curves(killed)) == (model_bytes(expected), curves(expected))
        assert bool(traces(killed)) != is_new
        trl_unlearn.forget(killed, MARKED)
        assert_same_run(killed, fresh)
        assert not traces(killed)
        assert len(list((killed / "receipts").glob("*.json"))) == 1
    assert found == sorted(found)
    assert min(found.count(False), found.count(True)) > 10
