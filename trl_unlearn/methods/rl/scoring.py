"""`eval` for an agent: greedy episodes that neither trained nor selected it, and any GIF."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from typing import Any

import gymnasium as gym
import numpy as np

from trl_unlearn.agents.masking import SamplingPolicy
from trl_unlearn.configs.agents import ActingConfig, EnvSection
from trl_unlearn.configs.common import RunConfig
from trl_unlearn.configs.loading import Overrides, load_config
from trl_unlearn.configs.mentor import MentorSection
from trl_unlearn.core.errors import UserError
from trl_unlearn.core.seeding import derive_seed, generator
from trl_unlearn.core.state import State
from trl_unlearn.methods.base import EvalOptions, StoredRun
from trl_unlearn.methods.rl.environments import EnvFactory, require_same_spaces
from trl_unlearn.methods.rl.mentors import open_mentor
from trl_unlearn.methods.rl.stored import Acts, require_playable, stored_policy
from trl_unlearn.methods.user_objects import UserObjects
from trl_unlearn.rollout.evaluation import MAX_COPIES, EpisodeEvaluator
from trl_unlearn.rollout.video import Filmed, require_frames
from trl_unlearn.store.lineage import located
from trl_unlearn.store.run_configs import read_config
from trl_unlearn.store.run_folder import RunFolder
from trl_unlearn.training.devices import using_threads

MODE = "rgb_array"


def score_agent(method: Acts, run: StoredRun[Any], options: EvalOptions, max_steps: int) -> State:
    folder, user_objects, seeds = run.folder, run.user_objects, run.seeds()
    checked: Any = read_config(folder, {"eval.episodes": options.episodes})
    config, episodes = located(checked, seeds[0].folder), checked.eval.episodes
    config = config.model_copy(update={"env": other_env(config.env, options.overrides)})
    if config.env.id is None and user_objects.env is None:
        raise UserError(
            f"{folder.path} has no env.id to play in: name one with --env (`env=` in Python), or "
            "give logged episodes with --data"
        )
    keys = _mentor_keys(folder, config, user_objects)
    resets = [[derive_seed(options.seed, "held out", episode) for episode in range(episodes)]]
    runs, gif = list[State](), options.gif
    for seed in seeds:
        with ExitStack() as cleanup, using_threads(config.threads):
            require_playable(model := seed.model(), folder.path)
            policy, codecs = stored_policy(method, model, user_objects, run.device)
            if options.samples:
                policy = SamplingPolicy(policy, generator(options.seed, "sampled actions"))
            factory = EnvFactory(user_objects.target_maker(config), "env", cleanup, like=codecs)
            require_same_spaces(factory.codecs, "env", codecs, "the model")
            film = _filmed_copy(config, user_objects, cleanup) if gif and not runs else None
            mentor = open_mentor(keys, user_objects, factory) if keys else None
            first = factory.with_masks(film) if film else factory.make()
            envs = [first, *(factory.make() for _ in resets[0][1:MAX_COPIES])]
            played = EpisodeEvaluator(
                [envs], resets, factory.codecs, policy, max_steps, not method.is_stationary, mentor
            ).play()
            if gif and film:
                film.save(gif)
        means = {name: float(each.mean()) for name, each in played.items()}
        (returns,) = played["return"]
        spread = {"return_std": float(returns.std()), "returns": returns.tolist()}
        runs.append({"seed": seed.config.seed} | means | spread)
    mean_return = float(np.mean([each["return"] for each in runs]))
    result = {"episodes": episodes, "return": mean_return, "runs": runs}
    return result | {"gif": str(gif)} if gif else result


def other_env(own: EnvSection, overrides: Sequence[Overrides]) -> EnvSection:
    """Apply overrides to the run's `env`. Another id drops the run's arguments and wrappers."""
    if not overrides:
        return own
    named: Any = load_config({"env.id": ""}, *overrides)
    if named != load_config({"env": named.env.model_dump()}):
        raise UserError("eval takes only the keys under env, such as env.id or env.kwargs.g=5")
    if named.env.id not in ("", own.id):
        return EnvSection.model_validate(named.env.model_dump())
    if own.id is None:
        raise UserError("the run has no environment: name one with --env")
    changed: Any = load_config({"env": own.model_dump()}, *overrides)
    return EnvSection.model_validate(changed.env.model_dump())


def _mentor_keys(
    folder: RunFolder, config: RunConfig, user_objects: UserObjects
) -> MentorSection | None:
    """Return the keys of any mentor to ask. One that is passed stands in for the run's own."""
    if not config.value_of("mentor.is_given"):
        if user_objects.mentor is not None:
            raise UserError(f"{folder.path} was trained without a mentor, and has no gate")
        return None
    standing_in = UserObjects(mentor=user_objects.mentor).as_overrides()
    found = {"mentor.run": config.value_of("mentor.run"), "mentor.regret": False}
    settings = read_config(folder, found, standing_in)
    assert isinstance(settings, ActingConfig)
    return settings.mentor


def score_report(result: Mapping[str, Any]) -> Iterator[str]:
    episodes = f"{result['episodes']} episode{'s' * (result['episodes'] > 1)}"
    for each in result["runs"]:
        line = (
            f"seed {each['seed']}: return {each['return']:.4g} over {episodes} "
            f"(standard deviation {each['return_std']:.3g}, length {each['episode_length']:.4g})"
        )
        if "query_rate" in each:
            line += (
                f", asking on {each['query_rate']:.2%} of the steps, "
                f"with {each['catastrophes']:.3g} catastrophes an episode"
            )
        yield line
    if len(result["runs"]) > 1:
        yield f"mean return {result['return']:.4g}"


def _filmed_copy(config: ActingConfig, user_objects: UserObjects, cleanup: ExitStack) -> Filmed:
    env = _rendering(config, user_objects)
    cleanup.callback(env.close)
    require_frames(env)
    return Filmed(env)


def _rendering(config: ActingConfig, user_objects: UserObjects) -> gym.Env[Any, Any]:
    make = user_objects.target_maker(config)
    if (plain := make()).render_mode == MODE:
        return plain
    with closing(plain):
        if MODE not in plain.metadata.get("render_modes", ()):
            raise UserError(
                f"env cannot be recorded: {type(plain.unwrapped).__name__} has no {MODE!r} in "
                "its metadata['render_modes']"
            )
    keys = config.env.model_copy(update={"kwargs": config.env.kwargs | {"render_mode": MODE}})
    with suppress(UserError):
        return user_objects.target_maker(config.model_copy(update={"env": keys}))()
    # It is already made, or its function takes no mode. Most tasks read that only as they render.
    env = make()
    env.unwrapped.render_mode = MODE
    return env
