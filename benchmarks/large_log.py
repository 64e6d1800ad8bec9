"""The time and the memory that `exact_logged` takes to train on a large log, and to forget.

python benchmarks/large_log.py [PEOPLE [FORM...]]

Each person has 100 rows. The `named` form has five numbers, a category and words for actions, and
the `numbered` form has whole transitions of eight numbers.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow
from common import measured_command, print_table
from pyarrow import parquet

STEPS, PEOPLE_PER_PART = 100, 5_000


def rows_of(people, form):
    rng = np.random.default_rng(people.start)
    seen = rng.standard_normal((len(people), STEPS + 1, 8), np.float32)
    before, after = (part.reshape(-1, 8) for part in (seen[:, :-1], seen[:, 1:]))
    action, time = rng.integers(4, size=len(before)), np.tile(np.arange(STEPS), len(people))
    shared = {"user_id": np.repeat(people, STEPS), "reward": before[np.arange(len(before)), action]}
    if form == "named":
        words, towns = np.array([["stop", "lower", "keep", "raise"], ["Hull", "York"] * 2])
        own = {
            "time": time,
            "town": towns[rng.integers(2, size=len(time))],
            "action": words[action],
        }
        return shared | own | {f"test_{at}": before[:, at] for at in range(5)}
    own = {"action": action, "terminated": time == STEPS - 1}
    pairs = ("obs", before), ("next_obs", after)
    return shared | own | {f"{name}_{at}": x[:, at] for name, x in pairs for at in range(8)}


def measure(people, form):
    with tempfile.TemporaryDirectory() as folder:
        (log := Path(folder, "log")).mkdir()
        for start in range(0, people, PEOPLE_PER_PART):
            own = range(start, min(start + PEOPLE_PER_PART, people))
            parquet.write_table(pyarrow.table(rows_of(own, form)), log / f"{start:09}.parquet")
        run = Path(folder, "run")
        train = measured_command("train", "exact_logged", f"data.path={log}", "--out", run)
        print(form, "train", train[1:], file=sys.stderr, flush=True)
        forget = measured_command("forget", run, "--user", 123)
    return [
        form,
        *(f"{seconds:.0f} s, {peak / 1e3:.1f} GB" for _, seconds, peak in (train, forget)),
    ]


if __name__ == "__main__":
    count, *forms = sys.argv[1:] or ["100000"]
    rows = [measure(int(count), form) for form in forms or ("named", "numbered")]
    print_table(["form", "train", "forget"], rows)
