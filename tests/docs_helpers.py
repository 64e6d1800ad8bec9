"""The files and the module that the docs' examples name, as a reader might have them."""

import csv

import gymnasium as gym
import numpy as np
from reward_helpers import write_rows

PEOPLE = ["007", "ann", "bob", "cy", *(f"person{number}" for number in range(12))]
MY_TASKS = """
import gymnasium as gym

CARTPOLE = "gymnasium.envs.classic_control:CartPoleEnv"
gym.register("Real-v0", CARTPOLE, max_episode_steps=50)
gym.register("Simulator-v0", CARTPOLE, max_episode_steps=50)


def advise(observation):
    return int(observation[2] + observation[3] > 0)
"""


def write_table(path, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)


def customers():
    """An example predicts one of the last two columns, and reads the other as a feature."""
    rng = np.random.default_rng(0)
    return [
        {
            "user_id": person,
            "age": (age := int(rng.integers(20, 70))),
            "town": rng.choice(["York", "Leeds"]),
            "spent": round(age + rng.normal(0, 5), 2),
            "churned": "yes" if age + rng.normal(0, 10) < 45 else "no",
        }
        for person in PEOPLE * 3
    ]


def episodes(people):
    """Four numbers and two actions, as in CartPole."""
    seen = np.random.default_rng(0).uniform(-0.1, 0.1, (len(people), 5, 4))
    return [
        {
            "user_id": person,
            "episode": number,
            **{f"obs_{at}": each for at, each in enumerate(seen[number, step])},
            "action": step % 2,
            "reward": 1,
            **{f"next_obs_{at}": each for at, each in enumerate(seen[number, step + 1])},
            "terminated": step == 3,
            "truncated": False,
        }
        for number, person in enumerate(people)
        for step in range(4)
    ]


def swings(people):
    """Random play on a pendulum under more gravity."""
    env, rows = gym.make("Pendulum-v1", g=14), []
    env.action_space.seed(len(people))
    for number, person in enumerate(people):
        seen, _ = env.reset(seed=number)
        for _ in range(8):
            reached, reward, *_ = env.step(action := env.action_space.sample())
            row = {"user_id": person, "episode": number, "action": action[0], "reward": reward}
            row |= {f"obs_{at}": each for at, each in enumerate(seen)}
            row |= {f"next_obs_{at}": each for at, each in enumerate(reached)}
            rows.append(row | {"terminated": False})
            seen = reached
    return rows


def votes():
    return [
        {"user_id": person, "prompt": "Well?", "chosen": f"Yes, {at}.", "rejected": "No."}
        for at, person in enumerate(PEOPLE)
    ]


def weeks():
    return [
        {"patient": person, "week": week, "age": 30 + at, "town": ["Leeds", "York"][at % 2]}
        | {"dose_change": ["lower", "keep", "raise"][week], "clear_next_week": week % 2}
        for at, person in enumerate([*PEOPLE, *map(str, range(20, 34)), "2"])
        for week in range(3)
    ]


def write_dynamics(path):
    moves = np.random.default_rng(0).dirichlet(np.ones(3), (3, 2))
    np.savez(path, tx_mat=moves, r_mat=np.eye(3, 2), d_0=np.full(3, 1 / 3))


def _table(rows):
    return lambda path: write_table(path, rows)


FILES = {
    "anns_rows.csv": _table([row for row in customers() if row["user_id"] == "ann"]),
    "customers.csv": _table(customers()),
    "episodes.csv": _table(episodes(PEOPLE)),
    "held_out.jsonl": lambda path: write_rows(path, votes()[:4]),
    "icu_sepsis/dynamics.npz": write_dynamics,
    "ids.txt": lambda path: path.write_text("bob\ncy\n"),
    "more_episodes.csv": _table(episodes(["ann", "dee", "eve"])),
    "more_swings.csv": _table(swings(["dee", "eve"])),
    "my_tasks.py": lambda path: path.write_text(MY_TASKS),
    "new.csv": _table(customers()[:3]),
    "replies.csv": _table([{"prompt": "Well?", "response": "Yes."}]),
    "swings.csv": _table(swings(PEOPLE)),
    "votes.jsonl": lambda path: write_rows(path, votes()),
    "weeks.csv": _table(weeks()),
}


def write_files(folder):
    for name, write in FILES.items():
        (folder / name).parent.mkdir(exist_ok=True)
        write(folder / name)
