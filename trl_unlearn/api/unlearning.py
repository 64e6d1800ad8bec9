"""Forgetting by a run's own method, which does less than training it again."""

import hashlib
import json
import secrets
from collections.abc import Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import numpy as np

from trl_unlearn.api import lineage, receipts
from trl_unlearn.api.cohort import machine_for
from trl_unlearn.api.descendants import relatives
from trl_unlearn.api.filing import Outcome, Particulars, file_receipt
from trl_unlearn.api.provided import Provided
from trl_unlearn.api.renewal import backbone_doubt
from trl_unlearn.api.requests import DeletionRequest
from trl_unlearn.api.revisions import Revision
from trl_unlearn.api.rewriting import rewriting_without, write_revised
from trl_unlearn.api.runs import require_as_checkpointed, seed_folders
from trl_unlearn.configs.bayes import BayesConfig
from trl_unlearn.configs.noisy import NoisyConfig
from trl_unlearn.configs.sharded import ShardedConfig
from trl_unlearn.core.files import write_text
from trl_unlearn.core.people import Forgotten, all_but
from trl_unlearn.training.run_folder import RunFolder

if TYPE_CHECKING:
    from trl_unlearn.api.bayes_requests import Request

Forgettable = BayesConfig | ShardedConfig | NoisyConfig


class Unlearning:
    def __init__(
        self,
        folder: RunFolder,
        config: Forgettable,
        request: DeletionRequest,
        cleanup: ExitStack,
        erased: "Request | None",
    ) -> None:
        self._folder, self._request, self._before = folder, request, folder.read_forgotten()
        self._config = config
        configs: Sequence[Forgettable] = config.for_each_seed()
        self._revisions = [
            open_revision(
                each, own, request.provided, self._before, request.device, cleanup, erased
            )
            for each, own in zip(configs, seed_folders(folder, config), strict=True)
        ]

    def knows(self, users: frozenset[str]) -> set[str]:
        return {user for each in self._revisions for user in each.knows(users)}

    def without(self, users: frozenset[str], particulars: Particulars) -> dict[str, Any]:
        """Rewrite the run without these people, and return the operator's receipt."""
        folder, config, forgotten = self._folder, self._config, self._before.adding(users)
        secret = _coin_secret(folder) if isinstance(config, NoisyConfig) else 0
        revised = [
            each.without(users, _coins(secret, member, users))
            for member, each in enumerate(self._revisions)
        ]
        doubts = [each.claim["reason"] for each in revised if "reason" in each.claim]
        # A Bayesian model knows for itself what earlier deletions left in it.
        if not isinstance(config, BayesConfig) and not receipts.all_exact(folder):
            doubts.append(receipts.INHERITED)
        if any(link.key == "mentor.run" for link in lineage.outdated_by(folder)):
            doubts.append(receipts.OTHER_MENTOR)
        if reason := backbone_doubt(folder, config, users):
            doubts.append(reason)
        claim = dict(
            max((each.claim for each in revised), key=lambda own: len(own.get("reason", "")))
        )
        if doubts:
            claim["reason"] = max(doubts, key=len)
        if "equal_bits" in claim:
            claim["equal_bits"] = all(each.claim["equal_bits"] for each in revised)
        told = {"cost": receipts.totals([each.cost for each in revised])}
        told |= receipts.totals([each.told for each in revised])
        outcome = Outcome(claim, self._revisions[0].relative_to, told, relatives(folder, config))
        kept = {path for each in revised for path in each.kept}
        with rewriting_without(folder, config, forgotten, kept) as staged:
            write_revised(staged, revised, self._request.device, self._request.progress)
            receipt = file_receipt(folder, staged, outcome, particulars)
        return receipt


def open_revision(
    config: Forgettable,
    folder: RunFolder,
    provided: Provided,
    forgotten: Forgotten,
    device_name: str | None,
    cleanup: ExitStack,
    request: "Request | None" = None,
) -> Revision:
    require_as_checkpointed(folder, config)
    config = lineage.located(config, folder)
    device, admits = (
        machine_for(config, cleanup, device_name),
        all_but(config.exclude_users, forgotten),
    )
    if isinstance(config, BayesConfig):
        from trl_unlearn.api.bayes_revision import BayesRevision

        assert request is not None
        return BayesRevision(config, provided, device, folder, request)
    if isinstance(config, NoisyConfig):
        from trl_unlearn.api.noisy_revision import NoisyRevision

        return NoisyRevision(config, provided, admits, device, cleanup, folder)
    from trl_unlearn.api.sharded_revision import ShardedRevision
    from trl_unlearn.api.sharding import Sharding

    sharding = Sharding(config, provided, admits, device, cleanup, folder)
    return ShardedRevision(sharding, config.seed, folder)


def _coin_secret(folder: RunFolder) -> int:
    """It lasts until a deletion is committed, so that one which is run again tosses the same coins.

    A replay takes longer and is likelier to be killed, and fresh coins would then favour keeping.
    """
    if not folder.coins.exists():
        folder.make_private()
        write_text(folder.coins, secrets.token_hex(32))
    return int.from_bytes(folder.coins.read_bytes())


def _coins(secret: int, member: int, users: frozenset[str]) -> np.random.Generator:
    request = hashlib.blake2b(json.dumps(sorted(users)).encode()).digest()
    return np.random.default_rng([secret, member, int.from_bytes(request)])
