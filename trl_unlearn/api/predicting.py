"""`predict`."""

import os
from pathlib import Path

from trl_unlearn.api.loading import load
from trl_unlearn.api.runs import open_run
from trl_unlearn.configs.reward import RewardConfig
from trl_unlearn.core.errors import UserError
from trl_unlearn.data.responses import read_responses


def predict(
    run: str | os.PathLike[str], file: str | os.PathLike[str], *, device: str = "cpu"
) -> dict[str, list[float]]:
    """A reward for each row of `file`, in its order, by column.

    The column is `reward` or, for a file of pairs, one for each side, such as `chosen_reward`.
    """
    folder, config = open_run(run)
    if not isinstance(config, RewardConfig):
        raise UserError(f"{folder.path} is not a reward model; for an agent, use load(run).act")
    columns = read_responses(Path(file).expanduser(), texts=config.reward.backbone is not None)
    model = load(run, device=device)
    return {
        f"{name}_reward" if len(columns) > 1 else "reward": model.score(responses).tolist()
        for name, responses in columns.items()
    }
