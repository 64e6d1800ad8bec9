"""DQN on images beside Stable-Baselines3's: returns and speed on MinAtar, and cost on Pong.

python benchmarks/pixels.py [minatar] [race] [pong] [million] [plot]

Both get the same network, settings, copies of the game and updates, on one thread. Nothing was
tuned for either. It needs the extras `atari` and `benchmarks`.
"""

import functools
import multiprocessing
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import gymnasium as gym
import matplotlib.pyplot as plt
import numpy as np
import torch
from common import (
    PICTURES,
    config_of,
    digest,
    half_width,
    kept,
    print_table,
    run_parts,
    with_interval,
)
from torch import nn

import trl_unlearn
from trl_unlearn.configs.dqn import DqnConfig
from trl_unlearn.core.codecs import Codecs
from trl_unlearn.data.image_replay import ImageReplay
from trl_unlearn.envs.making import env_maker

GAMES, SEEDS, STEPS = ("breakout", "space_invaders"), [0, 1, 2], 200_000
EPISODES, LONGEST_EPISODE, CURVE_POINTS = 100, 2_000, 20
OURS, THEIRS = "trl_unlearn", "Stable-Baselines3"
PLAIN = {"device": "cpu", "eval.every": 0}
PONG = PLAIN | {"steps": 12_000, "dqn.warmup": 2_000, "speed.workers": 0}


def on_minatar(game, seed, steps=STEPS):
    env = {"id": "minatar.gym:BaseEnv", "kwargs": {"game": game, "use_minimal_action_set": True}}
    keys = {"env": env, "seed": seed, "steps": steps, "log.every": steps // CURVE_POINTS}
    return config_of(DqnConfig, "dqn_boards", PLAIN, keys)


def make(config):
    wrappers = [(each.id, each.kwargs) for each in config.env.wrappers]
    return env_maker(config.env.id, config.env.kwargs, "env", wrappers)()


def train_ours(config):
    """Return the policy, the seconds that training took, and the training returns."""
    curve = []
    with tempfile.TemporaryDirectory() as folder:
        make(config).close()  # Neither side is timed on importing the game.
        start = time.perf_counter()
        run = trl_unlearn.train(
            config.model_dump(),
            out=folder,
            callback=lambda report: curve.append(report.metrics.get("train/return")),
        )
        seconds = time.perf_counter() - start
        return trl_unlearn.load(run).act, seconds, curve


def train_theirs(config, **more):
    from stable_baselines3 import DQN
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

    class Board(BaseFeaturesExtractor):  # type: ignore[misc]
        def __init__(self, space):
            super().__init__(space, 16 * 8 * 8)
            self.layers = nn.Sequential(nn.Conv2d(space.shape[2], 16, 3), nn.ReLU(), nn.Flatten())

        def forward(self, boards):
            return self.layers(boards.permute(0, 3, 1, 2))

    envs, dqn = make_vec_env(lambda: make(config), config.num_envs, config.seed), config.dqn
    is_board, turns = envs.observation_space.dtype == bool, -(-dqn.train_every // config.num_envs)
    layers = {"features_extractor_class": Board, "net_arch": config.network.hidden}
    start = time.perf_counter()
    agent = DQN(
        "CnnPolicy",
        envs,
        learning_rate=config.lr,
        buffer_size=min(dqn.buffer_size, config.steps),
        learning_starts=dqn.warmup,
        batch_size=config.batch_size,
        train_freq=turns,
        gradient_steps=turns * config.num_envs * dqn.updates // dqn.train_every,
        target_update_interval=dqn.target_every,
        exploration_fraction=config.exploration.fraction,
        exploration_final_eps=config.exploration.end,
        policy_kwargs=layers if is_board else {"net_arch": []},
        seed=config.seed,
        device="cpu",
        **more,
    )
    ends: list[tuple[int, float]] = []

    def note(variables, _globals):
        done = (info["episode"]["r"] for info in variables["infos"] if "episode" in info)
        ends.extend((agent.num_timesteps, each) for each in done)
        return True

    agent.learn(config.steps, note)
    seconds, parts = time.perf_counter() - start, [[] for _ in range(CURVE_POINTS)]
    for step, episode_return in ends:
        parts[(min(step, config.steps) - 1) * CURVE_POINTS // config.steps].append(episode_return)
    curve = [float(np.mean(each)) if each else None for each in parts]
    return lambda seen: int(agent.predict(seen, deterministic=True)[0]), seconds, curve


TRAINERS = {OURS: train_ours, THEIRS: train_theirs}


def mean_return(act, env):
    env, total = gym.wrappers.TimeLimit(env, LONGEST_EPISODE), 0.0
    for episode in range(EPISODES):
        (seen, _), is_over = env.reset(seed=10**6 + episode), False
        while not is_over:
            seen, reward, ended, cut, _ = env.step(act(seen))
            total, is_over = total + reward, ended or cut
    return total / EPISODES


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (
        1e6 if sys.platform == "darwin" else 1e6 / 1024
    )


def measure(side, config, plays):
    torch.set_num_threads(1)
    act, seconds, curve = TRAINERS[side](config)
    found = {"speed": config.steps / seconds, "megabytes": peak_megabytes(), "curve": curve}
    return found | ({"return": mean_return(act, make(config))} if plays else {})


def in_a_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def measured(side, config, plays=False):
    name = f"pixels-{digest(side + config.model_dump_json())}"
    return kept(name, functools.partial(in_a_new_process, measure, side, config, plays))


def played(game):
    """Return each side's result for each seed."""
    runs = [[measured(side, on_minatar(game, seed), True) for side in TRAINERS] for seed in SEEDS]
    return dict(zip(TRAINERS, zip(*runs, strict=True), strict=True))


def minatar():
    rows = [
        [
            game,
            *(with_interval([each["return"] for each in own], 1) for own in played(game).values()),
        ]
        for game in GAMES
    ]
    print_table(["return", *TRAINERS], rows)


def race():
    """Time shorter runs in turn. Nothing else should run meanwhile."""
    rows = []
    for game in GAMES:
        configs = [on_minatar(game, seed, 25_000) for seed in SEEDS]
        speeds = np.array(
            [[measured(side, each)["speed"] for side in TRAINERS] for each in configs]
        )
        ratio = with_interval(speeds[:, 0] / speeds[:, 1], 2)
        rows.append([game, *(with_interval(each, 0) for each in speeds.T), ratio])
    print_table(["steps a second", *TRAINERS, "ratio"], rows)


def pong():
    cases = [(THEIRS, {}), (OURS, {}), (OURS, {"speed.workers": 1})]
    rows = []
    for side, own in cases:
        found = measured(side, config_of(DqnConfig, "dqn_pixels", PONG, own))
        rows.append([f"{side} {own or ''}", f"{found['speed']:.0f}", f"{found['megabytes']:,.0f}"])
    print_table(["Pong", "steps a second", "peak MB"], rows)


def fill_replay(steps):
    """Add 2,048 steps of random play again and again, and return the memory that took."""
    from trl_unlearn.core.people import source_visit
    from trl_unlearn.rollout.collector import Collector
    from trl_unlearn.rollout.env_runner import EnvRunner
    from trl_unlearn.rollout.exploration import EpsilonGreedy
    from trl_unlearn.rollout.vector import SyncVectorEnv

    config, rng = config_of(DqnConfig, "dqn_pixels"), np.random.default_rng(0)
    envs = [make(config) for _ in range(config.num_envs)]
    codecs = Codecs.from_spaces(envs[0].observation_space, envs[0].action_space)
    visits = [functools.partial(source_visit, 0, at) for at in range(len(envs))]
    runners = [EnvRunner(env, codecs, own, "Pong") for env, own in zip(envs, visits, strict=True)]
    random = EpsilonGreedy(mock.Mock(), codecs.actions.count, np.ones_like)  # It needs no policy.
    collector = Collector(SyncVectorEnv(runners), [rng], random, codecs)
    chunks = [collector.collect(at, at + 8)[0] for at in range(0, 256, 8)]
    before, turns = peak_megabytes(), config.dqn.buffer_size // len(envs)
    sizes = {"capacity": turns, "copies": len(envs), "n_step": 1}
    replay = ImageReplay(codecs, [rng], torch.device("cpu"), gamma=1, **sizes)
    for at in range(steps // (8 * len(envs))):
        replay.add(chunks[at % len(chunks)])
    return peak_megabytes() - before


def million():
    megabytes = kept("pixels-million", functools.partial(in_a_new_process, fill_replay, 1_200_000))
    print(f"A full replay of a million steps of Pong takes {megabytes:,.0f} MB.\n")


def plot():
    figure, axes = plt.subplots(1, len(GAMES), figsize=(9, 3), layout="constrained")
    steps = np.arange(1, CURVE_POINTS + 1) * STEPS / CURVE_POINTS / 1000
    for game, own in zip(GAMES, axes, strict=True):
        for side, runs in played(game).items():
            curves = np.array([each["curve"] for each in runs], float)
            mean, margin = curves.mean(0), half_width(curves)
            own.plot(steps, mean, label=side)
            own.fill_between(steps, mean - margin, mean + margin, alpha=0.2)
        own.set(title=f"MinAtar {game.replace('_', ' ').title()}", xlabel="thousands of steps")
    axes[0].set(ylabel="return in training")
    axes[0].legend()
    figure.savefig(PICTURES / "pixels.png", dpi=90)


if __name__ == "__main__":
    run_parts([minatar, race, pong, million, plot], sys.argv[1:])
