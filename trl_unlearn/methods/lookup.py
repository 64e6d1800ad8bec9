"""Finds a config's method, and has it build a run."""

import os
import pkgutil
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from trl_unlearn.configs.common import RunConfig
from trl_unlearn.configs.loading import ALGORITHMS, METHODS
from trl_unlearn.core.errors import UserError
from trl_unlearn.core.importing import load_method_class
from trl_unlearn.core.people import Forgotten, all_but
from trl_unlearn.core.stored import verify_folder
from trl_unlearn.methods.base import Context, Method, StoredRun
from trl_unlearn.methods.checks import checked_setup
from trl_unlearn.methods.user_objects import UserObjects
from trl_unlearn.privacy.distributed import ProcessGroup
from trl_unlearn.store.lineage import located
from trl_unlearn.store.opening import only_seed, open_run
from trl_unlearn.store.origins import read_origin
from trl_unlearn.store.run_folder import RunFolder
from trl_unlearn.training.devices import resolve_device, select_device
from trl_unlearn.training.runner import Runner

# Each is imported on first use, since some need libraries that take seconds to load.
BUILT_IN = {
    **dict.fromkeys(filter(METHODS.__contains__, ALGORITHMS), "off_policy.method:OffPolicyMethod"),
    "tabular": "planner.method:PlannerMethod",
    "kernel": "planner.method:PlannerMethod",
    "mentored": "mentored.method:ImitationMethod",
    "hedge": "mentored.method:HedgeMethod",
    "sharded": "sharded.method:ShardedMethod",
    "logged": "sharded.method:LoggedMethod",
    "aligned": "aligned.method:AlignedMethod",
    "noisy": "noisy.method:NoisyMethod",
    "reward": "reward.method:RewardMethod",
    "dpo": "reward.method:DpoMethod",
    "bayes": "bayes.method:BayesMethod",
}
# What loads a text reward model's export, which is a stock classifier and has no config of ours.
OF_A_CLASSIFIER = "trl_unlearn.methods.reward.model:RewardModel.of_classifier"


def is_built_in(config: RunConfig) -> bool:
    return config.method.lower() in BUILT_IN


def method_of(config: RunConfig) -> Method[Any]:
    """Return the method that a config names: a built-in one, or one from another package."""
    if (name := config.method.lower()) in BUILT_IN:
        found = pkgutil.resolve_name(f"trl_unlearn.methods.{BUILT_IN[name]}")
    else:
        found = load_method_class(name)
    if Method not in getattr(found, "__mro__", ()):
        raise UserError(f"method {name} should be a subclass of trl_unlearn.extend.Method")
    if lacking := sorted(found.__abstractmethods__):
        raise UserError(f"method {name} is incomplete: it has no {', '.join(lacking)}")
    method: Method[Any] = found()
    return method


def training_context(
    configs: Sequence[RunConfig],
    user_objects: UserObjects,
    forgotten: Forgotten,
    cleanup: ExitStack,
    resumed: RunFolder | None = None,
    group: ProcessGroup | None = None,
) -> Context[Any]:
    """Return what these seeds' job is built from. `resumed` is one's folder, unless it is new."""
    config = located(configs[0], resumed)
    return Context(
        config,
        [each.seed for each in configs],
        user_objects,
        all_but(config.exclude_users, forgotten),
        select_device(config, cleanup),
        cleanup,
        resumed,
        checks_ids=not (resumed and resumed.checkpoint.exists()),
        group=group,
    )


def build_runner(configs: Sequence[RunConfig], context: Context[Any]) -> Runner:
    """Have the method check the set-up and make its job. `configs` are the seeds' as stored."""
    method = method_of(context.config)
    setup = method.build(context)
    if not is_built_in(context.config):
        setup = checked_setup(setup, method, context)
    return Runner(configs, setup, context.device, method.personal_parts, method.tags)


def load_run(run: str | os.PathLike[str], user_objects: UserObjects, device: str = "cpu") -> Any:
    """Load the model of a run with one seed, or of an export."""
    if not RunFolder(path := Path(run).expanduser()).config.exists() and read_origin(path):
        return pkgutil.resolve_name(OF_A_CLASSIFIER)(path, resolve_device(device))
    folder, config = open_run(run, {"device": device})
    verify_folder(folder.path)
    return method_of(config).load(StoredRun(only_seed(folder, config), config, user_objects))


def has_ids(folder: RunFolder, config: RunConfig) -> bool | None:
    """Return whether a run knows its people by id, and not by row. None is not known."""
    if not config.value_of("data.path"):
        return True
    files = method_of(config).users(StoredRun(folder, config).seeds()[0], frozenset())
    return next((each.is_named for each in files if each.key == "data.path"), None)
