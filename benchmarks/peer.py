"""Stable-Baselines3's DQN, the RL Baselines3 Zoo's settings, and the scoring for every side."""

import copy

import gymnasium as gym
import numpy as np
import torch

USUAL = {
    "steps": 100_000,
    "learning_rate": 6.3e-4,
    "batch_size": 128,
    "buffer_size": 50_000,
    "learning_starts": 0,
    "target_update_interval": 250,
    "train_freq": 4,
    "gradient_steps": 4,
    "exploration_fraction": 0.12,
    "exploration_final_eps": 0.1,
}
ZOO: dict[str, dict] = {
    "CartPole-v1": {
        "steps": 50_000,
        "learning_rate": 2.3e-3,
        "batch_size": 64,
        "buffer_size": 100_000,
        "learning_starts": 1_000,
        "target_update_interval": 10,
        "train_freq": 256,
        "gradient_steps": 128,
        "exploration_fraction": 0.16,
        "exploration_final_eps": 0.04,
    },
    "Acrobot-v1": USUAL,
    "MountainCar-v0": {
        "steps": 120_000,
        "learning_rate": 4e-3,
        "batch_size": 128,
        "buffer_size": 10_000,
        "learning_starts": 1_000,
        "gamma": 0.98,
        "target_update_interval": 600,
        "train_freq": 16,
        "gradient_steps": 8,
        "exploration_fraction": 0.2,
        "exploration_final_eps": 0.07,
    },
    "LunarLander-v3": USUAL,
}
# The Zoo's budgets. It has no settings for the last two tasks.
STEPS = {env_id: settings["steps"] for env_id, settings in ZOO.items()}
STEPS |= {"Taxi-v4": 100_000, "FrozenLake-v1": 100_000}
KEYS = {
    "steps": "steps",
    "learning_rate": "lr",
    "batch_size": "batch_size",
    "gamma": "gamma",
    "buffer_size": "dqn.buffer_size",
    "learning_starts": "dqn.warmup",
    "target_update_interval": "dqn.target_every",
    "train_freq": "dqn.train_every",
    "gradient_steps": "dqn.updates",
    "exploration_fraction": "exploration.fraction",
    "exploration_final_eps": "exploration.end",
}
EVALUATIONS = 20
SELECTION_EPISODES = 10
HELD_OUT_SEEDS = range(1_000_000, 1_000_100)


def mean_return(act, env_id, seeds):
    """Return the mean return of `act(observation, info)`, over one episode for each seed."""
    env, total = gym.make(env_id), 0.0
    for seed in seeds:
        observation, info = env.reset(seed=seed)
        done = False
        while not done:
            observation, reward, terminated, truncated, info = env.step(act(observation, info))
            total, done = total + float(reward), terminated or truncated
    return total / len(seeds)


def greedy(q_network):
    @torch.no_grad()
    def act(observation, _info):
        return int(q_network(torch.as_tensor(observation)[None]).argmax())

    return act


class KeepBest:
    """A callback that selects as `eval.keep_best` does: on fixed episodes, the later on a tie."""

    def __init__(self, env_id, every, seed):
        self.env_id, self.every = env_id, every
        self.seeds = np.random.default_rng(seed).integers(10**6, size=SELECTION_EPISODES).tolist()
        self.best, self.best_return = None, -np.inf

    def __call__(self, local_names, _global_names):
        model = local_names["self"]
        if model.num_timesteps % self.every == 0:
            score = mean_return(greedy(model.q_net), self.env_id, self.seeds)
            if score >= self.best_return:
                self.best, self.best_return = copy.deepcopy(model.q_net), score
        return True


def build(env_id, seed, log_folder=None, **settings):
    # Imported here because only the `benchmarks` extra installs it.
    from stable_baselines3 import DQN

    return DQN("MlpPolicy", env_id, tensorboard_log=log_folder, seed=seed, device="cpu", **settings)


def hurried():
    """Speed the library up in ways that change only its rounding, and return `policy_kwargs`."""
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    torch.distributions.Distribution.set_default_validate_args(False)
    return {"optimizer_kwargs": {"fused": True}}


def returns(env_id, seed):
    """Train with the library's defaults, and score the best evaluated weights and the last."""
    quicker = hurried()
    keeper = KeepBest(env_id, STEPS[env_id] // EVALUATIONS, seed)
    model = build(env_id, seed, policy_kwargs=quicker).learn(STEPS[env_id], callback=keeper)
    return {
        "best": mean_return(greedy(keeper.best), env_id, HELD_OUT_SEEDS),
        "last": mean_return(greedy(model.q_net), env_id, HELD_OUT_SEEDS),
    }


def as_config(settings):
    """Return the library's settings under our keys."""
    return {KEYS[key]: value for key, value in settings.items()}


def as_settings(config):
    """Return the library's settings that make the same updates as a config, on the same layers.

    It has no dueling head, and so does a little less.
    """
    settings = {theirs: config.value_of(ours) for theirs, ours in KEYS.items() if ours != "steps"}
    layers = {"net_arch": config.network.hidden}
    if config.network.layer_norm:
        layers["activation_fn"] = NormalisedReLU
    return settings | {"n_steps": config.dqn.n_step, "policy_kwargs": layers}


class NormalisedReLU(torch.nn.Module):
    def forward(self, hidden):
        return torch.layer_norm(hidden, hidden.shape[-1:]).relu()
