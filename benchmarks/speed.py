"""Steps per second on CartPole with the Zoo's settings: ours, and three other libraries'.

Each run has a new process, held to a core for each thread, and logs to TensorBoard. Imports and
compiling count as start-up. Run it while nothing else runs:
python benchmarks/speed.py [--threads N] [--steps N] [--flushing] [--general] [--rivals NAME ...]
"""

import argparse
import itertools
import statistics

import gymnasium as gym
import torch
from common import config_of, print_table, timed
from racers import installed, race

from trl_unlearn.configs.dqn import DqnConfig
from trl_unlearn.core.codecs import Codecs
from trl_unlearn.core.records import Batch, Weighted
from trl_unlearn.core.spaces import describe
from trl_unlearn.methods.off_policy.algorithms import describe_model
from trl_unlearn.methods.off_policy.dqn import Dqn
from trl_unlearn.methods.user_objects import UserObjects

REPEATS, BATCH, UPDATES_PER_STEP = 3, 64, 0.5
RIVALS = ["SBX", "TorchRL"]


def matrix_rate():
    """Measure the peak float32 operations a second, on large square matrices."""
    square = torch.randn(1024, 1024)
    return 2 * 1024**3 / min(timed(lambda: square @ square)[1] for _ in range(30))


def operations_per_step(width):
    """Count a step's operations: acting, and an update's two forward passes and one backward."""
    first, rest = 4 * width, width * width + width * 2
    return 2 * (BATCH * UPDATES_PER_STEP * (3 * first + 4 * rest) + first + rest)


def update_seconds(width):
    """Time an update of DQN, RWT-DQN and guarded RWT-DQN, TD targets included."""
    env, phases = gym.make("CartPole-v1"), []
    spaces = {
        "observations": describe(env.observation_space),
        "actions": describe(env.action_space),
    }
    size = 1, 16 * BATCH
    seen, reached = torch.randn(2, *size, 4)
    rows = Batch(seen, torch.randint(2, size), torch.ones(size), torch.full(size, 0.99), reached)
    for transfer in ({}, {"mode": "rwt"}, {"mode": "rwt", "guard": True}):
        source = {"source.id": "CartPole-v1"} if transfer else {}
        config = config_of(
            DqnConfig,
            "dqn_cartpole",
            {"network.hidden": [width] * 2, "transfer": transfer | source},
        )
        description = describe_model(config, Codecs.from_description(spaces))
        networks = Dqn().networks(description, [0], UserObjects(), torch.device("cpu"))
        learner = Dqn().learner(config, networks, offline=False)
        sources = [Weighted(rows)] if transfer else []
        phases.append(lambda learner=learner, sources=sources: learner.update(rows, sources, 16))
    times = [[timed(phase)[1] / 16 for phase in phases] for _ in range(60)]
    return [statistics.median(own) for own in zip(*times, strict=True)]


def race_the_general_config(peers, steps, threads):
    """Print the speed of `dqn`, and of peers with the same layers and updates but no extras."""
    speeds = {library: [] for library in (*peers, "trl_unlearn")}
    for seed, library in itertools.product(range(REPEATS), speeds):
        speeds[library].append(race(library, None, [seed], steps, threads)["speed"])
    theirs = statistics.median(speeds[peers[0]])
    rows = [
        [name, spread(own), f"{statistics.median(own) / theirs:.1f}"]
        for name, own in speeds.items()
    ]
    print_table(["as `dqn`", "steps/s", "multiple"], rows)


def spread(speeds):
    return f"{statistics.median(speeds):,.0f} ({min(speeds):,.0f} to {max(speeds):,.0f})"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--steps", type=int, default=30_000)
    parser.add_argument("--flushing", action="store_true", help="race a peer without denormals")
    parser.add_argument("--general", action="store_true", help="race only the config `dqn`")
    parser.add_argument("--rivals", nargs="*", choices=RIVALS, help="besides Stable-Baselines3")
    given = parser.parse_args()
    if given.rivals is None:
        given.rivals = [] if given.flushing else RIVALS
    peers = ["Stable-Baselines3" + ", flushing" * given.flushing, *installed(given.rivals)]
    # TorchRL's racer has only the Zoo's settings.
    race_the_general_config([p for p in peers if p != "TorchRL"], given.steps, given.threads)
    if given.general:
        return
    entrants = [
        *itertools.product([*peers, "trl_unlearn"], (256, 64), [1]),
        ("trl_unlearn", 64, 16),
    ]
    torch.set_num_threads(given.threads)

    results, rates = {entrant: [] for entrant in entrants}, []
    for seed, (library, width, seeds) in itertools.product(range(REPEATS), entrants):
        rates.append(matrix_rate())
        own = list(range(seed * seeds, (seed + 1) * seeds))
        results[library, width, seeds].append(race(library, width, own, given.steps, given.threads))

    def median(entrant, figure):
        return statistics.median(each[figure] for each in results[entrant])

    rows, rate = [], max(rates)
    for entrant in sorted(entrants, key=lambda each: (each[2], -each[1])):
        (library, width, seeds), speed = entrant, median(entrant, "speed")
        speeds = [each["speed"] for each in results[entrant]]
        rows.append(
            [
                f"{seeds} x (2 x {width})",
                library,
                spread(speeds),
                f"{speed / median((peers[0], width, 1), 'speed'):.1f}",
                f"{speed * operations_per_step(width) / rate:.0%}",
                f"{median(entrant, 'start_up'):.1f} s",
            ]
        )
    print(f"Matrix products run at up to {rate / 1e9:.0f} GFLOP/s on {given.threads} thread(s).\n")
    print_table(
        ["seeds and layers", "library", "steps/s", "multiple", "of limit", "start-up"], rows
    )

    rows = []
    for width in (256, 64):
        plain, *others = update_seconds(width)
        rows.append(
            [f"2 x {width}", f"{plain * 1e6:.0f} us", *(f"{t / plain:.1f}" for t in others)]
        )
    print_table(["layers", "a DQN update", "RWT-DQN's multiple", "with a guard"], rows)


if __name__ == "__main__":
    main()
