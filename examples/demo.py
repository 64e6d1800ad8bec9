"""From a log and a simulator to an agent, and a deletion: python examples/demo.py [steps=N]"""

import csv
import sys
import time
from pathlib import Path

import gymnasium as gym

import trl_unlearn
from trl_unlearn.envs import PhysicsShift

PEOPLE, STEPS_EACH = 2_000, 50
SIMULATOR = "Pendulum-v1"


def real_pendulum() -> gym.Env:
    return PhysicsShift(gym.make(SIMULATOR), g=14, m=1.6)


def write_log(path: Path) -> None:
    """Have each person play the real pendulum at random."""
    env, inputs = real_pendulum(), ["obs_0", "obs_1", "obs_2"]
    env.action_space.seed(0)
    with path.open("w", newline="") as file:
        log = csv.writer(file)
        following = [f"next_{name}" for name in inputs]
        log.writerow(["user_id", "episode", *inputs, "action", "reward", *following, "terminated"])
        for person in range(PEOPLE):
            seen, _ = env.reset(seed=person)
            for _ in range(STEPS_EACH):
                reached, reward, *_ = env.step(action := env.action_space.sample())
                log.writerow([f"person-{person}", person, *seen, *action, reward, *reached, False])
                seen = reached


folder = Path("runs", time.strftime("demo-%Y%m%d-%H%M%S"))
folder.mkdir(parents=True)
print(f"{PEOPLE:,} people swing a pendulum that is heavier than the simulator's.")
write_log(folder / "log.csv")

started, inputs = time.perf_counter(), {"data.path": folder / "log.csv"}
run = trl_unlearn.train(
    "exact_aligned", inputs, sys.argv[1:], source=SIMULATOR, out=folder / "aligned", progress=True
)
training = time.perf_counter() - started
small = "steps=10000", "network.hidden=[64,64]", *sys.argv[1:]
alone = trl_unlearn.train("sac", *small, out=folder / "simulator_alone", progress=True)

print("\nReturn on the real pendulum, which neither agent has played:")
for name, agent in (("trained in the simulator as it is", alone), ("aligned with the log", run)):
    print(f"  {name:<36}{trl_unlearn.eval(agent, env=real_pendulum, episodes=20)['return']:>7.0f}")

started = time.perf_counter()
receipt = trl_unlearn.forget(run, "person-7")
forgetting = time.perf_counter() - started
how = "trained again" if receipt["cost"]["seeds_retrained"] else "unchanged"
print(f"\nTraining took {training:.0f} s. Forgetting person-7 took {forgetting:.1f} s.")
print(f"The deletion is {receipt['guarantee']}, and the agent is {how}.")

tools = Path(sys.executable).parent
tools = tools.relative_to(Path.cwd()) if tools.is_relative_to(Path.cwd()) else tools
print(f"See the curves:     {tools / 'tensorboard'} --logdir {folder}")
print(f"Check the deletion: {tools / 'trl-unlearn'} audit {run}")
