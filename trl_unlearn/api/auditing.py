"""`audit`."""

import os
from typing import Any

from trl_unlearn.api.provided import Provided
from trl_unlearn.api.runs import open_run
from trl_unlearn.api.sharded_audit import audit_sharded
from trl_unlearn.configs.bayes import BayesConfig
from trl_unlearn.configs.reward import RewardConfig
from trl_unlearn.configs.sharded import ShardedConfig
from trl_unlearn.core.errors import UserError

TRIAL_LIMITS = (100, 10**6)


def audit(
    run: str | os.PathLike[str],
    *,
    trials: int | None = None,
    data: str | os.PathLike[str] | None = None,
    env: Any = None,
    source: Any = None,
    network: Any = None,
    mentor: Any = None,
) -> dict[str, Any]:
    """Test what a run claims, and leave it as it is. `refuted` says whether the claim fails.

    A reward run gets an empirical lower bound on its epsilon. A sharded run is compared with
    retraining, and gets a membership test before and after some of its people are forgotten.
    A Bayesian run is compared with retraining too, and `data` is its training file as it was.
    """
    folder, config = open_run(run)
    if trials is not None and not TRIAL_LIMITS[0] <= trials <= TRIAL_LIMITS[1]:
        raise UserError("trials should be from {:,} to {:,}".format(*TRIAL_LIMITS))
    if isinstance(config, BayesConfig):
        from trl_unlearn.api.bayes_audit import audit_bayes

        return audit_bayes(folder, config, Provided(env, source, network), data)
    if data is not None:
        raise UserError("only a Bayesian run is audited on a file")
    if isinstance(config, ShardedConfig):
        return audit_sharded(folder, config, Provided(env, source, network, mentor), trials)
    if not isinstance(config, RewardConfig):
        raise UserError(
            f"{folder.path} is not a reward model, a sharded agent or a Bayesian model, and has no "
            "claim to audit that one run could show"
        )
    # Imported here, since Opacus takes seconds to load.
    from trl_unlearn.api.reward_audit import audit_rewards

    return audit_rewards(folder, config, trials)
