import math
import statistics

import pytest
from forgetting_helpers import MARKED, ROSTER, logged_rows, settings_of, write_csv
from helpers import TINY, contents, curves, stop_at, summary
from scipy import stats

import trl_unlearn
from trl_unlearn.core.interfaces import Metrics
from trl_unlearn.store.events import EventLog, read_events
from trl_unlearn.store.mean_curves import MeanCurves
from trl_unlearn.store.run_folder import RunFolder

SEEDS = "seeds=[0,1,2]"


def assert_is_the_mean(run):
    seeds = [curves(own) for own in sorted(run.glob("seed_*"))]
    expected = {}
    for tag in set.intersection(*map(set, seeds)):
        own = [dict(each[tag]) for each in seeds]
        expected[tag] = [
            (step, pytest.approx(statistics.fmean(c[max(s for s in c if s <= step)] for c in own)))
            for step in sorted(set().union(*own))
            if step >= max(map(min, own))
        ]
    assert expected
    assert curves(run / "mean") == expected


def test_the_mean_grows_in_training_and_is_whole_after_a_stop(tmp_path):
    run, seen = tmp_path / "run", []

    def look(report):
        seen.append(set(curves(run / "mean")))
        return report.step < 50

    trl_unlearn.train(TINY, SEEDS, out=run, callback=look)
    assert "train/exploration" in seen[0]
    assert_is_the_mean(run)
    trl_unlearn.resume(run)
    assert_is_the_mean(run)
    for tag, points in curves(run / "mean").items():
        assert points[-1][1] == pytest.approx(summary(run)["metrics"][tag])
    before = contents(trl_unlearn.resume(run))
    assert contents(trl_unlearn.resume(run)) == before
    assert [each["seed"] for each in trl_unlearn.compare(run)["rows"][0]["seeds"]] == [0, 1, 2]


def test_seeds_that_were_resumed_alone_are_taken_up(train):
    run = train(TINY, "seeds=[0,1]", callback=stop_at(50))
    for own in run.glob("seed_*"):
        trl_unlearn.resume(own)
        assert not (own / "config.tfevents").exists()
    assert_is_the_mean(trl_unlearn.resume(run))


def test_the_mean_waits_for_a_running_seed_but_not_for_a_finished_one(tmp_path):
    seeds = [RunFolder(tmp_path).of_seed(seed) for seed in (0, 1)]
    for own, points in zip(seeds, [{1: 2, 2: 4, 3: 6, 4: 8}, {2: 10}], strict=True):
        own.path.mkdir()
        log = EventLog(own.path, {})
        for step, value in points.items():
            log.write(step, Metrics({"train/return": value}))
    mean = MeanCurves(RunFolder(tmp_path), seeds)
    mean.update()
    assert curves(tmp_path / "mean") == {"train/return": [(2, 7)]}
    seeds[1].write_summary({"step": 2, "finished": True, "metrics": {}})
    mean.update()
    assert curves(tmp_path / "mean") == {"train/return": [(2, 7), (3, 8), (4, 9)]}


def test_the_mean_follows_a_longer_run_an_addition_and_a_deletion(train, tmp_path):
    run = train(settings_of("logged", tmp_path), "seeds=[0,1]")
    assert_is_the_mean(trl_unlearn.resume(run, steps=175))
    batch = write_csv(tmp_path / "more.csv", logged_rows([*ROSTER, "new"])[-3:])
    assert_is_the_mean(trl_unlearn.add(run, batch, steps=35))
    before, (old,) = curves(run / "mean"), (run / "mean").glob("events.out.*")
    trl_unlearn.forget(run, MARKED)
    assert_is_the_mean(run)
    assert curves(run / "mean") != before
    assert not old.exists()


def test_a_private_mean_states_the_sum_and_tells_no_time(train):
    small = {"data.generate": {"users": 300, "pairs": 600}, "steps": 4, "device": "cpu"}
    run = train("reward_sparse", small, "seeds=[0,1]")
    spent = curves(run / "mean")["privacy/epsilon_of_all_seeds"][-1][1]
    assert spent == pytest.approx(summary(run)["privacy"]["all_seeds"]["epsilon"])
    (path,) = (run / "mean").glob("events.out.*")
    assert len({event.wall_time for _, event in read_events(path)}) == 1


def test_the_summary_gives_the_spread(command, tmp_path):
    _, printed, _ = command("train", "dqn", "steps=40", "eval.episodes=1", SEEDS, "--out", "run")
    run = tmp_path / "run"
    values = [summary(own)["metrics"]["eval/return"] for own in run.glob("seed_*")]
    sd = statistics.stdev(values)
    low, high = stats.t.interval(0.95, 2, statistics.fmean(values), sd / math.sqrt(3))
    assert summary(run)["spread"]["eval/return"] == pytest.approx(
        {"sd": sd, "low": low, "high": high}
    )
    assert f"sd {sd:<9.3g} 95% interval {low:.4g} to {high:.4g}" in printed
