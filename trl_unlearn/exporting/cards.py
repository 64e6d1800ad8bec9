"""Writes an export's model card: what the model is, and what is guaranteed of it."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from trl_unlearn.core.guarantees import (
    Guarantee,
    budget,
    composed,
    for_each_person,
    in_plain_words,
    warning_for,
    with_backbones,
)
from trl_unlearn.core.state import State
from trl_unlearn.core.version import VERSION
from trl_unlearn.exporting import facts
from trl_unlearn.exporting.markdown import code, escaped
from trl_unlearn.store.origins import BACKBONE

BY_RETRAINING = "only by training again without them (`--retrain`)"
BY_ERASING = (
    "by removing their rows and keeping the model, which its ε certifies, or exactly by training "
    "again (`--retrain`)"
)
HAS_ROWS = "These files hold personal data. Share them only as you would share the data itself."


@dataclass(frozen=True)
class ModelDescription:
    """What a method says of its model on the card.

    `sources` each end "It learned from ...", and `forgets` ends "It can forget a person ...".
    `limits` are on its inputs. `summaries` of the data, and `personal` data beside the model's
    personal parts, are in the exported files. `note` joins the first paragraph.
    """

    title: str
    sources: Sequence[str]
    limits: Sequence[str]
    summaries: Sequence[str] = ()
    personal: Sequence[str] = ()
    forgets: str = BY_RETRAINING
    note: str = ""
    sections: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class History:
    """What a card says of the run behind the model.

    `built_from` has the config keys that name other runs; `outdated` and `not_found` are subsets.
    `is_exact` holds despite an approximate deletion if the run was retrained after it. `privacy`
    has the model's guarantee, then its backbone's and so on. `paid_by` is its reward model's, and
    `refits` is the total over its own fits.
    """

    summary: State
    receipts: Sequence[dict[str, Any]]
    refits: State | None = None
    privacy: Sequence[Guarantee | None] = (None,)
    paid_by: Guarantee | None = None
    backbone: str | None = None
    is_exact: bool = True
    env: str | None = None
    wrappers: Sequence[str] = ()
    built_from: Sequence[str] = ()
    outdated: Sequence[str] = ()
    not_found: Sequence[str] = ()

    @property
    def warnings(self) -> list[str]:
        return [
            *(
                f"This model is out of date: through its {code(key)}, it still reflects someone "
                "who has been forgotten since. Rebuild it, and export it again."
                for key in self.outdated
            ),
            *(
                f"This model may be out of date: its {code(key)} was not found, and may have "
                "forgotten someone."
                for key in self.not_found
            ),
        ]


def model_card(
    model: State,
    about: ModelDescription,
    history: History,
    usage: str,
    personal: Sequence[str],
    date: str,
    tags: Mapping[str, str],
) -> str:
    """Write the card. `personal` describes the people's rows that the export holds."""
    sections = {
        "Use": usage,
        "Limits on inputs": "\n".join(f"- {limit}" for limit in about.limits),
        "Data": facts.describe_data(about.sources, history.summary),
        "Metrics": facts.describe_metrics(model, history.summary, tags),
        "Privacy": _privacy(model.get("privacy"), history),
        "Training data in these files": _training_data(about.summaries, personal),
        "Forgetting": _forgetting(about.forgets, history),
        **about.sections,
    }
    parts = [f"# {about.title}", _origin(model, about.note, history, date)]
    parts += [f"**{warning}**" for warning in [*[HAS_ROWS] * bool(personal), *history.warnings]]
    parts += [f"## {title}\n\n{text}" for title, text in sections.items() if text]
    return "\n\n".join(parts) + "\n"


def _origin(model: State, note: str, history: History, date: str) -> str:
    text = f"Its weights are from step {model['step']:,}"
    text += f" in {code(history.env)}." if history.env else "."
    if history.wrappers:
        wrappers = ", ".join(map(code, history.wrappers))
        text += f" It was trained under {wrappers}, which are not part of the model."
    if history.summary.get("finished") is False:
        text += " **Training had not finished.**"
    if note:
        text += f" {note}"
    if history.backbone:
        text += f" It builds on {code(history.backbone)}, whose licence applies."
    if history.built_from:
        keys = ", ".join(map(code, history.built_from))
        text += f" It was built from other runs ({keys}), which have guarantees of their own."
    return f"{text} Exported by trl_unlearn {VERSION} with torch {torch.__version__}, on {date}."


def _privacy(stated: State | None, history: History) -> str:
    own, *behind = history.privacy
    if not stated or not own:
        text = "This model is not differentially private. It may reveal what it was trained on."
        for name, guarantee in (("reward model", history.paid_by), ("backbone", composed(behind))):
            if guarantee:
                text += (
                    f" It saw the votes behind its {name} only through that model, which has "
                    f"{budget(guarantee.epsilon, guarantee.delta)} for each {guarantee.unit}."
                    f"{_over_all_fits(guarantee)}{warning_for(guarantee)}"
                )
        return text
    parts = _claim(own, behind)
    parts.append(
        f"Two data sets are neighbours if {stated['neighbours']}. `privacy.json` has the account."
    )
    if last := history.refits:
        parts.append(
            f"The run has been fitted {last['fits']} times, to forget people. If the "
            "earlier fits were released too, what holds for those who remain is the total: "
            f"{budget(own.total_epsilon, own.total_delta)}{' for this run alone' * bool(behind)}."
        )
        if last.get("count_is_public") and own.unit != "label":
            parts[-1] += " That total is not proved to hide who took part."
    listed = "\n".join(f"- {each}" for each in with_backbones(stated, behind)["not_covered"])
    return "\n\n".join([*parts, "Not covered:", listed])


def _claim(own: Guarantee, behind: Sequence[Guarantee | None]) -> list[str]:
    """State the guarantee: first what holds for everyone, and only then what holds for some."""
    alone = f"for each **{own.unit}**, with {budget(own.epsilon, own.delta)}"
    if not behind:
        return [f"Differentially private {alone}.", in_plain_words(own)]
    others = f"Differentially private only for those who are not in its backbone's data: {alone}."
    if whole := composed([own, *behind]):
        return [
            f"Differentially private for each **{whole.unit}**, with "
            f"{budget(whole.epsilon, whole.delta)}. That adds up this run and its backbone, since "
            f"the same people may be in both.{_over_all_fits(whole)}",
            in_plain_words(whole),
            f"This run alone spent {budget(own.epsilon, own.delta)}.",
        ]
    if all(behind):
        units = " and ".join(sorted({each.unit for each in (own, *behind) if each}))
        reason = f"guarantees for each {units} do not add up"
    else:
        reason = "that was trained on people's votes without privacy"
    return [
        f"**No privacy is claimed for anyone in its backbone's data**, since {reason}. "
        "This model may reveal their votes.",
        others,
        f"For those others only. {in_plain_words(own)}",
    ]


def _over_all_fits(guarantee: Guarantee) -> str:
    if guarantee.total_epsilon == guarantee.epsilon:
        return ""
    total = budget(guarantee.total_epsilon, guarantee.total_delta)
    return f" With the earlier fits that deletions replaced, the total is {total}."


def _training_data(summaries: Sequence[str], personal: Sequence[str]) -> str:
    text = "They hold weights, and no training rows or ids."
    if personal:
        rows = "\n".join(f"- {escaped(each)}" for each in personal)
        text = f"**They hold personal data**, by the choice `--with-personal-data`:\n\n{rows}"
    if listed := "\n".join(f"- {each}" for each in summaries):
        text += f"\n\nThey also hold these summaries of the data:\n\n{listed}"
    return text


def _forgetting(way: str, history: History) -> str:
    has_other_parents = any(key != BACKBONE for key in history.built_from)
    if way == BY_ERASING and (has_other_parents or not for_each_person(history.privacy)):
        way = BY_RETRAINING
    kinds = Counter(each["guarantee"] for each in history.receipts)
    record = f"Deletions so far: {kinds.total()}"
    if inexact := [f"**{count} {kind}**" for kind, count in kinds.items() if kind != "exact"]:
        record += f", of which {' and '.join(inexact)}"
        record += ". After those, it was trained again from the start" * history.is_exact
    elif kinds:
        record += ", all exact"
    text = f"With `trl-unlearn forget`, the run can forget a person {way}. {record}."
    if kept := history.summary.get("unlearning", {}).get("kept"):
        text += f" Learned with the erased rows, and kept: {', '.join(kept)}."
    return (
        f"{text}\n\n**Later deletions do not reach this export.** One that changes the model lists "
        "it for recall: export again, and replace every copy and anything that was trained from it."
    )
