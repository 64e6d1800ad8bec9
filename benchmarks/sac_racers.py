"""Trains one library's SAC on Pendulum in a process of its own, a timed lap at a time.

Each library's function trains until it is stopped, and calls `tick(step)` at multiples of `PHASE`
steps, so that a lap has as many updates as steps. Imports are in the functions, since RLtools
with MKL refuses a process that has torch.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from typing import NamedTuple

from racers import bare_run, hold_to_cores

TASK, LR, TAU, PHASE = "Pendulum-v1", 1e-3, 0.005, 32
# Updates begin after RANDOM_STEPS. By WARM, three phases have run, and anything is compiled.
RANDOM_STEPS, WARM, MAX_STEPS = 256, 384, 200_000
# Our callback comes only with a logged point. By default a long run logs less often than this.
LOG_EVERY = 8 * PHASE


class Entrant(NamedTuple):
    """A library and its settings. It takes `every` steps, and then as many updates."""

    library: str
    width: int
    batch: int
    seeds: int
    every: int


def ours(entrant, folder, tick):
    from trl_unlearn import train

    every, last_seed = entrant.every, entrant.seeds - 1
    settings = {
        "lr": LR,
        "batch_size": entrant.batch,
        "env.id": TASK,
        "network.hidden": [entrant.width] * 2,
        "sac": {"warmup": RANDOM_STEPS, "train_every": every, "updates": every, "tau": TAU},
        "log.every": LOG_EVERY,
    }
    train(
        "sac",
        bare_run(MAX_STEPS, list(range(entrant.seeds)), threads=1),
        settings,
        out=folder,
        callback=lambda report: report.seed != last_seed or tick(report.step),
    )


def _learn(sac, entrant, folder, tick):
    """Train a class with Stable-Baselines3's interface."""
    model = sac(
        "MlpPolicy",
        TASK,
        learning_rate=LR,
        buffer_size=MAX_STEPS,
        learning_starts=RANDOM_STEPS,
        batch_size=entrant.batch,
        tau=TAU,
        train_freq=entrant.every,
        gradient_steps=entrant.every,
        policy_kwargs={"net_arch": [entrant.width] * 2},
        tensorboard_log=folder,
        seed=0,
        device="cpu",
    )
    model.learn(MAX_STEPS, lambda *_: model.num_timesteps % PHASE > 0 or tick(model.num_timesteps))


def stable_baselines(*given):
    from stable_baselines3 import SAC  # type: ignore[import-not-found, unused-ignore]

    _learn(SAC, *given)


def sbx(*given):
    from sbx import SAC

    _learn(SAC, *given)


def rltools(entrant, _folder, tick):
    """Train RLtools, which logs nothing, on the same Python task as the others.

    It compiles itself for each size, and keeps the result in the system's temporary folder.
    """
    import gymnasium as gym
    import numpy as np
    from rltools import SAC

    def make():
        return gym.wrappers.RescaleAction(gym.make(TASK), np.float32(-1), np.float32(1))

    state = SAC(
        make,
        interface_name=f"race_{entrant.width}_{entrant.batch}",
        enable_evaluation=False,
        STEP_LIMIT=MAX_STEPS,
        N_WARMUP_STEPS=RANDOM_STEPS,
        ACTOR_BATCH_SIZE=entrant.batch,
        CRITIC_BATCH_SIZE=entrant.batch,
        ACTOR_HIDDEN_DIM=entrant.width,
        CRITIC_HIDDEN_DIM=entrant.width,
        CRITIC_POLYAK=1 - TAU,
        OPTIMIZER_ALPHA=LR,
    ).State(0)
    for step in range(1, MAX_STEPS + 1):
        state.step()
        if step % PHASE == 0 and not tick(step):
            return


LIBRARIES = {
    "trl_unlearn": ours,
    "Stable-Baselines3": stable_baselines,
    "SBX": sbx,
    "RLtools": rltools,
}


class Racer:
    """An entrant's process, which is warmed up on creation, and sleeps between its laps."""

    def __init__(self, entrant):
        self._entrant, launched = entrant, time.perf_counter()
        self._process = subprocess.Popen(
            [sys.executable, __file__, json.dumps(entrant)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self._answer()
        self.start_up = time.perf_counter() - launched

    def lap(self, seconds):
        """Train for at least `seconds`, and return the steps a second, summed over the seeds."""
        print(seconds, file=self._process.stdin, flush=True)
        return self._answer() * self._entrant.seeds

    def close(self):
        self._process.communicate()

    def _answer(self):
        assert self._process.stdout
        if not (line := self._process.stdout.readline()):
            status = self._process.wait()
            cause = f"failed with status {status}" if status else f"ran out of {MAX_STEPS:,} steps"
            raise ChildProcessError(f"{self._entrant.library} {cause}")
        return float(line)


class Laps:
    """The other end of a `Racer`. It reads each lap's seconds, and writes its speed."""

    def __init__(self, answers):
        self._answers = answers
        self._step, self._began, self._seconds = 0, time.perf_counter(), 0.0

    def tick(self, step):
        """End the lap if its time is up, and wait for the next. Return whether to go on."""
        took = time.perf_counter() - self._began
        if step < WARM or took < self._seconds:
            return True
        print((step - self._step) / took, file=self._answers, flush=True)
        if order := sys.stdin.readline():
            self._step, self._began, self._seconds = step, time.perf_counter(), float(order)
        return bool(order)


def main(entrant):
    hold_to_cores(1)
    with os.fdopen(os.dup(1), "w") as answers, tempfile.TemporaryDirectory() as folder:
        os.dup2(2, 1)  # What a library prints must not pass for an answer.
        LIBRARIES[entrant.library](entrant, folder, Laps(answers).tick)


if __name__ == "__main__":
    main(Entrant(*json.loads(sys.argv[1])))
