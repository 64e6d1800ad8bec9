import io

import pytest
from helpers import TESTS, TINY, TINY_TRANSFER, curves, events, stop_at, summary
from PIL import Image
from tensorboard import plugin_util
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.backend.event_processing.event_file_loader import EventFileLoader
from toys import Counter

import trl_unlearn
from trl_unlearn.store.tags import describe


def test_a_resumed_rwt_run_is_one_run_with_every_curve_rising(train):
    run = trl_unlearn.resume(train("rwt_dqn_grid", TINY_TRANSFER, callback=stop_at(50)))
    board = EventAccumulator(str(run), purge_orphaned_data=False).Reload()
    assert set(board.Tags()["scalars"]) >= {
        *("train/return", "eval/return", "eval/optimality", "train/exploration"),
        *("train/base_loss", "train/correction_loss", "train/correction_size"),
        "time/steps_per_second",
    }
    assert set(board.Tags()["scalars"]) == set(summary(run)["metrics"])
    for tag, last in summary(run)["metrics"].items():
        steps = [point.step for point in board.Scalars(tag)]
        assert steps == sorted(set(steps))
        assert (steps[-1], board.Scalars(tag)[-1].value) == (120, pytest.approx(last))
    assert {path.parent for path in run.rglob("events.out.*")} == {run}


@pytest.mark.parametrize(("size", "dims"), [(5, 1), (4, 2), (3, 4), (100, 2)])
def test_the_grid_has_a_picture_at_each_evaluation(train, size, dims):
    run = train("rwt_dqn_grid", TINY_TRANSFER, {"env.kwargs": {"size": size, "dims": dims}})
    pictures = events(run)["eval/value_and_policy"]
    assert [step for step, _ in pictures] == [0, 40, 80, 120]
    first, *_, last = (Image.open(io.BytesIO(v.image.encoded_image_string)) for _, v in pictures)
    assert first.tobytes() != last.tobytes()


def test_the_config_is_shown_as_text_and_not_as_markup(train):
    note = "```\n\n<b>bold</b> ![x](y) # *z*"
    run = train(TINY, {"env.kwargs.note": note}, env=lambda note: Counter())
    ((_, value),) = events(run)["config"]
    page = plugin_util.markdown_to_safe_html(value.tensor.string_val[0].decode())
    assert "steps: 120" in page
    assert "&lt;b&gt;bold&lt;/b&gt; ![x](y) # *z*" in page


def test_returns_are_those_of_whole_episodes(train):
    logged = curves(train(TINY, "eval.every=0", env=Counter(length=25)))
    assert logged["train/return"] == [(30, 25), (50, 25), (80, 25), (100, 25)]
    assert not any(tag.startswith("eval/") for tag in logged)


def test_every_tag_of_every_kind_of_run_is_explained():
    folders = {path.parent for path in (TESTS / "stored_runs").rglob("events.out.*")}
    tags = {tag for folder in folders for tag in events(folder)}
    assert len(tags) > 20
    assert [tag for tag in tags if not describe(tag)] == []
    assert describe("transfer/weight/source_2") == "An expert's share of Q. This is for source 2."
    assert describe("mine/source_2") == ""


def test_tensorboard_gets_each_explanation_with_the_first_point(train):
    (path,) = train("rwt_dqn_grid", TINY_TRANSFER).glob("events.out.*")
    first = {}
    for event in EventFileLoader(str(path)).Load():
        for value in event.summary.value:
            first.setdefault(value.tag, value.metadata.summary_description)
    assert {"config", "eval/value_and_policy", "train/loss/target_only"} <= set(first)
    assert all(text and text == describe(tag) for tag, text in first.items())


def test_a_bayesian_runs_curves_end_where_its_fit_did(train):
    run = train("bayes_logistic", "device=cpu", "data.generate.rows=60")
    logged = curves(run)
    steps = [step for step, _ in logged["train/elbo"]]
    assert steps == list(range(1, len(steps) + 1))
    assert len(steps) < 50 < summary(run)["step"]
    for tag, last in summary(run)["metrics"].items():
        assert logged[tag][-1] == (steps[-1], pytest.approx(last))

    trl_unlearn.forget(run, "1", method="retrain")
    logged = curves(run)
    steps = [step for step, _ in logged["train/elbo"]]
    assert steps == list(range(1, len(steps) + 1))
    assert [step for step, _ in logged["eval/accuracy"]] == [0, *steps]
