"""`train` and `resume` under torchrun: one process leads, and the others share its steps."""

import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from trl_unlearn.configs.reward import RewardConfig
from trl_unlearn.core.errors import RunError, UserError
from trl_unlearn.core.people import Forgotten
from trl_unlearn.methods.lookup import training_context
from trl_unlearn.methods.reward.building import build_rewards
from trl_unlearn.methods.user_objects import UserObjects
from trl_unlearn.privacy.distributed import STOP, ProcessGroup
from trl_unlearn.rewards.job import RewardJob
from trl_unlearn.store.opening import seed_folders
from trl_unlearn.store.run_folder import RunFolder
from trl_unlearn.training.devices import resolve_device
from trl_unlearn.training.phase import complete


def run_distributed(
    config: RewardConfig,
    forgotten: Forgotten,
    resumed: RunFolder | None,
    lead: Callable[[ProcessGroup], Path],
) -> Path:
    """Run `lead` in the first process and work for it in the rest. All return the run's folder."""
    if config.mechanism != "dp_sgd":
        raise UserError(
            "only a reward model that trains by DP-SGD runs under torchrun; `sweep` spreads others"
        )
    group = ProcessGroup.join(resolve_device(config.device))
    if not group.is_leader:
        return _run_worker(group, config, forgotten, resumed)
    folder = b""
    try:
        folder = bytes(path := lead(group))
        return path
    finally:
        with suppress(RunError):
            if not group.is_mid_step:  # Otherwise they stop when this process does.
                group.send([STOP, *folder])


def _run_worker(
    group: ProcessGroup, config: RewardConfig, forgotten: Forgotten, resumed: RunFolder | None
) -> Path:
    with ExitStack() as cleanup:
        first, configs = resumed and seed_folders(resumed, config)[0], config.for_each_seed()
        context = training_context(configs, UserObjects(), forgotten, cleanup, first, group)
        job = (setup := build_rewards(context)).start([])
        assert isinstance(job, RewardJob)
        if setup.preparation:
            complete(setup.preparation.open([]))
            job.rebuild()
        with _leaving_signals_to_the_leader():
            while (order := group.receive())[0] != STOP:
                job.help_with(order)
    if len(order) == 1:
        raise RunError("the leading process has stopped, and says why")
    return Path(bytes(order[1:].tolist()).decode(errors="surrogateescape"))


@contextmanager
def _leaving_signals_to_the_leader() -> Iterator[None]:
    """Ignore the signals that torchrun sends to all: the leader needs us to end its last step."""
    numbers = signal.SIGINT, signal.SIGTERM
    previous = [signal.signal(number, signal.SIG_IGN) for number in numbers]
    try:
        yield
    finally:
        for number, handler in zip(numbers, previous, strict=True):
            signal.signal(number, handler)
