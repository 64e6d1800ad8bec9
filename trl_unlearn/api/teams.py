"""`train` and `resume` under torchrun: one process leads, and the others lend a hand."""

import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from trl_unlearn.api.cohort import machine_for
from trl_unlearn.api.machine import resolve_device
from trl_unlearn.api.runs import seed_folders
from trl_unlearn.configs.loading import Config
from trl_unlearn.configs.reward import RewardConfig
from trl_unlearn.core.errors import RunError, UserError
from trl_unlearn.core.people import Forgotten, all_but
from trl_unlearn.rewards.team import DISMISSED, Team
from trl_unlearn.training.run_folder import RunFolder


def as_a_team(
    config: Config, forgotten: Forgotten, resumed: RunFolder | None, lead: Callable[[Team], Path]
) -> Path:
    """Every process returns the run's folder."""
    if not isinstance(config, RewardConfig) or config.mechanism != "dp_sgd":
        raise UserError(
            "only a reward model that trains by DP-SGD runs under torchrun; `sweep` spreads others"
        )
    team = Team.join(resolve_device(config.device))
    if not team.leads:
        return _follow(team, config, forgotten, resumed)
    folder = b""
    try:
        folder = bytes(path := lead(team))
        return path
    finally:
        with suppress(RunError):
            if not team.is_mid_step:  # Otherwise they stop when this process does.
                team.send([DISMISSED, *folder])


def _follow(
    team: Team, config: RewardConfig, forgotten: Forgotten, resumed: RunFolder | None
) -> Path:
    # Here, since Opacus takes seconds to load.
    from trl_unlearn.api.reward_assembly import assemble_rewards
    from trl_unlearn.rewards.job import RewardJob

    seeds = [each.seed for each in config.for_each_seed()]
    with ExitStack() as cleanup:
        first = resumed and seed_folders(resumed, config)[0]
        admits, device = all_but(config.exclude_users, forgotten), machine_for(config, cleanup)
        job = assemble_rewards(config, seeds, admits, device, first, team).job
        assert isinstance(job, RewardJob)
        with _leaving_signals_to_the_leader():
            while (order := team.receive())[0] != DISMISSED:
                job.help_with(order)
    if len(order) == 1:
        raise RunError("the leading process has stopped, and says why")
    return Path(bytes(order[1:].tolist()).decode(errors="surrogateescape"))


@contextmanager
def _leaving_signals_to_the_leader() -> Iterator[None]:
    """Torchrun sends them to all. The leader needs the others to end its step, and then saves."""
    numbers = signal.SIGINT, signal.SIGTERM
    previous = [signal.signal(number, signal.SIG_IGN) for number in numbers]
    try:
        yield
    finally:
        for number, handler in zip(numbers, previous, strict=True):
            signal.signal(number, handler)
