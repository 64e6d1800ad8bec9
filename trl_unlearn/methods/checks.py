"""Holds a method from another package to the protocol, so that a slip is named before training."""

import json
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from trl_unlearn.core.errors import UserError
from trl_unlearn.core.interfaces import Job, Metrics
from trl_unlearn.core.personal import split
from trl_unlearn.core.state import State
from trl_unlearn.methods.base import Context, Method
from trl_unlearn.training.runner import Setup


def checked_setup(setup: object, method: Method[Any], context: Context[Any]) -> Setup:
    """Return `setup` with a job whose answers are checked."""
    name = f"method {context.config.method}"
    if not isinstance(setup, Setup) or not isinstance(setup.schedule.steps, int):
        raise UserError(f"{name}: `build` should return a Setup whose schedule has whole `steps`")
    if not _is_json(context.config.model_dump()):
        raise UserError(f"{name}: its config should hold only JSON values, with `str` for a path")
    start, members = setup.start, len(context.seeds)
    return setup._replace(start=lambda folders: CheckedJob(start(folders), method, name, members))


class CheckedJob:
    """Passes on another job's answers, or says what is wrong with them."""

    def __init__(self, job: Job, method: Method[Any], name: str, members: int) -> None:
        self._job, self._method, self._name, self._members = job, method, name, members
        self._is_tried = False

    @property
    def step(self) -> int:
        return self._job.step

    @step.setter
    def step(self, step: int) -> None:
        self._job.step = step

    def _require(self, holds: object, rule: str) -> None:
        if not holds:
            raise UserError(f"{self._name}: {rule}")

    def advance(self, limit: int) -> None:
        self._job.advance(limit)
        self._require(self.step <= limit, f"`advance({limit})` went on to step {self.step}")
        if self.step and not self._is_tried:  # The first checkpoint may be minutes away.
            self._is_tried = True
            for ask in (self.member_state, self.model, self.facts):
                ask(0)

    def take_metrics(self) -> list[Metrics]:
        return self._metrics(self._job.take_metrics(), "take_metrics")

    def evaluate(self) -> list[Metrics]:
        return self._metrics(self._job.evaluate(), "evaluate")

    def _metrics(self, given: Sequence[Metrics], source: str) -> list[Metrics]:
        is_right = len(given) == self._members and all(isinstance(own, Metrics) for own in given)
        self._require(is_right, f"`{source}` should return one Metrics for each seed")
        scalars = ({tag: float(value) for tag, value in own.scalars.items()} for own in given)
        return [replace(own, scalars=plain) for own, plain in zip(given, scalars, strict=True)]

    def facts(self, member: int) -> State:
        return self._storable(self._job.facts(member), "facts", ("data", "privacy", "unlearning"))

    def model(self, member: int) -> State:
        model = self._storable(self._job.model(member), "model", ("privacy",))
        self._require(isinstance(model.get("step"), int), "`model` should have the job's `step`")
        try:
            split(model, self._method.personal_parts(model))
        except (KeyError, TypeError, ValueError) as error:
            raise UserError(
                f"{self._name}: `personal_parts` should list pairs of a description and a tuple "
                'of the model\'s keys, such as ("the stored rows", ("rows",))'
            ) from error
        return model

    def member_state(self, member: int) -> State:
        return self._storable(self._job.member_state(member), "member_state")

    def load_member_state(self, member: int, state: State) -> None:
        self._job.load_member_state(member, state)

    def _storable(self, state: State, place: str, reserved: Collection[str] = ()) -> State:
        for key, value in state.items():
            self._require(
                isinstance(key, str),
                f"`{place}` has the key {key!r}, and needs texts: use str(), and int() on loading",
            )
            self._require(key not in reserved, f"`{place}` has the reserved key {key!r}")
            if isinstance(value, dict):
                self._storable(value, f"{place}.{key}")
            elif not isinstance(value, Tensor):
                self._require(_is_json(value), f"`{place}.{key}` is neither a tensor nor JSON")
        return state


def _is_json(value: object) -> bool:
    try:
        json.dumps(value)
    except (TypeError, ValueError):
        return False
    return True
