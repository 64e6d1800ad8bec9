"""What naming a source does, beside five other ways of using it, on tasks that we did not write.

python benchmarks/align.py [tasks] [hopper] [recovery] [misleading] [wind] [plot]

All methods get the same real steps, updates and start, and none is tuned. A baseline is also run
without the extra updates, which may only overfit its few rows, and the better of the two is shown.
"""

import sys
import tempfile
from dataclasses import dataclass

import matplotlib.pyplot as plt
import numpy as np
from common import (
    PICTURES,
    RESULTS,
    config_of,
    digest,
    half_width,
    kept,
    print_table,
    run_parts,
    with_interval,
)

import trl_unlearn
from trl_unlearn.configs.agents import ActingConfig
from trl_unlearn.configs.loading import load_config
from trl_unlearn.methods.user_objects import UserObjects
from trl_unlearn.store.events import read_curve

MODES = {
    "default": None,
    "fine-tuned": "finetune",
    "pooled": "pool",
    "RWT": "rwt",
    "target only": "none",
}
SIMULATORS = "simulator's policy"
EPISODES = 20


def shift(name, **arguments):
    return {f"trl_unlearn.envs:{name}": arguments}


@dataclass(frozen=True)
class Task:
    """A stock environment as the source, and the keys under `env` that make it the target."""

    config: str
    source: str
    target: dict
    steps: int
    pretrain: int
    seeds: int = 5
    evaluations: int = 10
    episodes: int = 5

    @property
    def shared(self):
        keys = {"device": "cpu", "network.hidden": [64, 64], "env.id": self.source}
        return keys | {"transfer": {"source.id": self.source, "ratio": 2, "exploration": 0.05}}

    @property
    def settings(self):
        evaluation = {"every": self.steps // self.evaluations, "episodes": self.episodes}
        own = {"steps": self.steps, "seeds": [*range(self.seeds)], "eval": evaluation}
        return self.shared | own | {"env": self.target}

    def start(self):
        """Return the run that holds the simulator's policy, trained once."""
        run = RESULTS / f"start-{self.source}"
        if not run.exists():
            only = {"steps": 1, "eval.every": 0, "transfer.mode": "finetune"}
            pretraining = {"transfer.pretrain": self.pretrain}
            trl_unlearn.train(self.config, self.shared, only, pretraining, out=run)
        return run


def hopper_with(**scales):
    target = {"wrappers": [shift("MujocoShift", **scales)]}
    return Task("sac", "Hopper-v5", target, 5_000, 150_000, seeds=3, episodes=3)


HEAVY = {"wrappers": [shift("PhysicsShift", g=14, m=1 / 0.6)]}
BACKWARDS = {"wrappers": [shift("PhysicsShift", LINK_MASS_1=2), "shifted:Backwards"]}
TASKS = {
    "Pendulum": Task("sac", "Pendulum-v1", HEAVY, 3_200, 20_000, evaluations=80, episodes=10),
    "Acrobot": Task("dqn", "Acrobot-v1", BACKWARDS, 5_000, 100_000),
    "LunarLander": Task("dqn", "LunarLander-v3", {"kwargs": {"gravity": -4}}, 5_000, 100_000),
}
HOPPERS = {
    "Hopper, gravity": hopper_with(gravity=0.5),
    "Hopper, friction": hopper_with(friction=0.5),
}
GUSTY = {"kwargs": {"enable_wind": True}}
WIND = Task("dqn", "LunarLander-v3", GUSTY, 5_000, 100_000, episodes=10)


def trained(config, *overrides, until=np.inf):
    """Return each seed's evaluation curve, and its saved model's return on new episodes."""
    settings = load_config(config, *overrides)

    def measure():
        with tempfile.TemporaryDirectory() as folder:
            run = trl_unlearn.train(
                settings.model_dump(), out=folder, callback=lambda r: r.step < until
            )
            curves = [
                read_curve(run / f"seed_{seed}", "eval/return") for seed in settings.seeds or ()
            ]
            saved = [each["return"] for each in trl_unlearn.eval(run, episodes=EPISODES)["runs"]]
        return {"steps": [*curves[0]], "curves": [[*c.values()] for c in curves], "saved": saved}

    name = settings.model_dump_json().replace(str(RESULTS), "")
    return {key: np.array(each) for key, each in kept(f"align-{digest(name)}", measure).items()}


def variants(config, mode, *overrides):
    """Train with the default's updates and, for a baseline, with one for each real step too."""
    extra = load_config(config, *overrides).value_of("transfer.adapt")
    lengths = [extra] if mode is None else [extra, 0]
    return [trained(config, *overrides, {"transfer": {"mode": mode, "adapt": n}}) for n in lengths]


def better(results):
    return max(results, key=lambda each: each["saved"].mean())


def results_of(task, modes):
    start = {"transfer.start": str(task.start())}
    found = {
        name: better(variants(task.config, MODES[name], task.settings, start)) for name in modes
    }
    played = trl_unlearn.eval(task.start(), {"env": task.target}, episodes=EPISODES)
    return found, np.array(played["runs"][0]["returns"])


def random_return(config, *overrides):
    env, returns = (
        UserObjects().target_maker(config_of(ActingConfig, config, *overrides))(),
        np.zeros(EPISODES),
    )
    env.action_space.seed(0)
    for episode in range(EPISODES):
        env.reset(seed=episode)
        ends = [False]
        while not any(ends):
            _, reward, *ends, _ = env.step(env.action_space.sample())
            returns[episode] += reward
    return returns.mean()


def last(result):
    """Return each seed's mean evaluation over the last three tenths of the run."""
    return result["curves"][:, result["steps"] > 0.7 * result["steps"][-1]].mean(1)


def report(title, task, modes):
    found, alone = results_of(task, modes)
    rows = [[SIMULATORS, with_interval(alone, 0), "", ""]]
    for name, each in found.items():
        lead = (
            "" if name == "default" else with_interval(found["default"]["saved"] - each["saved"], 0)
        )
        rows.append([name, with_interval(each["saved"], 0), with_interval(last(each), 0), lead])
    print_table([title, "saved model", "last evaluations", "the default's lead"], rows)
    print(f"Random play: {random_return(task.config, task.settings):.0f}\n", flush=True)


def tasks():
    for title, task in TASKS.items():
        report(title, task, MODES)


def hopper():
    for title, task in HOPPERS.items():
        report(title, task, ["default", "fine-tuned"])


def wind():
    report("LunarLander, wind", WIND, ["default", "fine-tuned"])


def recovery():
    """Count the real steps to 90% of the way from the simulator's policy to the target's best."""
    task, rows = TASKS["Pendulum"], []
    ample = trained(
        task.config, task.settings, ["transfer.mode=none", "steps=32000", "eval.every=3200"]
    )
    best = ample["curves"].max(1)
    for name, mode in MODES.items():
        runs = variants(task.config, mode, task.settings, {"transfer.start": str(task.start())})
        if mode is None:  # Each seed has its own evaluation episodes, and so its own bar.
            bar = (0.1 * runs[0]["curves"][:, 0] + 0.9 * best)[:, None]
            # The same runs, evaluated more often where 40 steps are a large part of the answer.
            finely = {"transfer.start": str(task.start()), "eval.every": 4}
            runs = [trained(task.config, task.settings, finely, until=128)]
        reached = [np.where(r["curves"] >= bar, r["steps"], np.inf).min(1) for r in runs]
        soonest = min(reached, key=np.median)
        rows.append(
            [name, f"{np.median(soonest):,.0f}", ", ".join(f"{n:,.0f}" for n in sorted(soonest))]
        )
    print_table(["Pendulum", "median real steps to recover 90%", "each seed"], rows)


def misleading():
    """Name a source that is negated or unrelated, and leave all else to the defaults."""
    sources = {"negated": [shift("RewardShift", scale=-1)], "random": ["shifted:RandomSource"]}
    shared, rows = {"device": "cpu", "network.hidden": [64, 64], "seeds": [*range(5)]}, []
    for config, env, steps in (("sac", "Pendulum-v1", 6_000), ("dqn", "CartPole-v1", 5_000)):
        own = shared | {
            "env.id": env,
            "steps": steps,
            "eval": {"every": steps // 10, "episodes": 5},
        }
        given = {name: {"transfer.source.wrappers": each} for name, each in sources.items()}
        found = {name: trained(config, own, each) for name, each in given.items()}
        found["no source"] = better(variants(config, "none", own, given["negated"]))
        for name, each in found.items():
            rows.append([env, name, with_interval(each["saved"], 0), with_interval(last(each), 0)])
        rows.append([env, "random play", f"{random_return(config, own):.0f}", ""])
    print_table(["task", "source", "saved model", "last evaluations"], rows)


def plot():
    figure, panels = plt.subplots(1, 5, figsize=(14, 3.1), layout="constrained")
    for (title, task), axes in zip((TASKS | HOPPERS).items(), panels, strict=True):
        found, alone = results_of(task, [*MODES][: 2 if title in HOPPERS else None])
        axes.axhline(alone.mean(), color="gray", linestyle=":", label=SIMULATORS)
        for name, each in found.items():
            mean, spread = each["curves"].mean(0), half_width(each["curves"])
            axes.plot(each["steps"], mean, label=name, linewidth=2.5 if name == "default" else 1.2)
            axes.fill_between(each["steps"], mean - spread, mean + spread, alpha=0.12)
        shown = np.concatenate([each["curves"].mean(0) for each in found.values()])
        margin = np.ptp(shown) / 8
        axes.set(title=title, xlabel="real steps", ylim=(min(shown) - margin, max(shown) + margin))
    panels[0].set_ylabel("eval/return")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=6)
    figure.savefig(PICTURES / "align.png", dpi=90)


if __name__ == "__main__":
    run_parts([tasks, hopper, recovery, misleading, wind, plot], sys.argv[1:])
