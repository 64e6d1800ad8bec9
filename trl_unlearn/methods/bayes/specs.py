"""Turns a Bayesian config into the settings of its model and of its fit."""

import torch
from torch import nn

from trl_unlearn.bayes.fitting import FitSettings
from trl_unlearn.bayes.frames import MakeNetwork
from trl_unlearn.bayes.tuning import NAMES, ModelSpec
from trl_unlearn.bayes.unlearning import Unlearner
from trl_unlearn.configs.bayes import MAX_WEIGHTS, BayesConfig
from trl_unlearn.core.errors import UserError
from trl_unlearn.core.modules import initialising, trainable_in_eval_mode
from trl_unlearn.methods.user_objects import UserObjects


def plan(config: BayesConfig, user_objects: UserObjects, device: torch.device) -> Unlearner:
    """Return what trains this config's model, and erases rows from it."""
    model, kernel, standardise = config.model, config.kernel, config.data.standardise
    if standardise is None:
        standardise = config.network.module is None and config.can_standardise
    given = {
        name: value for name, value in (*model, *kernel) if name in NAMES and value is not None
    }
    spec = ModelSpec(
        task=model.task,
        scaling=config.data.scaling if standardise else None,
        sample=model.sample,
        kernel=kernel.name if model.kind == "gp" else None,
        inducing=kernel.inducing,
        hidden=config.network.hidden,
        given=given,
        make_network=network_maker(config, user_objects, device),
        max_weights=MAX_WEIGHTS,
        seed=config.seed,
        device=device,
    )
    settings = FitSettings(
        model.posterior,
        model.flow_layers,
        config.updates,
        config.lr,
        config.batch_size,
        config.seed,
    )
    return Unlearner(spec, settings, config.unlearning.relearn)


def network_maker(
    config: BayesConfig, user_objects: UserObjects, device: torch.device
) -> MakeNetwork:
    factory = user_objects.network_factory(config.network)

    def make(inputs: int) -> nn.Module | None:
        """Build the user's network in float64, so that a row's features ignore its batch."""
        if factory is None:
            return None
        try:
            with initialising(config.seed, "frozen network"), torch.no_grad():
                network = factory((inputs,), config.network.outputs).double().to(device)
                network = trainable_in_eval_mode(network)
                shape = network(torch.zeros(2, inputs, dtype=torch.float64, device=device)).shape
        except Exception as error:
            raise UserError(
                f"the network does not run on rows of {inputs} float64 inputs: "
                f"{type(error).__name__}: {error}"
            ) from error
        if len(shape) != 2 or shape[0] != 2:
            raise UserError(f"the network turns 2 rows into {tuple(shape)}, not (2, features)")
        return network.requires_grad_(False)

    return make
