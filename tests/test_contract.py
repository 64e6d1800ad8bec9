"""What holds of every bundled config, and of the example of a method from another package."""

import itertools
import shutil

import numpy as np
import pytest
from contract_helpers import SMALL, differences
from export_helpers import same_answers
from forgetting_helpers import KINDS, MARKED, ROSTER, SETTINGS, logged_rows, write_csv
from helpers import TINY, contents, curves, model_bytes, summary

import trl_unlearn
from trl_unlearn.configs.loading import load_config
from trl_unlearn.core import seeding
from trl_unlearn.core.errors import NeedsConsentError
from trl_unlearn.methods.sharded.unlearn import ShardedRevision
from trl_unlearn.noisy_counts.sums import NoisySums
from trl_unlearn.rewards.learner import RewardLearner
from trl_unlearn.store.run_folder import RunFolder

pytestmark = pytest.mark.usefixtures("brief_tuning", "noise_by_step")

OWN_METHODS = ("sharded", "logged", "aligned", "noisy", "bayes")


@pytest.fixture
def noise_by_step(monkeypatch):
    """Sets secret noise aside: each step's or release's is then the same in every run."""
    secret, update, release = np.random.default_rng(0), RewardLearner.update, NoisySums.release

    def seeded_update(learner, step):
        secret.bit_generator.state = np.random.PCG64(step).state
        return update(learner, step)

    def seeded_release(sums):
        secret.bit_generator.state = np.random.PCG64(len(sums.nodes)).state
        release(sums)

    def fresh():
        secret.bit_generator.state = np.random.PCG64(0).state
        return secret

    monkeypatch.setattr(NoisySums, "release", seeded_release)
    monkeypatch.setattr(seeding, "secret_generator", fresh)
    monkeypatch.setattr(RewardLearner, "update", seeded_update)


def test_every_bundled_config_is_under_contract():
    assert SMALL.keys() == trl_unlearn.configs().keys()


@pytest.mark.parametrize("name", [*SMALL, "own_method"])
def test_it_repeats_resumes_moves_forgets_and_exports(name, tmp_path, tiny_model, request):
    """One test, so that each clause builds on the runs of the last."""
    given = (name, SMALL[name]) if name in SMALL else (request.getfixturevalue(name),)
    config = load_config(*given)
    kind = "gpt2" if config.method == "dpo" else "bert"
    is_text = config.method in ("reward", "dpo") and config.reward.backbone is not None
    folders = (tmp_path / f"run{number}" for number in itertools.count())

    def train(*more, **options):
        backbone = {"reward.backbone": tiny_model(kind)} if is_text else {}
        return trl_unlearn.train(*given, backbone, *more, out=next(folders), **options)

    first, stopped = train(), train(callback=lambda _report: False)
    # A Gaussian posterior's first report may come only once it has converged.
    assert summary(first)["finished"]
    assert not summary(stopped)["finished"] or config.method == "bayes"
    run = shutil.move(stopped, tmp_path / "moved")
    trl_unlearn.resume(run)
    assert (model_bytes(run), curves(run)) == (model_bytes(first), curves(first))
    assert type(trl_unlearn.load(run)) is type(trl_unlearn.load(first))

    if config.value_of("privacy.epsilon"):
        assert trl_unlearn.forget(run, "0")["guarantee"] == "certified"
        assert model_bytes(run) == model_bytes(first)
    elif config.method not in OWN_METHODS:
        before = contents(run)
        with pytest.raises(NeedsConsentError, match="steps"):
            trl_unlearn.forget(run, "0")
        assert contents(run) == before
    method = {"method": "retrain"} if config.method == "bayes" else {}
    receipt = trl_unlearn.forget(run, "0", retrain=True, **method)
    assert (receipt["forgotten"] + receipt["refitted"], receipt["guarantee"]) == (1, "exact")
    if config.method != "noisy":  # That is equal in distribution: see test_coupling.
        assert not differences(run, train({"exclude_users": ["0"]}))
        assert model_bytes(run) != model_bytes(first)
    assert trl_unlearn.forget(run, "0")["already_forgotten"] == 1

    # A model that is made of people's rows needs them, and any other does without private/.
    if not (has_rows := RunFolder(run).model_rows.exists()):
        shutil.rmtree(run / "private")
    exported = trl_unlearn.export(run, with_personal_data=has_rows)
    assert (exported / "README.md").read_text().strip()
    same_answers(run, exported)


def _votes(path, users):
    owners = np.array(ROSTER * 2)
    chosen, rejected = np.random.default_rng(len(path.name)).normal(size=(2, len(owners), 3))
    stays = np.isin(owners, list(filter(None, users)))
    np.savez(path, chosen=chosen[stays], rejected=rejected[stays], user_id=owners[stays])
    return str(path)


def _without(kind, folder, absent):
    """Settings, and files at the same paths each time, in which these people never were."""
    roster = [None if user in absent else user for user in ROSTER]
    rows = [row for row in logged_rows() if row["user_id"] not in absent]
    log = write_csv(folder / "log.csv", rows)
    acting = {"env.id": "toys:Clinic", "roster": roster}
    if kind == "logged":
        return SETTINGS[kind] | {"data.path": log}
    if kind == "source":
        return TINY | acting | {"transfer": {"source.path": log, "pretrain": 20}}
    if kind == "votes":
        files = {key: _votes(folder / f"{key}.npz", roster) for key in ("path", "test_path")}
        return {"method": "reward", "device": "cpu", "steps": 3, "data": files}
    return SETTINGS[kind] | acting


@pytest.mark.parametrize("kind", [*KINDS, "source", "votes"])
def test_every_stored_value_is_that_of_a_run_on_inputs_without_the_person(kind, train, tmp_path):
    run = train(_without(kind, tmp_path, []), "seeds=[0,1]")
    fresh = train(_without(kind, tmp_path, [MARKED]), "seeds=[0,1]")
    assert differences(run, fresh)
    assert trl_unlearn.forget(run, MARKED, retrain=True)["guarantee"] == "exact"
    assert not differences(run, fresh)


def test_the_comparison_finds_a_snapshot_that_was_left(train, tmp_path, monkeypatch):
    run, fresh = (train(_without("logged", tmp_path, absent)) for absent in ([], [MARKED]))
    clean_stops = ShardedRevision._clean_stops
    monkeypatch.setattr(
        ShardedRevision,
        "_clean_stops",
        lambda own, *how: own._stops[: len(clean_stops(own, *how)) + 1],
    )
    trl_unlearn.forget(run, MARKED)
    assert any("snapshots" in name for name in differences(run, fresh))
