"""A file whose ids are under another name stops the run, whichever file it is."""

import numpy as np
import pytest
from bayes_helpers import people
from forgetting_helpers import SETTINGS, logged_rows, write_csv
from helpers import TINY, TINY_TRANSFER

import trl_unlearn
from trl_unlearn import UserError
from trl_unlearn.core.table_source import TableSource
from trl_unlearn.data.id_columns import seems_to_hold_ids
from trl_unlearn.data.preferences import read_preferences
from trl_unlearn.data.tables import column_name
from trl_unlearn.data.user_lists import read_user_list

IDS = (
    "patient_id annotator customer_id UserID worker WorkerId annotator_id user patient Subject "
    "participant-no anon_user_hash id_customer rater judge email MRN uid ID household_id "
    "DeviceID labelled_by username farmer_id"
)
NOT_IDS = (
    "pair_id question_id prompt_id model_a_id episode_id store_id paid valid grid topic "
    "user_age patient_weight n_users input_ids clinic_name obs_0 timestamp"
)


def test_columns_are_told_by_their_names():
    found = [name for name in f"{IDS} {NOT_IDS}".split() if seems_to_hold_ids(column_name(name))]
    assert found == IDS.split()
    assert not seems_to_hold_ids("student", "Yes")


def renamed(rows, name):
    return [{name if key == "user_id" else key: row[key] for key in row} for row in rows]


def log(folder, name):
    path = write_csv(folder / "log.csv", renamed(logged_rows(), name))
    return SETTINGS["logged"] | {"data.path": path}, "data.user_column"


def source(folder, name):
    path = write_csv(folder / "log.csv", renamed(logged_rows(), name))
    config = TINY_TRANSFER | {"env.id": "toys:Clinic", "transfer.source.path": path}
    return config, "transfer.source.user_column"


def demonstrations(folder, name):
    path = write_csv(folder / "log.csv", renamed(logged_rows(), name))
    mentor = {"id": "test_id_columns:mentor", "demonstrations": path}
    return TINY | {"env.id": "toys:Clinic", "mentor": mentor}, "mentor.user_column"


def mentor(_observation):
    return 0


def table(folder, name):
    path = write_csv(folder / "rows.csv", renamed(people(30), name))
    return {"method": "bayes", "data": {"path": path, "target": "bought"}}, "data.user_column"


def votes(folder, name):
    chosen, rejected = np.random.default_rng(0).normal(size=(2, 40, 3))
    np.savez(folder / "v.npz", chosen=chosen, rejected=rejected, **{name: np.arange(40) % 9})
    return {"method": "reward", "steps": 2, "data.path": folder / "v.npz"}, "data.user_column"


def bayes_votes(folder, name):
    config, key = votes(folder, name)
    return config | {"method": "bayes", "model.task": "preference"}, key


@pytest.mark.parametrize("make", [log, source, demonstrations, table, votes, bayes_votes])
def test_ids_under_another_name_stop_the_run_until_the_config_says(train, tmp_path, make):
    config, key = make(tmp_path, "Patient ID")
    with pytest.raises(UserError, match=f"set {key}=patient_id if so, or {key}=null"):
        train(config)
    with pytest.raises(UserError, match=f"has no column 'nurse' .* set {key} to one of"):
        train(config, {key: "nurse"})
    assert not list(tmp_path.glob("run*"))
    for column in ("patient_id", None):
        train(config, {key: column})


def test_demonstrations_without_a_copy_are_judged_by_their_file(train, tmp_path):
    run = train(demonstrations(tmp_path, "user_id")[0])
    (run / "private" / "demonstrations.safetensors").unlink()
    with pytest.raises(UserError, match="has 'ann', which the request spells another way"):
        trl_unlearn.forget(run, "Ann", retrain=True)
    demonstrations(tmp_path, "patient_id")
    receipt = trl_unlearn.forget(run, "0", retrain=True)
    assert "mentor.demonstrations has no user ids" in str(receipt["outside"])


def test_ids_in_later_records_or_a_recurring_id_are_noticed(tmp_path):
    def read(*extras):
        lines = (f'{{"chosen": "a", "rejected": "b"{each}}}' for each in extras)
        (tmp_path / "a.jsonl").write_text("\n".join(lines))
        return read_preferences(TableSource.of(tmp_path / "a.jsonl"), texts=True, seeks_users=True)

    assert read(', "id": 1', ', "id": 2').is_named is False
    with pytest.raises(UserError, match="'id' seems to say"):
        read(', "id": 1', ', "id": 1')
    with pytest.raises(UserError, match="'annotator' seems to say"):
        read("", ', "annotator": 3')


def test_a_list_of_people_is_read_by_the_runs_own_column(tmp_path):
    (table := tmp_path / "a.csv").write_text("user_id,Patient ID\n1,2\n")
    (plain := tmp_path / "a.txt").write_text("patient_id\n2\n")
    assert (
        read_user_list(TableSource.of(table), "patient_id")
        == read_user_list(TableSource.of(plain), "patient_id")
        == {"2"}
    )
    assert (
        read_user_list(TableSource.of(table))
        == read_user_list(TableSource.of(table), "nurse")
        == {"1"}
    )
