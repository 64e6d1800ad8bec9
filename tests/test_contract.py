"""What holds of every bundled config."""

import itertools
import shutil

import numpy as np
import pytest
from contract_helpers import SMALL
from export_helpers import same_answers
from helpers import contents, curves, model_bytes, summary

import trl_unlearn
from trl_unlearn.configs.loading import load_config
from trl_unlearn.core import seeding
from trl_unlearn.core.errors import NeedsConsentError
from trl_unlearn.forgetting.sums import NoisySums
from trl_unlearn.rewards.learner import RewardLearner

pytestmark = pytest.mark.usefixtures("brief_tuning", "noise_by_step")

OWN_METHODS = ("sharded", "logged", "noisy", "bayes")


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

    monkeypatch.setattr(NoisySums, "release", seeded_release)
    monkeypatch.setattr(seeding, "secret_generator", lambda: secret)
    monkeypatch.setattr(RewardLearner, "update", seeded_update)


def test_every_bundled_config_is_under_contract():
    assert SMALL.keys() == trl_unlearn.configs().keys()


@pytest.mark.parametrize("name", SMALL)
def test_it_repeats_resumes_moves_forgets_and_exports(name, tmp_path, tiny_model):
    """One test, so that each clause builds on the runs of the last."""
    config = load_config(name, SMALL[name])
    is_text = config.method == "reward" and config.reward.backbone is not None
    folders = (tmp_path / f"run{number}" for number in itertools.count())

    def train(*more, **options):
        backbone = {"reward.backbone": tiny_model("bert")} if is_text else {}
        return trl_unlearn.train(name, SMALL[name], backbone, *more, out=next(folders), **options)

    first, stopped = train(), train(callback=lambda _report: False)
    # A Gaussian posterior's first report may come only once it has converged.
    assert summary(first)["finished"]
    assert not summary(stopped)["finished"] or config.method == "bayes"
    run = shutil.move(stopped, tmp_path / "moved")
    trl_unlearn.resume(run)
    assert (model_bytes(run), curves(run)) == (model_bytes(first), curves(first))
    assert type(trl_unlearn.load(run)) is type(trl_unlearn.load(first))

    if config.method not in OWN_METHODS:
        before = contents(run)
        with pytest.raises(NeedsConsentError, match="steps"):
            trl_unlearn.forget(run, "0")
        assert contents(run) == before
    method = {"method": "retrain"} if config.method == "bayes" else {}
    receipt = trl_unlearn.forget(run, "0", retrain=True, **method)
    assert (receipt["forgotten"], receipt["guarantee"]) == (1, "exact")
    if config.method != "noisy":  # That is equal in distribution: see test_coupling.
        assert model_bytes(run) == model_bytes(train({"exclude_users": ["0"]}))
        assert model_bytes(run) != model_bytes(first)
    assert trl_unlearn.forget(run, "0")["already_forgotten"] == 1

    shutil.rmtree(run / "private")
    exported = trl_unlearn.export(run)
    assert (exported / "README.md").read_text().strip()
    same_answers(run, exported)
