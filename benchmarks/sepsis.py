"""Every learner that can forget, on ICU-Sepsis, with one patient as one person.

python benchmarks/sepsis.py DATA [LEARNER...]

DATA has icu_sepsis/dynamics.npz. A return is the trained policy's exact chance of survival.
"""

import sys
from pathlib import Path

import numpy as np
import pyarrow
from common import PLAIN_DQN, RESULTS, kept_run, print_table, with_interval
from pyarrow import parquet

import trl_unlearn

PATIENTS, HORIZON = 200_000, 40
# The states from here on are death, survival, and what follows either.
ENDED = 713
TUNING_SEED = 100

# A linear network on one-hot states is a table. Both kinds of shard make 2,000 updates.
TABLE = "network.hidden=[] gamma=1 batch_size=512 dqn.loss=mse dqn.double=true eval.every=0"
LOGGED = f"{TABLE} steps=2000 dqn.target_every=30 unlearning.slices=4"
ONLINE = (
    f"{PLAIN_DQN} {TABLE} method=sharded steps=1_840_000 dqn.buffer_size=230_000 "
    "dqn.n_step=1 dqn.train_every=1150 dqn.updates=10 dqn.target_every=3450"
)
COUNTS = (
    f"steps={PATIENTS * HORIZON} planner.horizon={HORIZON} eval.every=0 "
    "unlearning.release=epochs unlearning.leaf=50_000"
)
NOISE = [f"unlearning.clip={clip} planner.exploration={e}" for clip in (1, 3) for e in (0.3, 1)]
# Each learner's title, config, settings, four trials, and number of reported seeds.
LEARNERS = {
    "logged": (
        "Sharded, on the clinicians' log",
        "exact_dqn_logged",
        LOGGED,
        [f"conservatism={weight} gamma={gamma}" for weight in (0.03, 0.1) for gamma in (1, 0.97)],
        10,
    ),
    "bold": (
        "The same, without conservatism",
        "exact_dqn_logged",
        f"{LOGGED} conservatism=0",
        [f"lr={lr} gamma={gamma}" for lr in (1e-3, 3e-3) for gamma in (1, 0.97)],
        3,
    ),
    "online": (
        "Sharded, acting",
        "dqn",
        ONLINE,
        [f"exploration.end={end} gamma={gamma}" for end in (0.3, 1) for gamma in (1, 0.97)],
        3,
    ),
    "plain": (
        "Plain UCB-VI, which retrains",
        "exact_riverswim",
        f"{COUNTS} unlearning.rho=null",
        [f"planner.sampling_bonus={b} planner.exploration={e}" for b in (0, 0.1) for e in (0.3, 1)],
        3,
    ),
    "noisy": ("Noisy UCB-VI, rho 0.1", "exact_riverswim", COUNTS, NOISE, 3),
    "codes": ("The same, on 16 codes", "exact_riverswim", f"{COUNTS} encoder.codes=16", NOISE, 3),
}


class Sepsis:
    def __init__(self, data):
        self.path = (data / "icu_sepsis" / "dynamics.npz").resolve()
        with np.load(self.path) as arrays:
            self.moves, self.start = arrays["tx_mat"], arrays["d_0"]
            self.rewards = (self.moves * arrays["r_mat"]).sum(-1)
            self.clinicians = arrays["expert_policy"]
            self.features = arrays["state_cluster_centers"]

    def value(self, policy):
        moves = np.einsum("sa,sat->st", policy, self.moves)[:ENDED, :ENDED]
        paid = (policy * self.rewards).sum(1)[:ENDED]
        return float(self.start[:ENDED] @ np.linalg.solve(np.eye(ENDED) - moves, paid))

    def env(self, **kwargs):
        return {"id": "trl_unlearn/TabularMdp-v0", "kwargs": {"path": str(self.path), **kwargs}}

    def clinicians_log(self, seed, patients=PATIENTS):
        """Write this seed's log of patients under the clinicians' policy, and return its path."""
        path = RESULTS / f"sepsis-{patients}-{seed}.parquet"
        if path.exists():
            return str(path)
        rng, steps = np.random.default_rng(seed), []

        def draw(chances, rows):
            """Sample a column for each of `rows` in one search, by offsetting each row's CDF."""
            sums = chances.cumsum(1) / np.maximum(chances.sum(1, keepdims=True), 1e-300)
            ladder = (sums + np.arange(len(sums))[:, None]).ravel()
            return np.searchsorted(ladder, rows + rng.random(len(rows)), "right") % sums.shape[1]

        patient = np.arange(patients)
        state = draw(self.start[None], np.zeros(patients, int))
        while len(patient):
            action = draw(self.clinicians, state)
            reached = draw(self.moves.reshape(-1, len(self.start)), state * 25 + action)
            steps.append([patient, state, action, reached == ENDED + 1, reached, reached >= ENDED])
            patient, state = patient[reached < ENDED], reached[reached < ENDED]
        names = ["user_id", "obs_0", "action", "reward", "next_obs_0", "terminated"]
        columns = [np.concatenate(each).astype(int) for each in zip(*steps, strict=True)]
        RESULTS.mkdir(parents=True, exist_ok=True)
        parquet.write_table(pyarrow.table(columns, names), path)
        return str(path)

    def score(self, name, trial, seed):
        _, config, settings, *_ = LEARNERS[name]
        has_codes = name == "codes"
        task = {"env": self.env(**{"features": "state_cluster_centers"} if has_codes else {})}
        if config == "exact_dqn_logged":
            task["data.path"] = self.clinicians_log(seed)

        def survival(run):
            agent = trl_unlearn.load(run)
            states = self.features if has_codes else range(len(self.start))
            return {"return": self.value(np.eye(25)[[agent.act(state) for state in states]])}

        overrides = f"{settings} {trial} seed={seed}".split()
        return kept_run(survival, config, task, overrides)["return"]


def main(data, *names):
    task, rows = Sepsis(Path(data)), []
    print(f"The clinicians' policy: {task.value(task.clinicians):.3f}")
    for name in names or LEARNERS:
        title, *_, trials, seeds = LEARNERS[name]
        tried = {trial: task.score(name, trial, TUNING_SEED) for trial in trials}
        print(name, tried, flush=True)
        best = max(tried, key=tried.__getitem__)
        returns = [task.score(name, best, seed) for seed in range(seeds)]
        rows.append([title, with_interval(returns, 3), f"{min(returns):.3f}", seeds, best])
    print_table(["learner", "return", "worst", "seeds", "chosen"], rows)


if __name__ == "__main__":
    main(*sys.argv[1:])
