"""What a model file says of its network, and the way back from that to a network."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from trl_unlearn.agents.networks import CorrectionShape, QNetwork, build_q_network
from trl_unlearn.agents.policy import Agent, GreedyPolicy
from trl_unlearn.api.machine import resolve_device
from trl_unlearn.api.provided import Provided
from trl_unlearn.configs.loading import load_config
from trl_unlearn.configs.schema import Config, Network
from trl_unlearn.core.errors import UserError
from trl_unlearn.core.spaces import Codecs
from trl_unlearn.core.state import State, copy_into, load_state
from trl_unlearn.training.run_folder import RunFolder


def describe_model(config: Config, codecs: Codecs) -> State:
    """Nothing about training, so that equal weights make equal files."""
    shape = config.transfer.correction.model_dump(include=set(CorrectionShape._fields))
    return {
        "method": config.method,
        "spaces": codecs.description,
        "network": config.network.model_dump(),
        "correction": shape if config.transfer.mode == "rwt" else None,
    }


def build_network(description: State, seeds: Sequence[int], provided: Provided) -> QNetwork:
    network = Network.model_validate(description["network"])
    return build_q_network(
        Codecs.from_description(description["spaces"]),
        seeds,
        hidden=network.hidden,
        dueling=network.dueling,
        correction=description["correction"] and CorrectionShape(**description["correction"]),
        factory=provided.network_factory(network),
    )


def load_policy(
    folder: RunFolder, provided: Provided, device: torch.device
) -> tuple[GreedyPolicy, Codecs]:
    if not folder.model.exists():
        raise UserError(f"{folder.path} has no model yet: `resume` trains it")
    model = load_state(folder.model)
    network = build_network(model, [0], provided)
    copy_into(network.member_weights(0), model["weights"])
    return GreedyPolicy(network.to(device), device), Codecs.from_description(model["spaces"])


def open_run(run: str | os.PathLike[str], *overrides: dict[str, Any]) -> tuple[RunFolder, Config]:
    folder = RunFolder(Path(run).expanduser())
    folder.require_run()
    return folder, load_config(folder.config, *overrides)


def seed_folders(folder: RunFolder, config: Config) -> list[RunFolder]:
    return [folder.of_seed(seed) for seed in config.seeds] if config.seeds else [folder]


def load(run: str | os.PathLike[str], *, network: Any = None, device: str = "cpu") -> Agent:
    """The run's shipped model. It needs no environment, and nothing from `private/`.

    Pass `network` again if the run was given one that cannot be imported.
    """
    folder, config = open_run(run, {"device": device})
    first, *others = seed_folders(folder, config)
    if others:
        raise UserError(f"{folder.path} holds a run for each seed: load one, such as {first.path}")
    return Agent(*load_policy(first, Provided(network=network), resolve_device(config.device)))
