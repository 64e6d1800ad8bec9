"""Short runs of each learner that can forget, all with the same people."""

import csv

import numpy as np
from helpers import contents
from toys import Clinic

MARKED = Clinic.MARKED
ROSTER = ["ann", "007", "bob", "7", MARKED, "ann", "cy", "di", "ed", "flo", MARKED, "gus", "hal"]
COLUMNS = "user_id episode obs_0 obs_1 action reward next_obs_0 next_obs_1 terminated truncated"

# Snapshots fall inside episodes and between bursts, and replay wraps round.
SHARDS = {
    "device": "cpu",
    "steps": 150,
    "batch_size": 8,
    "env.id": "toys:Clinic",
    "network.hidden": [12],
    "dqn": {"warmup": 3, "train_every": 4, "target_every": 9, "buffer_size": 19, "n_step": 2},
    "eval": {"every": 70, "episodes": 2},
    "unlearning.shards": 3,
    "unlearning.snapshot_every": 35,
}
SOURCE = {
    "transfer": {"mode": "rwt", "source.id": "toys:Clinic", "ratio": 2},
    "unlearning.pretrain": 12,
}
SETTINGS = {
    "sharded": SHARDS | {"method": "sharded", "roster": ROSTER},
    "transfer": SHARDS | SOURCE | {"method": "sharded", "roster": ROSTER},
    "logged": SHARDS | {"method": "logged", "unlearning.slices": 3},
    "noisy": {
        "method": "noisy",
        "device": "cpu",
        "steps": 150,
        "roster": ROSTER,
        "env.id": "toys:Clinic",
        "planner": {"horizon": 4, "exploration": 0.2},
        "encoder": {"codes": 3, "episodes": 10},
        "unlearning.leaf": 3,
        "unlearning.rho": None,  # Without noise, a deletion too can be compared bit for bit.
        "eval": {"every": 70, "episodes": 2},
        "log.every": 35,
    },
}
KINDS = list(SETTINGS)


def logged_rows(roster=ROSTER):
    env, rng, rows = Clinic(), np.random.default_rng(0), []
    for episode, user in enumerate(roster):
        seen, _ = env.reset(seed=episode, options={"user_id": user})
        ended = False
        while not ended:
            action = int(rng.integers(2))
            reached, paid, ended, cut, _ = env.step(action)
            cells = [user, episode, *seen.tolist(), action, paid, *reached.tolist(), ended, cut]
            rows.append(dict(zip(COLUMNS.split(), cells, strict=True)))
            seen = reached
    return rows


def write_csv(path, rows):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return str(path)


def settings_of(kind, folder, roster=ROSTER):
    if kind == "logged":
        return SETTINGS[kind] | {"data.path": write_csv(folder / "log.csv", logged_rows(roster))}
    return SETTINGS[kind] | {"roster": roster}


def traces(run):
    """Which of the marked person's id and values the folder holds, in any of their forms."""
    needles = {"id": [MARKED.encode(), MARKED.encode().hex().encode()]}
    for name, value in (("observation", Clinic.SEEN), ("reward", Clinic.PAID)):
        needles[name] = [value.tobytes(), np.float64(value).tobytes(), str(value)[:8].encode()]
    files = [str(path.relative_to(run)).encode() + held for path, held in contents(run).items()]
    return {name for name, forms in needles.items() if any(n in f for n in forms for f in files)}
