"""The parts of a card that describe the data, the metrics and the limits on inputs."""

import math
from collections.abc import Iterator

from trl_unlearn.configs.agents import ActingConfig, AgentConfig
from trl_unlearn.configs.bayes import BayesConfig
from trl_unlearn.configs.loading import Config
from trl_unlearn.configs.reward import RewardConfig
from trl_unlearn.configs.sharded import LoggedConfig
from trl_unlearn.core.state import State
from trl_unlearn.store.tags import TAGS

SPLITS = {"train": "Trained on", "test": "Held out"}
ALSO_SHOWN = ("train/accuracy", "train/rmse", "train/return", "mentor/queries", "safety/")
MOSTLY_NOISE = (
    "**The model is likely to be mostly noise:** each step had too few {} for its ε, going by the "
    "count that it shows."
)
UNSEEN = "On inputs unlike those that it was trained on, it answers without warning."


def describe_data(config: Config, summary: State) -> str:
    """Say what the model learned from, and how much of it. No file is named."""
    stated = summary.get("privacy", {})
    lines = [
        f"- {SPLITS[split]}: {', '.join(counted)}."
        for split, counts in summary.get("data", {}).items()
        if split in SPLITS and (counted := list(_counts(counts)))
    ]
    text = f"It learned from {'; and from '.join(_sources(config))}."
    notes = _notes_on_the_count(stated)
    return "\n\n".join(filter(None, [text, "\n".join(lines), *notes]))


def _notes_on_the_count(stated: State) -> Iterator[str]:
    if epsilon := stated.get("count_epsilon"):
        reach = math.ceil(math.log(20) / epsilon)  # Laplace noise passes this one time in 20.
        yield (
            "That count has noise added. With 95% confidence, the true one is between "
            f"{max(1, stated['units'] - reach):,} and {stated['units'] + reach:,}."
        )
    if stated.get("mostly_noise"):
        yield MOSTLY_NOISE.format("people" if stated["unit"] == "user" else "pairs")


def _sources(config: Config) -> Iterator[str]:
    if isinstance(config, RewardConfig | BayesConfig | LoggedConfig):
        if isinstance(config, LoggedConfig):
            kind = "logged episodes"
        elif isinstance(config, BayesConfig) and not config.has_votes:
            kind = "the rows of a table"
        else:
            kind = "votes between two " + ("texts" if config.reward.backbone else "responses")
        yield kind + (", read from a file" if config.data.path else ", **made up by a simulation**")
    else:
        yield "its own episodes in the environment"
    if isinstance(config, ActingConfig):
        if config.mentor.is_given:
            yield "a mentor's answers"
        if config.mentor.demonstrations:
            yield "a file of demonstrations"
    if isinstance(config, AgentConfig):
        kinds = {source.is_logged for source in config.transfer.used.values()}
        yield from (f"{'logs' if each else 'episodes'} of a source task" for each in sorted(kinds))


def _counts(counts: State) -> Iterator[str]:
    for name, count in counts.items():
        if count and type(count) in (int, float):
            noun = name.removeprefix("estimated_").replace("_", " ")
            yield f"{'about ' * name.startswith('estimated_')}{count:,.0f} {noun}"


def describe_metrics(model: State, summary: State) -> str:
    """Tabulate the last evaluation, leaving out what was measured on other weights."""
    metrics = summary.get("metrics", {})
    names = [name for name in metrics if name in TAGS and name.startswith(("eval/", *ALSO_SHOWN))]
    if model["step"] != summary.get("step"):
        names = [name for name in names if name == "eval/best_return"]
    stated = model.get("privacy") or {}
    if stated.get("count_is_public"):
        return "None is shown, since ε did not pay for any."
    if not names:
        return "These weights were not evaluated."
    text = "As last measured in training"
    text += "." if summary["finished"] else ", which may be some steps before these weights."
    if not any(name.startswith("eval/") for name in names):
        text += " **There was no held-out evaluation.**"
    held_out = stated.get("held_out")
    if held_out == "private":
        text += " Held-out figures have noise added, which ε pays for."
        if stated["unit"] == "user":
            text += " They are means over people: each counts once, however many votes they gave."
    elif held_out == "public":
        text += " The held-out votes were declared public, so these figures are exact."
    rows = (f"| `{name}` | {metrics[name]:.4g} | {TAGS[name]} |" for name in names)
    return "\n".join([text, "", "| metric | value | meaning |", "| --- | --- | --- |", *rows])


def describe_limits(model: State, config: Config) -> str:
    """List what the model can take, and what becomes of anything else."""
    return "\n".join(f"- {limit}" for limit in _limits(model, config))


def _limits(model: State, config: Config) -> Iterator[str]:
    if isinstance(config, RewardConfig | BayesConfig) and config.reward.backbone:
        most = model.get("max_length", config.reward.max_length)
        yield f"It reads at most {most:,} tokens of a prompt and its response. The rest is cut off."
    elif isinstance(config, RewardConfig):
        yield f"A response is exactly {model['features']:,} finite numbers, in training's order."
    elif isinstance(config, BayesConfig):
        columns = model["frame"]["encoder"]["columns"].values()
        yield f"A row has exactly {len(columns):,} columns, in the units of the training data."
        if any("values" in each for each in columns):
            yield "A category that it does not list counts as none of those that it does."
    else:
        yield "An observation has the shape under Use, and its categories the ranges there."
        if "gate" in model:
            yield "It asks at a state far from those that it remembers, and at a NaN or infinity."
            return
        yield "A NaN, an infinity or a category out of range may give any action."
    yield UNSEEN
