"""The parts of a card that describe the data and the metrics."""

import math
from collections.abc import Iterator, Mapping, Sequence

from trl_unlearn.core.state import State
from trl_unlearn.exporting.markdown import code

SPLITS = {"train": "Trained on", "test": "Held out"}
ALSO_SHOWN = ("train/accuracy", "train/rmse", "train/return", "mentor/queries", "safety/")
MOSTLY_NOISE = (
    "**The model is likely to be mostly noise:** each step had too few {} for its ε, going by the "
    "count that it shows."
)
UNSEEN = "On inputs unlike those that it was trained on, it answers without warning."


def describe_data(sources: Sequence[str], summary: State) -> str:
    """Say what the model learned from, and how much of it. No file is named."""
    stated = summary.get("privacy", {})
    lines = [
        f"- {SPLITS[split]}: {', '.join(counted)}."
        for split, counts in summary.get("data", {}).items()
        if split in SPLITS and (counted := list(_counts(counts)))
    ]
    text = f"It learned from {'; and from '.join(sources)}."
    notes = _notes_on_the_count(stated)
    return "\n\n".join(filter(None, [text, "\n".join(lines), *notes]))


def _notes_on_the_count(stated: State) -> Iterator[str]:
    if epsilon := stated.get("count_epsilon"):
        reach = math.ceil(math.log(20) / epsilon)  # The 95% bound of Laplace noise.
        yield (
            "That count has noise added. With 95% confidence, the true one is between "
            f"{max(1, stated['units'] - reach):,} and {stated['units'] + reach:,}."
        )
    if stated.get("mostly_noise"):
        yield MOSTLY_NOISE.format("people" if stated["unit"] == "user" else "pairs")


def data_source(kind: str, path: object) -> str:
    """Say whether data of this `kind` came from a file. The file is not named."""
    return kind + (", read from a file" if path else ", **made up by a simulation**")


def token_limit(most: int) -> str:
    return f"It reads at most {most:,} tokens of a prompt and its response. The rest is cut off."


def _counts(counts: State) -> Iterator[str]:
    for name, count in counts.items():
        if count and type(count) in (int, float):
            noun = name.removeprefix("estimated_").replace("_", " ")
            yield f"{'about ' * name.startswith('estimated_')}{count:,.0f} {noun}"


def describe_metrics(model: State, summary: State, tags: Mapping[str, str]) -> str:
    """Tabulate the last evaluation, leaving out what was measured on other weights."""
    metrics = summary.get("metrics", {})
    names = [name for name in metrics if name.startswith(("eval/", *ALSO_SHOWN))]
    if model["step"] != summary.get("step"):
        names = [name for name in names if name.startswith("eval/best_")]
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
    rows = (f"| {code(name)} | {metrics[name]:.4g} | {tags.get(name, '')} |" for name in names)
    return "\n".join([text, "", "| metric | value | meaning |", "| --- | --- | --- |", *rows])
