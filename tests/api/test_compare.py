import csv
import io
import json
import shutil

import numpy as np
import pytest
from helpers import TESTS, contents, run_python, summary
from PIL import Image

from trl_unlearn import UserError
from trl_unlearn.api.comparing import plotting
from trl_unlearn.api.comparing.command import compare
from trl_unlearn.core.interfaces import Metrics
from trl_unlearn.ops.curves import aligned
from trl_unlearn.ops.intervals import bootstrap_interval, interquartile_mean
from trl_unlearn.store.events import EventLog
from trl_unlearn.store.run_folder import RunFolder

STORED = TESTS / "stored_runs"


@pytest.fixture
def made(tmp_path):
    """A run whose curve is `points`, or rises to that number at step 20. A list is of seeds."""

    def make(name, points, tag="eval/return", saved=None, **config):
        (path := tmp_path / name).mkdir(parents=True)
        if isinstance(points, list):
            for seed, own in enumerate(points):
                make(f"{name}/seed_{seed}", own, tag, saved, seed=seed, **config)
            config["seeds"] = list(range(len(points)))
        (path / "config.yaml").write_text(json.dumps({"device": "cpu"} | config))
        if isinstance(points, list | None):
            return path
        points = points if isinstance(points, dict) else {10: points / 2, 20: points}
        log, step = EventLog(path, {}), saved or max(points)
        for at, value in points.items():
            log.write(at, Metrics({tag: value, "train/return": -value}))
        metrics = {tag: points[step], "train/return": -points[step]}
        RunFolder(path).write_summary({"step": step, "finished": not saved, "metrics": metrics})
        return path

    return make


def figures(result):
    return {row["name"]: (len(row["seeds"]), row["iqm"]) for row in result["rows"]}


def says(result, words):
    return any(words in note for note in result["notes"])


@pytest.mark.parametrize(
    ("values", "expected"),
    [([7], 7), ([1, 2, 9], 4), ([100, 1, 3, 2], 2.5), ([-50, 0, 1, 2, 3, 6, 7, 900], 3)],
)
def test_the_interquartile_mean_drops_a_quarter_at_each_end(values, expected):
    assert interquartile_mean(values) == expected


def test_the_interval_is_that_of_all_resamples():
    # Of the 27 resamples of (0, 0, 3), 8 have the mean 0, 12 have 1, 6 have 2 and one has 3.
    assert bootstrap_interval([0, 0, 3], 0.8) == (0, 2)
    assert bootstrap_interval([0, 0, 3], 0.2) == (1, 1)
    assert bootstrap_interval([0, 0, 3]) == (0, 3)
    # Of the 256 of (0, 0, 0, 8), 189 give 0, 54 give 4 and 13 give 8. A mean would give 2 and 6.
    assert bootstrap_interval([0, 0, 0, 8], 0.6) == (0, 4)
    assert bootstrap_interval([5, 5]) == (5, 5)
    assert bootstrap_interval([5]) is None


def test_the_interval_depends_on_the_values_alone():
    values = np.random.default_rng(1).normal(size=(9, 3))
    low, high = bootstrap_interval(values)
    assert bootstrap_interval(values[::-1, 2]) == pytest.approx((low[2], high[2]))


def test_curves_are_aligned_on_measured_values():
    steps, values = aligned([{1: 10, 4: 40, 6: 60}, {2: 2, 5: 5}], 10)
    assert (steps.tolist(), values.tolist()) == ([2, 4, 5, 6], [[10, 40, 40, 60], [2, 2, 5, 5]])
    assert aligned([{at: at for at in range(101)}], 3)[1].tolist() == [[0, 50, 100]]


def test_a_row_has_the_figures_of_its_seeds(made):
    result = compare(made("a", [2, 4, 6, 100]), str(made("b", 0.1, lr=0.5)))
    several, one = result["rows"]
    assert (result["metric"], result["unit"]) == ("eval/return", "environment steps")
    assert (several["curve"]["step"], several["curve"]["iqm"]) == ([10, 20], [2.5, 5])
    assert (several["low"], several["high"]) == bootstrap_interval([2, 4, 6, 100])
    assert [each["value"] for each in several["seeds"]] == [2, 4, 6, 100]
    assert (one["iqm"], one["low"], one["high"]) == (0.1, None, None)
    assert says(result, "One seed gives no interval")


def test_runs_that_differ_only_in_seed_are_one_row(made):
    runs = [made("a", 1), made("other", 9, lr=0.5), made("b", 3, seed=1, device="auto")]
    assert figures(compare(runs)) == {"a and 1 more": (2, 2), "other": (1, 9)}
    assert list(figures(compare(runs, separate=True))) == ["a", "other", "b"]


def test_no_seed_counts_twice(made):
    run = made("a", [1, 3])
    assert figures(compare(run, run, run / "seed_0" / "..")) == {"a": (2, 2)}
    result = compare(run, run / "seed_1")
    assert figures(result) == {"a": (2, 2), "a/seed_1": (1, 3)}
    assert says(result, "repeat a seed")
    globbed = [each / f"seed_{seed}" for each in (run, made("b", [5, 7])) for seed in (0, 1)]
    assert list(figures(compare(globbed)).values()) == [(2, 2), (2, 6)]


def test_a_run_that_forgot_is_not_pooled_with_one_that_did_not(made):
    forgot = made("forgot", 3, seed=1)
    shutil.copytree(STORED / "format_1_noisy" / "private", forgot / "private")
    assert len(compare(made("a", 1), forgot)["rows"]) == 2


def test_folders_with_one_name_are_told_apart(made):
    runs = made("old/x/run", 1), made("new/x/run", 2, lr=0.5), made("y/run", 3, lr=0.1)
    assert list(figures(compare(runs))) == ["old/x/run", "new/x/run", "y/run"]


def test_a_sweep_is_named_by_its_grid_and_pooled_over_seeds(made, tmp_path):
    for at, (lr, seed) in enumerate([(0.1, 0), (0.1, 1), (0.2, 0), (0.2, 1), (0.3, 0)]):
        made(f"grid/run_{at}", None if lr == 0.3 else at, lr=lr, seed=seed)
    (sweep := tmp_path / "grid").joinpath("sweep.json").write_text("{}")
    result = compare(sweep)
    assert figures(result) == {"lr=0.1": (2, 0.5), "lr=0.2": (2, 2.5)}
    assert says(result, "lr=0.3 is left out")
    assert list(figures(compare(sweep, made("a", 1))))[1:] == ["grid: lr=0.2", "a"]
    assert len(figures(compare(sweep, separate=True))) == 4


def test_unfinished_seeds_are_read_at_one_saved_step(made):
    stopped = made("a", {10: 1, 20: 2, 30: 50}, saved=20), made("b", {20: 4, 40: 90}, seed=1)
    result = compare(stopped)
    (row,) = result["rows"]
    assert (row["step"], row["iqm"], row["finished"]) == (20, 3, False)
    assert says(result, "unfinished")


def test_runs_of_different_lengths_can_be_read_at_one_step(made):
    runs = made("short", 2), made("long", {20: 3, 90: 8}, lr=0.5), made("late", {90: 1}, lr=0.1)
    assert says(compare(runs), "--step 20")
    result = compare(runs, step=25)
    assert figures(result) == {"short": (1, 2), "long": (1, 3), "late": (0, None)}
    assert says(result, "late has no eval/return by step 25")


def test_the_default_metric_is_one_that_all_have(made):
    runs = made("a", 2), made("no_eval", 3, "train/loss", lr=0.5)
    result = compare(runs)
    assert (result["metric"], result["rows"][0]["iqm"]) == ("train/return", -2)
    assert says(result, "Not every run was evaluated")
    assert figures(compare(runs, metric="eval/return")) == {"a": (1, 2), "no_eval": (0, None)}


def test_a_loss_is_the_default_only_within_one_method(made):
    runs = [made(method, 1, "train/loss", method=method) for method in ("reward", "bayes")]
    for run in runs:
        RunFolder(run).write_summary(summary(run) | {"metrics": {"train/loss": 1}})
    assert compare(runs[0])["metric"] == "train/loss"
    with pytest.raises(UserError, match="choose a --metric; all have train/loss"):
        compare(runs)


def test_a_seed_that_ends_on_no_number_is_named_and_not_hidden(made):
    result = compare(made("a", [2, 4, {10: 7, 20: float("nan")}]))
    assert figures(result) == {"a": (2, 3)}
    assert says(result, "for 1 of its 3 seeds")


def test_what_could_mislead_is_noted(made):
    best = made("a", {10: 9, 20: 2}, eval={"keep_best": True}, env={"id": "Acrobot-v1"})
    result = compare(best, made("b", 1, eval={"keep_best": False}))
    assert result["rows"][0]["iqm"] == 2
    assert says(result, "keep_best (a)")
    assert says(result, "differ in env.id")


def test_without_whole_events_the_summary_gives_the_last_figure(made):
    run = made("a", [2, 4])
    (cut,), (lost,) = (run.glob(f"seed_{seed}/events.*") for seed in (0, 1))
    cut.write_bytes(cut.read_bytes()[:-9])
    lost.unlink()
    (row,) = compare(run)["rows"]
    assert (row["curve"]["step"], row["iqm"]) == ([20], 3)


@pytest.mark.parametrize(
    ("name", "metric"),
    [
        ("format_1_rwt_dqn", "eval/return"),
        ("format_1_sharded", "eval/return"),
        ("format_1_noisy", "eval/return"),
        ("format_1_reward_sparse", "eval/accuracy"),
        ("format_1_bayes_flow", "train/elbo"),
    ],
)
def test_each_kind_of_stored_run_is_read_and_left_as_it_was(name, metric):
    before = contents(run := STORED / name)
    result = compare(run)
    assert result["metric"] == metric
    assert result["rows"][0]["iqm"] == pytest.approx(summary(run)["metrics"][metric])
    assert contents(run) == before


def test_the_command_prints_and_writes_the_same_figures(made, command, tmp_path):
    made("=1+$\\bad{$\x1b[2J", [1, 3]), made("b", 1234.5, lr=0.5)
    (tmp_path / "README.md").touch()
    given = sorted(path.name for path in tmp_path.iterdir())
    status, text, _ = command("compare", *given, "--out", "report")
    assert (status, "\x1b" in text, "README.md is left out" in text) == (0, False, True)
    assert [line.split()[1:] for line in text.splitlines()[2:4]] == [
        ["2", "20", "2", "1", "to", "3"],
        ["1", "20", "1,234", "-"],
    ]
    printed = command("compare", *given, "--csv")[1]
    assert printed == (tmp_path / "report" / "compare.csv").read_text()
    first, second = csv.DictReader(io.StringIO(printed))
    assert (first["name"][:3], first["high"], second["high"]) == ("'=1", "3.0", "")
    stored = json.loads((tmp_path / "report" / "compare.json").read_text())
    assert json.loads(command("compare", *given, "--json")[1]) == stored | {"files": []}
    assert Image.open(tmp_path / "report" / "compare.png").width > 1000


def test_the_plot_has_a_band_and_a_bar_only_where_there_is_an_interval(made):
    curves, finals = plotting.draw(compare(made("_a", [2, 6]), made("b", 1, lr=0.5))).axes
    assert [line.get_ydata().tolist() for line in curves.lines] == [[2, 4], [0.5, 1]]
    ((band,), (bar,)) = curves.collections, finals.patches
    assert set(band.get_paths()[0].vertices[:, 1]) == {1, 3, 2, 6}
    assert (bar.get_x(), bar.get_width()) == (2, 4)
    assert [each.get_text() for each in finals.get_yticklabels()] == ["_a\n2 seeds", "b\n1 seed"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["a", "gone"], "gone is not a run folder: it does not exist"),
        (["."], "it has no config.yaml"),
        (["new"], "no run has saved any figures"),
        (["a", "--metric", "eval/retrun"], "did you mean 'eval/return'"),
        (["a", "--metric", "score"], "they have eval/return, train/return"),
        (["a", STORED / "format_1_reward_sparse"], "choose a --metric"),
        (["a", "--step", 0], "1 or more"),
        (["a", "--step", 5], "no run has a finite eval/return by step 5"),
        (["a", "--json", "--csv"], "choose --json or --csv"),
        (["a", "--out", "a/private/plots"], "is inside the run"),
        (["a", "--out", "plot.jpg"], "should be a folder, or end in .png"),
        (["a", "--out", "new/config.yaml/a.csv"], "cannot write"),
    ],
)
def test_a_mistake_gets_one_line_and_changes_nothing(made, command, tmp_path, arguments, message):
    made("a", 1), made("new", None)
    before = contents(tmp_path)
    status, text, error = command("compare", *arguments)
    assert (status, text, error.count("\n")) == (2, "", 1)
    assert message in error
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("file", "text", "message"),
    [
        ("summary.json", '{"format_version": 1, "metrics": []}', "summary.json is damaged"),
        ("summary.json", '{"format_version": 99}', "upgrade"),
        ("config.yaml", "steps: many", r"config\.yaml"),
        (".forgetting/remove.json", "[", r"remove\.json is damaged"),
    ],
)
def test_a_folder_that_cannot_be_trusted_is_refused(made, file, text, message):
    (path := made("a", 1) / file).parent.mkdir(exist_ok=True)
    path.write_text(text)
    with pytest.raises(UserError, match=message):
        compare(path.parents[file.count("/")])


def test_it_needs_no_torch():
    script = (
        "import sys, trl_unlearn.cli; trl_unlearn.compare(sys.argv[1]);"
        "print({'torch', 'matplotlib'} & set(sys.modules))"
    )
    assert run_python("-c", script, STORED / "format_1_rwt_dqn").stdout == "set()\n"


@pytest.mark.parametrize("name", ["table.csv", "table.json"])
def test_it_overwrites_its_own_table_and_no_other(made, tmp_path, name):
    run, out = made("a", 1), tmp_path / name
    assert compare(run, out=out) == compare(run, out=out)
    out.write_text("user_id,age\nann,30\n")
    with pytest.raises(UserError, match="is not a comparison"):
        compare(run, out=out)
    assert "ann" in out.read_text()
