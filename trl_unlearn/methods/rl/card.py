"""What an agent's card says of it, and which of its parts are people's states."""

from collections.abc import Iterator

from trl_unlearn.configs.common import RunConfig
from trl_unlearn.core.masks import MASK
from trl_unlearn.core.personal import PersonalPart
from trl_unlearn.core.state import State
from trl_unlearn.exporting.cards import ModelDescription
from trl_unlearn.exporting.facts import UNSEEN

GATE = "the states in which the mentor or a demonstration chose an action, which its gate remembers"
NOTES = {
    "rwt": "It adds a correction to what it learned in a source task (RWT).",
    "align": "It learned from a source task whose steps were moved towards the real ones.",
}
IF_REPEATABLE = ". That needs an environment that plays an episode the same way again"


def describe_agent(title: str, config: RunConfig, model: State) -> ModelDescription:
    limits = ["A NaN, an infinity or a category out of range may give any action.", UNSEEN]
    if "gate" in model:
        limits = ["It asks at a state far from those that it remembers, and at a NaN or infinity."]
    if MASK in model["spaces"]["observations"]:
        limits.append("It takes only what the action mask allows, or any action if that is none.")
    return ModelDescription(
        title,
        list(_sources(config)),
        ["An observation has the shape under Use, and its categories the ranges there.", *limits],
        summaries=list(_scales(model)),
        note=NOTES.get(config.value_of("transfer.mode"), ""),
        sections={"The mentor's gate": _gate(model)},
    )


def _scales(model: State) -> Iterator[str]:
    units = model.get("units")
    if model.get("standardised") or (units and units["inputs"]):
        yield "the mean and spread of each entry of the observations"
    if units:
        yield "the usual size of a reward"
    if any("actions.low" in own for own in model.get("shards", {}).values()):
        yield "the mean, spread and range of each entry of the actions"


def _sources(config: RunConfig) -> Iterator[str]:
    yield "its own episodes in the environment"
    if config.value_of("mentor.is_given"):
        yield "a mentor's answers"
    if config.value_of("mentor.demonstrations"):
        yield "a file of demonstrations"
    kinds = {source.is_logged for source in (config.value_of("transfer.used") or {}).values()}
    yield from (f"{'logs' if each else 'episodes'} of a source task" for each in sorted(kinds))


def _gate(model: State) -> str:
    if "gate" not in model:
        return ""
    gate = model["gate"]
    likeness, best, nearby = "one that", "best", ""
    if near := gate.get("near_actions"):
        likeness = f"within {float(near['share']):.4g} of each entry's range of one that"
        best, nearby = "nearest", " and so is any action that near to it,"
    substitute = f" An unfamiliar action gives way to the {best} familiar one."
    return (
        f"Where `ask` is false, the action is {likeness} the mentor took within a distance of "
        f"{float(gate['radius']):.4g} of the state, in the gate's own scale. It remembers "
        f"{len(gate['actions']):,} answers, and learns no more here."
        f"{substitute * model['substitutes']}\n\n"
        "That keeps the agent from harm only if you heed `ask`, the mentor is safe, an action "
        f"that is safe in one state is safe within that distance,{nearby} the observation shows "
        "all that matters, and the task has not changed. None of this is checked."
    )


def gate_parts(model: State) -> Iterator[PersonalPart]:
    if "gate" in model and len(model["gate"]["actions"]):
        # The metric comes from the same rows, and from two of them it is their difference.
        yield from ((GATE, ("gate", name)) for name in ("observations", "actions", "metric"))
        scales = ("features.mean", "features.scale", "features.factor")
        yield from ((GATE, ("weights", key)) for key in scales if key in model.get("weights", ()))
