"""`eval`."""

import os
from contextlib import ExitStack
from typing import Any

import numpy as np

from trl_unlearn.configs.agents import ActingConfig
from trl_unlearn.configs.bayes import BayesConfig
from trl_unlearn.configs.loading import Config
from trl_unlearn.configs.mentor import MentorSection
from trl_unlearn.configs.noisy import NoisyConfig
from trl_unlearn.configs.reward import RewardConfig
from trl_unlearn.core.errors import UserError
from trl_unlearn.core.seeding import derive_seed
from trl_unlearn.methods.rl.environments import EnvFactory
from trl_unlearn.methods.rl.gifs import filmed_copy, gif_path
from trl_unlearn.methods.rl.mentors import open_mentor
from trl_unlearn.methods.rl.networks import load_policy
from trl_unlearn.methods.user_objects import UserObjects
from trl_unlearn.rollout.evaluation import MAX_COPIES, EpisodeEvaluator
from trl_unlearn.store.lineage import located
from trl_unlearn.store.opening import open_run, seed_folders
from trl_unlearn.store.run_configs import read_config
from trl_unlearn.store.run_folder import RunFolder
from trl_unlearn.training.devices import resolve_device, using_threads


def evaluate(
    run: str | os.PathLike[str],
    *,
    episodes: int = 100,
    seed: int = 0,
    device: str = "cpu",
    env: Any = None,
    network: Any = None,
    mentor: Any = None,
    data: str | os.PathLike[str] | None = None,
    gif: str | os.PathLike[str] | None = None,
) -> dict[str, Any]:
    """Play the shipped model greedily, on episodes that neither trained nor selected it.

    `seed` chooses the episodes. The result has the mean `return`, and under `runs` each training
    seed's own figures. An agent with a mentor plays under its gate, and asks.
    Nothing is written but `gif`, a file that shows the first seed's first episode.

    A reward or Bayesian model is scored on the rows in `data`, or else on the run's held-out ones.
    """
    folder, config = open_run(run, {"device": device})
    if gif is not None and isinstance(config, BayesConfig | RewardConfig):
        raise UserError(f"a {config.method} run plays no episodes, so it has no GIF")
    if isinstance(config, RewardConfig):
        from trl_unlearn.methods.reward.model import evaluate_rewards

        return evaluate_rewards(folder, config, data)
    if isinstance(config, BayesConfig):
        from trl_unlearn.methods.bayes.model import evaluate_bayes

        return evaluate_bayes(folder, config, UserObjects(network=network), data)
    if data is not None:
        raise UserError("an agent is scored in its environment, not on a file")
    folder, config = open_run(run, {"eval.episodes": episodes, "device": device})
    assert not isinstance(config, BayesConfig | RewardConfig)
    config = located(config, seed_folders(folder, config)[0])
    if config.env.id is None and env is None:
        raise UserError(
            f"{folder.path} has no env.id to play in: train with one, or pass `env=` in Python"
        )
    is_planned = isinstance(config, NoisyConfig)
    max_steps = config.planner.horizon if isinstance(config, NoisyConfig) else config.eval.max_steps
    user_objects = UserObjects(env=env, network=network, mentor=mentor)
    keys = _mentor_keys(folder, config, user_objects)
    reset_seeds = [
        [derive_seed(seed, "held out", episode) for episode in range(config.eval.episodes)]
    ]
    runs, path = list[dict[str, Any]](), None if gif is None else gif_path(gif)
    for own, own_config in zip(seed_folders(folder, config), config.for_each_seed(), strict=True):
        with ExitStack() as cleanup, using_threads(config.threads):
            policy, codecs = load_policy(own, user_objects, resolve_device(config.device))
            env_factory = EnvFactory(user_objects.target_maker(config), "env", cleanup)
            env_factory.require_spaces_of(codecs, "the model")
            film = filmed_copy(config, user_objects, cleanup) if path and not runs else None
            helper = open_mentor(keys, user_objects, env_factory) if keys else None
            envs = [
                film or env_factory.make(),
                *(env_factory.make() for _ in reset_seeds[0][1:MAX_COPIES]),
            ]
            played = EpisodeEvaluator(
                [envs], reset_seeds, env_factory.codecs, policy, max_steps, is_planned, helper
            ).play()
            if path and film:
                film.save(path)
        runs.append(
            {
                "seed": own_config.seed,
                **{name: float(each.mean()) for name, each in played.items()},
                "return_std": float(played["return"].std()),
                "returns": played["return"][0].tolist(),
            }
        )
    mean_return = float(np.mean([each["return"] for each in runs]))
    result = {"episodes": config.eval.episodes, "return": mean_return, "runs": runs}
    return result | {"gif": str(path)} if path else result


def _mentor_keys(
    folder: RunFolder, config: Config, user_objects: UserObjects
) -> MentorSection | None:
    """Another mentor may stand in for the run's own."""
    if not (isinstance(config, ActingConfig) and config.mentor.is_given):
        if user_objects.mentor is not None:
            raise UserError(f"{folder.path} was trained without a mentor, and has no gate")
        return None
    standing_in = UserObjects(mentor=user_objects.mentor).as_overrides()
    found = {"mentor.run": config.mentor.run, "mentor.regret": False}
    settings = read_config(folder, found, standing_in)
    assert isinstance(settings, ActingConfig)
    return settings.mentor
