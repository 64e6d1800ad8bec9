"""Takes people's votes out of a private run's files, and leaves its model as it is."""

import torch

from trl_unlearn.configs.reward import RewardConfig
from trl_unlearn.core.errors import UserError
from trl_unlearn.core.state import State, load_state, save_state
from trl_unlearn.data.stored import save_preferences
from trl_unlearn.methods.base import InputCopy, StoredRun
from trl_unlearn.methods.reward.data import counts_of, find_pairs, remaining_pairs
from trl_unlearn.methods.reward.plans import keep_plan, stored_plan
from trl_unlearn.store.run_configs import read_config


def copy_pairs(run: StoredRun[RewardConfig], to: InputCopy) -> State:
    """Copy the votes of those who stay, and return their counts by split."""
    data, counts = run.config.data, {}
    for split, given in (("train", data.path), ("test", data.test_path)):
        if given is not None:
            pairs = remaining_pairs(run.config, split, run.folder, to.user_filter)
            save_preferences(to.folder.pairs(split), pairs)
            counts[split] = counts_of(pairs)
    return counts


def erase_votes(run: StoredRun[RewardConfig], to: InputCopy, job: State) -> State:
    """Copy the votes, counts, plan and scaling, and return the job's state for those who stay."""
    pairs, plan = (
        find_pairs(run.config, "train", run.folder, run.user_filter),
        stored_plan(run.folder),
    )
    assert pairs is not None
    assert plan is not None
    config = read_config(to.folder)
    assert isinstance(config, RewardConfig)
    keep_plan(plan, config, copy_pairs(run, to), to.folder)
    if run.folder.scaling.exists():
        save_state(to.folder.scaling, load_state(run.folder.scaling))
    stays, estimator = torch.tensor([*map(to.user_filter, pairs.users)]), job["estimator"]
    if not stays.any():
        raise UserError("no one would be left in the train pairs")
    if "step_of" in estimator:
        estimator = estimator | {"step_of": estimator["step_of"][stays]}
    return job | {"signs": job["signs"][stays], "estimator": estimator}
