"""Learns weights from a source alone, for seeds and shards to start from."""

import functools
import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from trl_unlearn.core.codecs import BoxCodec, Codecs
from trl_unlearn.core.errors import UserError
from trl_unlearn.core.interfaces import Phase, Points
from trl_unlearn.core.seeding import derive_seed
from trl_unlearn.core.state import State, copy_into, load_state, save_state
from trl_unlearn.methods.base import Context
from trl_unlearn.methods.off_policy.algorithms import algorithm_of, describe_model
from trl_unlearn.methods.off_policy.members import Members
from trl_unlearn.methods.rl.environments import require_same_spaces
from trl_unlearn.methods.rl.sources import OpenSource
from trl_unlearn.ops.schedules import next_multiple
from trl_unlearn.store.opening import only_seed, open_run, read_model, seed_folders
from trl_unlearn.store.run_folder import RunFolder
from trl_unlearn.training.online import OnlineJob

logger = logging.getLogger(__name__)

# What a start's file keeps of the model's description.
DESCRIBED = ("algorithm", "spaces", "network", "units")
# The job's tags that pretraining draws, and its own for them.
CURVES = {
    "train/source_return": "pretrain/return",
    "train/source_episode_length": "pretrain/episode_length",
    "train/loss": "pretrain/loss",
    "train/q_value": "pretrain/q_value",
}
CURVE_POINTS = 100


class PretrainingPhase:
    """The `Phase` that trains a run's starts or, if they are stored, only draws their curves.

    A start has `weights` and, unless it was borrowed or is old, its `curves`. `keys` names the one
    of each of the run's seeds, and `stored` has those that exist. Unless all do, `build` makes a
    learner for each key, and `save` stores its start.
    """

    label, is_kept = "pretraining", False

    def __init__(
        self,
        steps: int,
        keys: Sequence[int],
        stored: dict[int, State],
        build: Callable[[Sequence[int]], tuple[Members, OnlineJob]],
        save: Callable[[int, State], None],
    ) -> None:
        self._keys, self._build, self._save = keys, build, save
        self._lacking = [] if stored.keys() >= set(keys) else list(dict.fromkeys(keys))
        self._curves: dict[int, list[tuple[int, dict[str, float]]]] = {
            key: [] if self._lacking else stored[key].get("curves", []) for key in keys
        }
        self.step, self.steps = 0 if self._lacking else steps, steps
        self.identity = f"{steps} steps of pretraining for {self._lacking}"

    @functools.cached_property
    def _learning(self) -> tuple[Members, OnlineJob]:
        return self._build(self._lacking)

    def advance(self, period: int) -> None:
        (_, job), log_every = self._learning, max(1, self.steps // CURVE_POINTS)
        due = (next_multiple(job.step, each) for each in (period, log_every) if each)
        job.advance(min(self.steps, *due))
        self.step = job.step
        if self.step % log_every == 0 or self.step == self.steps:
            for key, own in zip(self._lacking, job.take_metrics(), strict=True):
                found = {new: own.scalars[tag] for tag, new in CURVES.items() if tag in own.scalars}
                self._curves[key] += [(self.step, found)] if found else []

    def points(self, member: int) -> Points:
        return self._curves[self._keys[member]]

    def state(self) -> State:
        _, job = self._learning
        members = {
            str(key): {"job": _cloned(job.member_state(at)), "curves": self._curves[key]}
            for at, key in enumerate(self._lacking)
        }
        return {"step": self.step, "members": members}

    def load_state(self, state: State) -> None:
        _, job = self._learning
        self.step = job.step = state["step"]
        for at, key in enumerate(self._lacking):
            job.load_member_state(at, state["members"][str(key)]["job"])
            self._curves[key] = state["members"][str(key)]["curves"]

    def finish(self) -> None:
        if not self._lacking:
            return
        members, _ = self._learning
        for at, key in enumerate(self._lacking):
            weights = members.algorithm.start_weights(members.networks, at)[0]
            self._save(key, {"weights": weights, "curves": self._curves[key]})
        del self._learning  # This frees its replay, and any workers.


def _cloned(state: Any) -> Any:
    """Copy a state's tensors. Members share some, and one file cannot hold a tensor twice."""
    if isinstance(state, dict):
        return {key: _cloned(value) for key, value in state.items()}
    return state.clone() if isinstance(state, torch.Tensor) else state


class Pretraining:
    """Trains the run's algorithm on a source, with the run's settings and without transfer."""

    def __init__(self, context: Context[Any], codecs: Codecs) -> None:
        alone = context.config.transfer.model_copy(update={"mode": "none", "adapt": 0})
        config = context.config.model_copy(update={"transfer": alone})
        self._context, self._codecs = replace(context, config=config), codecs
        self._model = describe_model(config, codecs)
        self.description = {key: self._model[key] for key in DESCRIBED if key in self._model}

    def learners(
        self, source: OpenSource, steps: int, seeds: Sequence[int], names: Sequence[str]
    ) -> tuple[Members, OnlineJob]:
        """Return a learner for each seed, and the job that trains them on the source."""
        members = Members(replace(self._context, seeds=seeds), self._model, names, steps)
        return members, members.job(members.builder.source(source))

    def taken_from(self, run: str) -> State:
        """Return another run's start or, if it has one agent and no correction, its model."""
        folder, config = open_run(run)
        if (first := seed_folders(folder, config)[0]).start.exists():
            state = load_state(first.start)
        elif config.value_of("transfer.has_start"):
            raise UserError(f"{first.start} is missing")
        elif (
            config.method in (config.value_of("algorithm"), "aligned")
            and config.value_of("transfer.mode") != "rwt"
        ):
            state = read_model(only_seed(folder, config))
        else:
            raise UserError(f"{folder.path} is not a single network, and has no start of its own")
        self._require_fitting(run, state)
        algorithm, user_objects = algorithm_of(self._model), self._context.user_objects
        networks = algorithm.networks(self._model, [0], user_objects, torch.device("cpu"))
        (views,) = algorithm.start_weights(networks, 0)
        if "has_people" in state:  # It is a start already, and this checks its shapes.
            copy_into(views, state["weights"])
            state.pop("curves", None)
            return state
        copy_into(networks.member_weights(0), state["weights"])
        described = {key: state[key] for key in self.description}
        return described | {"weights": views, "has_people": True}

    def _require_fitting(self, run: str, state: State) -> None:
        if state.get("algorithm") != self._model.get("algorithm"):
            theirs, ours = algorithm_of(state).title, algorithm_of(self._model).title
            raise UserError(f"{run} was trained by {theirs}, not {ours}")
        codecs = Codecs.from_description(state["spaces"])
        require_same_spaces(codecs, run, self._codecs, "this run")
        stored = _settings(state)
        if other := [key for key, value in _settings(self._model).items() if stored[key] != value]:
            keys = " ".join(f"{key}={stored[key]}" for key in other)
            raise UserError(f"{run} has {keys}, and this run must have the same")
        _compare_bounds(run, codecs, self._codecs)


def _compare_bounds(run: str, started: Codecs, codecs: Codecs) -> None:
    """Warn of a start whose actions have other bounds, or refuse it if other entries are fixed."""
    theirs, ours = started.actions, codecs.actions
    if not (isinstance(theirs, BoxCodec) and isinstance(ours, BoxCodec)):
        return
    if ((theirs.low == theirs.high) != (ours.low == ours.high)).any():
        raise UserError(f"{run} and this run need equal bounds on the same entries of an action")
    if not np.array_equal([theirs.low, theirs.high], [ours.low, ours.high]):
        logger.warning(
            "%s has other bounds on its actions, so the start acts at the same share of this "
            "run's range, not at the same values",
            run,
        )


def _settings(model: State) -> State:
    """Return the config's keys that decide what a model's weights mean."""
    network, units = model["network"], model.get("units")
    network = {"layer_norm": False, "cnn": "small"} | network
    scaling = {"standardise": bool(units), "data.standardise": not units or units["inputs"]}
    return {f"network.{key}": value for key, value in network.items()} | scaling


class SharedStart:
    """The pretrained weights that every seed and shard of a run starts from.

    They depend on no run's seed. Each seed's folder keeps a copy, and then needs nothing else.
    """

    def __init__(
        self, context: Context[Any], codecs: Codecs, sources: Sequence[OpenSource]
    ) -> None:
        folder, transfer = context.folder, context.config.transfer
        self._pretraining, self._sources = Pretraining(context, codecs), sources
        self._steps = transfer.pretrain
        self._state: State | None = None
        if folder and folder.start.exists():
            self._state = load_state(folder.start)
        elif transfer.start is not None:
            if folder and folder.model.exists():
                raise UserError(f"{folder.start} is missing")
            try:
                self._state = self._pretraining.taken_from(transfer.start)
            except UserError as error:
                raise UserError(f"transfer.start: {error}") from error

    @property
    def has_people(self) -> bool:
        return bool(self._state["has_people"] if self._state else self._sources[0].people)

    def save(self, folder: RunFolder) -> None:
        """Save the start in the folder, unless it is there already or is yet to be trained."""
        if self._state is not None and not folder.start.exists():
            folder.make_private()
            save_state(folder.start, self._state)

    @property
    def weights(self) -> State | None:
        """The start's weights, or None while they are yet to be trained."""
        return self._state["weights"] if self._state else None

    def phase(self, folders: Sequence[RunFolder]) -> Phase:
        """Return the phase that trains the start, if need be, and saves it in `folders`."""

        def build(_keys: Sequence[int]) -> tuple[Members, OnlineJob]:
            seeds, names = [derive_seed(0, "start")], ["the pretraining"]
            return self._pretraining.learners(self._sources[0], self._steps, seeds, names)

        def save(_key: int, start: State) -> None:
            self._state = self._pretraining.description | {"has_people": self.has_people} | start
            for folder in folders:
                self.save(folder)

        stored = {0: self._state} if self._state else {}
        return PretrainingPhase(self._steps, [0] * len(folders), stored, build, save)
