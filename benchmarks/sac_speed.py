"""SAC's steps per second on Pendulum, at one update a step: ours, and three other libraries'.

Each racer has a process, held to one core. After warming up, they take turns at short laps of one
long run, so that the machine's drift falls on all alike. Intervals are 95%, over the laps. A rival
trains one seed, and its row is its faster schedule. Run it while nothing else runs:
python benchmarks/sac_speed.py [--cases NAME ...] [--racers NAME ...] [--every N ...]
"""

import argparse
import itertools
from contextlib import ExitStack, closing

import numpy as np
from common import half_width, print_table, with_interval
from racers import installed
from sac_racers import LIBRARIES, PHASE, Entrant, Racer

OURS, YARDSTICKS = "trl_unlearn", ("Stable-Baselines3", "SBX")
# The width of both hidden layers, the batch, and our number of seeds.
CASES = {"small": (64, 100, 1), "seeds": (64, 100, 16), "large": (256, 256, 1)}


def entrants_of(case, libraries, schedules):
    width, batch, seeds = CASES[case]
    # RLtools has no other schedule, and a second with many seeds would only lengthen the race.
    own = {"RLtools": [1], OURS: schedules if seeds == 1 else schedules[:1]}
    return [
        Entrant(library, width, batch, seeds if library == OURS else 1, every)
        for library in libraries
        for every in own.get(library, schedules)
    ]


def race(entrants, laps, seconds):
    """Return each entrant's speed in every lap, and its seconds of start-up."""
    with ExitStack() as cleanup:
        racers = {}
        for entrant in entrants:
            try:
                racers[entrant] = cleanup.enter_context(closing(Racer(entrant)))
            except ChildProcessError as error:
                if entrant.library != "RLtools":
                    raise
                print(f"{error}, and is skipped. It needs a C++ compiler and Python's headers.\n")
        speeds = np.array([[each.lap(seconds) for each in racers.values()] for _ in range(laps)])
    start_ups = {entrant: racer.start_up for entrant, racer in racers.items()}
    return dict(zip(racers, speeds.T, strict=True)), start_ups


def rows_of(entrants, speeds, start_ups):
    """Yield a case's rows. A multiple is the mean of the ratios within each round of laps."""
    ranked = sorted((each for each in entrants if each in speeds), key=lambda e: speeds[e].mean())
    fastest = {each.library: each for each in ranked}
    for entrant in entrants:
        if entrant.library == OURS or entrant in fastest.values():
            own = speeds[entrant]
            yield [
                f"{entrant.seeds} x (2 x {entrant.width}), batch {entrant.batch}",
                entrant.library,
                f"{entrant.every}/{entrant.every}",
                f"{own.mean():,.0f} ± {half_width(own):,.0f}",
                *(
                    with_interval(own / speeds[fastest[name]], 2) if name in fastest else ""
                    for name in YARDSTICKS
                ),
                f"{start_ups[entrant]:.0f} s",
            ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--racers", nargs="+", choices=LIBRARIES, default=list(LIBRARIES))
    parser.add_argument(
        "--every",
        nargs="+",
        type=int,
        choices=[PHASE, 1],
        default=[PHASE, 1],
        help="steps between update phases, and updates in each",
    )
    parser.add_argument("--laps", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=0.75, help="the least time of a lap")
    given = parser.parse_args()
    if given.laps < 2:
        parser.error("an interval needs two laps or more")

    libraries, rows = installed(given.racers), {}
    # Cases of one size share their rivals' laps.
    chosen = [case for case in CASES if case in given.cases]
    for _, cases in itertools.groupby(chosen, lambda case: CASES[case][:2]):
        fields = [entrants_of(case, libraries, given.every) for case in cases]
        results = race(dict.fromkeys(itertools.chain(*fields)), given.laps, given.seconds)
        rows |= {tuple(row): None for field in fields for row in rows_of(field, *results)}
    multiples = [f"multiple of {name}" for name in YARDSTICKS]
    print_table(["case", "library", "steps/updates", "steps/s", *multiples, "start-up"], rows)


if __name__ == "__main__":
    main()
