"""The time and memory of fitting and forgetting, on moons, banknote and all of the flights.

python benchmarks/bayes_speed.py DATA
"""

import gzip
import itertools
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
from bayes_cases import BANKNOTE, CPU, FLIGHTS, KINDS, SEEDS, Case, case
from common import config_of, measured_command, print_table, timed

import trl_unlearn
from trl_unlearn.configs.bayes import BayesConfig
from trl_unlearn.configs.loading import load_config, to_yaml
from trl_unlearn.core.table_source import TableSource
from trl_unlearn.data.features import ColumnLayout, read_features
from trl_unlearn.methods.bayes.specs import plan
from trl_unlearn.methods.user_objects import UserObjects

INDUCING = 512
# Each column's range, from the data set's description and not from its rows.
RANGES = [(1, 12), (1, 31), (0, 6), (0, 30), (20, 400), (80, 3000), (300, 1440), (0, 1440)]


def ids_file(folder, marks):
    (folder / "ids.txt").write_text("\n".join(map(str, np.flatnonzero(marks))))
    return folder / "ids.txt"


def repair(data):
    """Print median in-memory times over the erased sets. A flow gets only two of each kind."""
    rows = []
    for name in ("moons", "banknote"):
        for posterior in ("diagonal", "full", "flow"):
            own, seconds = case(name, data, posterior), []
            full = own.full
            for kind, seed in itertools.product(KINDS, SEEDS[:2] if posterior == "flow" else SEEDS):
                erased, remaining = own.split(kind, seed)
                ours = timed(own.unlearner.without, full, erased, remaining)[1]
                seconds.append([ours, timed(own.unlearner.train, remaining)[1]])
            rows.append(
                [f"{name}, {posterior}", *(f"{each:.2g}" for each in np.median(seconds, 0))]
            )
    print_table(["seconds", "repair", "retraining"], rows)


def banknote(data, folder):
    users, rows = ids_file(folder, np.random.default_rng(0).permutation(1372) < 412), []
    for config, posterior in (
        ("bayes_logistic", "full"),
        ("bayes_logistic", "flow"),
        ("bayes_gp", "full"),
    ):
        run = folder / f"{config}-{posterior}"
        keys = f"data.path={data / BANKNOTE}", "data.target=class", f"model.posterior={posterior}"
        fit = measured_command("train", config, *keys, "device=cpu", "--out", run)[1]
        forget = measured_command("forget", run, "--by-row", "--users-file", users)[1]
        rows.append([f"{config}, {posterior}", f"{fit:.1f}", f"{forget:.1f}"])
    print_table(["seconds, with start-up", "train", "forget"], rows)


def flights(data, folder):
    low, high = np.transpose(RANGES)
    points = np.random.default_rng(0).uniform(low, high, (INDUCING, len(low)))
    config = {
        "method": "bayes",
        "device": "cpu",
        "data": {"path": data / FLIGHTS, "target": "arr_delay", "standardise": False},
        "model": {"kind": "gp", "noise": 40},
        "kernel": {"variance": 2500, "lengthscale": (high - low) / 2, "points": points},
    }
    (folder / "flights.yaml").write_text(to_yaml(load_config(config)))
    full, run, refit = folder / "full", folder / "run", folder / "refit"
    _, train_seconds, train_peak = measured_command("train", folder / "flights.yaml", "--out", full)
    table = read_features(TableSource.of(data / FLIGHTS), ColumnLayout("arr_delay"))
    features = np.stack(list(table.columns.values()), 1)
    unlearner = plan(config_of(BayesConfig, config), UserObjects(), CPU)
    erasing = Case(unlearner, table, len(table) // 20)

    erased, remaining = erasing.split("random", SEEDS[0])
    seconds = timed(unlearner.without, unlearner.train(table), erased, remaining)[1]
    print(
        f"In memory: {seconds:.2f} s, and {timed(unlearner.train, remaining)[1]:.1f} s to refit.\n"
    )

    shutil.copytree(full, run)
    users = ids_file(folder, erasing.marks("random", SEEDS[0]))
    _, forget_seconds, forget_peak = measured_command(
        "forget", run, "--by-row", "--users-file", users
    )
    print_table(
        ["command", "seconds, with start-up", "peak MB"],
        [
            ["train", f"{train_seconds:.1f}", f"{train_peak:.0f}"],
            ["forget", f"{forget_seconds:.1f}", f"{forget_peak:.0f}"],
        ],
    )

    with gzip.open(data / FLIGHTS, "rt") as file:
        header, lines, rows = next(file), np.array(list(file), object), []
    for kind in KINDS:
        found = []
        for seed in SEEDS:
            for old in (run, refit):
                shutil.rmtree(old, ignore_errors=True)
            shutil.copytree(full, run)
            erased = np.flatnonzero(erasing.marks(kind, seed))
            receipt, seconds = timed(trl_unlearn.forget, run, erased, by_row=True)
            (folder / "rest.csv").write_text("".join([header, *np.delete(lines, erased)]))
            rest = {"data.path": folder / "rest.csv"}
            _, to_refit = timed(trl_unlearn.train, config, rest, out=refit)
            assert receipt["guarantee"] == "exact"
            some = np.concatenate([features[erased[::10]], features[::100]])
            ours, theirs = (
                trl_unlearn.load(each).predict(some, return_std=True) for each in (run, refit)
            )
            found.append(
                [np.abs(np.subtract(ours, theirs)).max(), seconds, to_refit, to_refit / seconds]
            )
        gaps, *times = np.transpose(found)
        medians = (f"{np.median(each):.1f}" for each in times)
        rows.append([kind, f"{gaps.max():.1e}", *medians, f"{times[2].min():.1f}"])
    print_table(
        ["erased", "largest difference", "forget, s", "refit, s", "ratio", "least ratio"], rows
    )


if __name__ == "__main__":
    repair(sys.argv[1])
    with tempfile.TemporaryDirectory() as scratch:
        banknote(Path(sys.argv[1]), Path(scratch))
        flights(Path(sys.argv[1]), Path(scratch))
