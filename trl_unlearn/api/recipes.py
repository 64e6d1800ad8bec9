"""The `recipe` command: trains an agent from people's votes, and forgets one of them."""

import os
import shlex
import sys
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from trl_unlearn.api.forgetting import forget
from trl_unlearn.api.training import claim_default_folder, creating, train
from trl_unlearn.api.using import evaluate
from trl_unlearn.configs.loading import load_config
from trl_unlearn.core.errors import RunError, UserError
from trl_unlearn.core.precision import usual_defaults
from trl_unlearn.envs.models import scorable_model
from trl_unlearn.ops.planning import policy_value
from trl_unlearn.store.run_folder import RunFolder

VOTES_EACH, EPISODES, PERSON = 10, 500, "0"


@usual_defaults()
def recipe(
    *,
    out: str | os.PathLike[str] | None = None,
    people: int = 5_000,
    epsilon: float = 2.0,
    steps: int | None = None,
    seed: int = 0,
    progress: bool = False,
) -> dict[str, Any]:
    """Train `reward`, `agent` and `true_reward_agent` in a new folder, and forget one person.

    `people` vote, each with the privacy `epsilon`, and the agents take `steps`. In the result,
    `share` is the agent's return `before` and `after` the deletion, where 0 is random play and 1
    the agent that was paid the true reward.
    """
    if not isinstance(people, int) or people < 2:
        raise UserError(f"people should be a whole number, 2 or more; got {people!r}")
    votes = [f"data.generate.users={people}", f"data.generate.pairs={VOTES_EACH * people}"]
    votes += [f"privacy.epsilon={epsilon}", *[f"data.generate.seed={seed}"] * bool(seed)]
    driving = [f"steps={steps}"] * (steps is not None) + [f"seed={seed}"] * bool(seed)
    load_config("chain_reward", votes)
    random = random_return(load_config("chain_agent", driving))
    with creating(out):
        root = claim_default_folder("recipe") if out is None else RunFolder(Path(out).expanduser())
        root.require_unused()

    def tell(*words: object) -> None:
        if progress:
            print("$ trl-unlearn", shlex.join(map(str, words)), file=sys.stderr)

    def trained(config: str, overrides: list[str], name: str, reward: Path | None = None) -> Path:
        paid = {"reward.run": reward} if reward else {}
        shown = (f"{key}={value}" for key, value in paid.items())
        tell("train", config, *overrides, *shown, "--out", root.path / name)
        return train(config, overrides, paid, out=root.path / name, progress=progress)

    reward = trained("chain_reward", votes, "reward")
    agent = trained("chain_agent", driving, "agent", reward)
    reference = trained("chain_agent", driving, "true_reward_agent")
    returns = {"random": random, "true_reward": _played(reference), "before": _played(agent)}
    tell("forget", reward, "--user", PERSON, "--retrain", "--rebuild")
    receipt = forget(reward, PERSON, retrain=True, rebuild=True, progress=progress)
    if why := receipt["out_of_date"].get(str(agent.resolve())):
        raise RunError(f"{agent} is out of date: {why}")
    returns["after"] = _played(agent)
    tell("forget", reference, "--user", PERSON)
    forget(reference, PERSON, progress=progress)
    room = returns["true_reward"] - random
    metrics = RunFolder(agent).read_summary()["metrics"]
    return {
        "folder": str(root.path),
        "people": people,
        "epsilon": epsilon,
        "returns": returns,
        "share": {when: (returns[when] - random) / room for when in ("before", "after")},
        "questions": metrics["mentor/queries"],
        "catastrophes": metrics["safety/catastrophes"],
        "receipt": receipt,
    }


def random_return(config: Any) -> float:
    with gym.make(config.env.id, **config.env.kwargs) as env:
        known = scorable_model(env)
    assert known is not None
    model, horizon = known
    return policy_value(model, np.zeros((horizon, len(model.start)), int), exploration=1.0)


def _played(run: Path) -> float:
    return float(evaluate(run, episodes=EPISODES)["return"])
