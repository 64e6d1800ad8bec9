"""Learns weights from a source alone, for seeds and shards to start from."""

from collections.abc import Generator, Sequence
from dataclasses import replace
from typing import Any

import torch

from trl_unlearn.core.codecs import Codecs
from trl_unlearn.core.errors import UserError
from trl_unlearn.core.seeding import derive_seed
from trl_unlearn.core.state import State, copy_into, load_state, save_state
from trl_unlearn.methods.base import Context
from trl_unlearn.methods.off_policy.algorithms import algorithm_of, describe_model
from trl_unlearn.methods.off_policy.members import Members
from trl_unlearn.methods.rl.environments import require_same_spaces
from trl_unlearn.methods.rl.sources import OpenSource
from trl_unlearn.store.opening import only_seed, open_run, read_model, seed_folders
from trl_unlearn.store.run_folder import RunFolder

# What a start's file keeps of the model's description.
DESCRIBED = ("algorithm", "spaces", "network")


class Pretraining:
    """Trains the run's algorithm on a source, with the run's settings and without transfer."""

    def __init__(self, context: Context[Any], codecs: Codecs) -> None:
        alone = context.config.transfer.model_copy(update={"mode": "none"})
        config = context.config.model_copy(update={"transfer": alone})
        self._context, self._codecs = replace(context, config=config), codecs
        self._model = describe_model(config, codecs)
        self.description = {key: self._model[key] for key in DESCRIBED if key in self._model}

    def __call__(
        self, source: OpenSource, steps: int, seeds: Sequence[int], names: Sequence[str]
    ) -> Generator[None, None, list[State]]:
        """Yield between short chunks of training, and return each seed's weights."""
        members = Members(replace(self._context, seeds=seeds), self._model, names, steps)
        job = members.job(members.builder.source(source))
        while job.step < steps:
            job.advance(steps)
            yield
        return [
            members.algorithm.start_weights(members.networks, at)[0] for at in range(len(seeds))
        ]

    def taken_from(self, run: str) -> State:
        """Return another run's start or, if it has one agent and no correction, its model."""
        folder, config = open_run(run)
        if (first := seed_folders(folder, config)[0]).start.exists():
            state = load_state(first.start)
        elif config.value_of("transfer.has_start"):
            raise UserError(f"{first.start} is missing")
        elif config.method == "dqn" and config.value_of("transfer.mode") != "rwt":
            state = read_model(only_seed(folder, config))
        else:
            raise UserError(f"{folder.path} is not a single network, and has no start of its own")
        self._require_fitting(run, state)
        algorithm, user_objects = algorithm_of(self._model), self._context.user_objects
        networks = algorithm.networks(self._model, [0], user_objects, torch.device("cpu"))
        (views,) = algorithm.start_weights(networks, 0)
        if "has_people" in state:  # It is a start already, and this checks its shapes.
            copy_into(views, state["weights"])
            return state
        copy_into(networks.member_weights(0), state["weights"])
        described = {key: state[key] for key in self.description}
        return described | {"weights": views, "has_people": True}

    def _require_fitting(self, run: str, state: State) -> None:
        if state.get("algorithm") != self._model.get("algorithm"):
            theirs, ours = algorithm_of(state).title, algorithm_of(self._model).title
            raise UserError(f"{run} was trained by {theirs}, not {ours}")
        require_same_spaces(Codecs.from_description(state["spaces"]), run, self._codecs, "this run")
        for key, value in self._model["network"].items():
            if state["network"][key] != value:
                raise UserError(f"{run} has network.{key}={state['network'][key]}, not {value}")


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

    def weights(self, folders: Sequence[RunFolder]) -> Generator[None, None, State]:
        """Return the weights. If need be, train them in chunks first and save them in `folders`."""
        if self._state is None:
            found: State = {"has_people": self.has_people}
            (found["weights"],) = yield from self._pretraining(
                self._sources[0], self._steps, [derive_seed(0, "start")], ["the pretraining"]
            )
            self._state = self._pretraining.description | found
            for folder in folders:
                self.save(folder)
        weights: State = self._state["weights"]
        return weights
