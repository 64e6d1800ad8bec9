"""Weights that were learned from a source alone, for seeds and shards to start from."""

from collections.abc import Generator, Iterator, Sequence

import torch

from trl_unlearn.agents.nn.networks import MemberQNetwork
from trl_unlearn.agents.policy import training_policy
from trl_unlearn.configs.dqn import DqnConfig
from trl_unlearn.core.errors import UserError
from trl_unlearn.core.seeding import derive_seed
from trl_unlearn.core.spaces import Codecs
from trl_unlearn.core.state import State, copy_into, load_state, save_state
from trl_unlearn.methods.off_policy.dqn import build_learner, train_frequency
from trl_unlearn.methods.rl.environments import require_same_spaces
from trl_unlearn.methods.rl.experience import ExperienceBuilder
from trl_unlearn.methods.rl.networks import build_network
from trl_unlearn.methods.rl.sources import OpenSource
from trl_unlearn.methods.user_objects import UserObjects
from trl_unlearn.store.opening import only_seed, open_run, read_model, seed_folders
from trl_unlearn.store.run_folder import RunFolder
from trl_unlearn.training.best_model import ModelSelection
from trl_unlearn.training.online import OnlineJob
from trl_unlearn.training.streams import Stream, rows_of
from trl_unlearn.training.update_schedule import DataSources, GradientSteps


class Pretraining:
    """Plain DQN on a source, with the run's own network and settings."""

    def __init__(
        self, config: DqnConfig, description: State, user_objects: UserObjects, device: torch.device
    ) -> None:
        alone = config.transfer.model_copy(update={"mode": "none"})
        self._config = config.model_copy(update={"transfer": alone})
        self.description = {key: description[key] for key in ("spaces", "network")}
        self._user_objects, self._device = user_objects, device

    def network(self, seeds: Sequence[int]) -> MemberQNetwork:
        return build_network(self.description | {"correction": None}, seeds, self._user_objects)

    def __call__(
        self, source: OpenSource, steps: int, seeds: Sequence[int], names: Sequence[str]
    ) -> Generator[None, None, list[State]]:
        """Yields between short stretches, and returns each seed's weights."""
        config, device = self._config, self._device
        codecs = Codecs.from_description(self.description["spaces"])
        builder = ExperienceBuilder(
            config, codecs, device, steps, min(config.dqn.buffer_size, steps)
        )
        network = self.network(seeds).to(device)
        learner = build_learner(config, network)
        experience = builder.source(
            source, seeds, names, training_policy(network, codecs.observations)
        )
        job = OnlineJob(
            GradientSteps(
                learner, DataSources(names, rows_of(experience)), train_frequency(config, codecs)
            ),
            experience if isinstance(experience, Stream) else None,
            ModelSelection(learner, self.description, keep_best=False),
        )
        while job.step < steps:
            job.advance(steps)
            yield
        return [network.experts[0].base.member_weights(member) for member in range(len(seeds))]


class SharedStart:
    """It depends on no run's seed. Each seed's folder keeps a copy, and then needs nothing else."""

    def __init__(
        self,
        config: DqnConfig,
        pretraining: Pretraining,
        sources: Sequence[OpenSource],
        folder: RunFolder | None,
    ) -> None:
        self._pretraining, self._sources = pretraining, sources
        self._steps = config.transfer.pretrain
        self._folders: list[RunFolder] = []
        self._state: State | None = None
        if folder and folder.start.exists():
            self._state = load_state(folder.start)
        elif (run := config.transfer.start) is not None:
            if folder and folder.model.exists():
                raise UserError(f"{folder.start} is missing")
            try:
                self._state = _taken_from(run, pretraining)
            except UserError as error:
                raise UserError(f"transfer.start: {error}") from error

    @property
    def has_people(self) -> bool:
        return bool(self._state["has_people"] if self._state else self._sources[0].people)

    def keep_in(self, folder: RunFolder) -> None:
        if self._state is None:
            self._folders.append(folder)
        elif not folder.start.exists():
            folder.make_private()
            save_state(folder.start, self._state)

    def weights(self) -> Generator[None, None, State]:
        if self._state is None:
            found: State = {"has_people": self.has_people}
            (found["weights"],) = yield from self._pretraining(
                self._sources[0], self._steps, [derive_seed(0, "start")], ["the pretraining"]
            )
            self._state = self._pretraining.description | found
            for folder in self._folders:
                self.keep_in(folder)
        weights: State = self._state["weights"]
        return weights

    def applied_to(self, network: MemberQNetwork, members: int) -> Iterator[None]:
        weights = yield from self.weights()
        start_from(network, [weights] * members)


def start_from(network: MemberQNetwork, starts: Sequence[State]) -> None:
    """A guard's last expert owes nothing to any source."""
    for expert in network.experts:
        if expert.correction is not None or len(network.experts) == 1:
            for member, weights in enumerate(starts):
                copy_into(expert.base.member_weights(member), weights)


def _taken_from(run: str, pretraining: Pretraining) -> State:
    """That run's own start or, if it is plain DQN, its model."""
    folder, config = open_run(run)
    if (first := seed_folders(folder, config)[0]).start.exists():
        state = load_state(first.start)
    elif isinstance(config, DqnConfig) and config.transfer.has_start:
        raise UserError(f"{first.start} is missing")
    elif config.method == "dqn" and isinstance(config, DqnConfig) and config.transfer.mode != "rwt":
        model = read_model(only_seed(folder, config))
        weights = {name.removeprefix("base."): each for name, each in model["weights"].items()}
        state = {key: model[key] for key in pretraining.description}
        state |= {"weights": weights, "has_people": True}
    else:
        raise UserError(f"{folder.path} is not a single Q-network, and has no start of its own")
    theirs, ours = (
        Codecs.from_description(each["spaces"]) for each in (state, pretraining.description)
    )
    require_same_spaces(theirs, run, ours, "this run")
    for key, value in pretraining.description["network"].items():
        if state["network"][key] != value:
            raise UserError(f"{run} has network.{key}={state['network'][key]}, not {value}")
    copy_into(pretraining.network([0]).experts[0].base.member_weights(0), state["weights"])
    return state
