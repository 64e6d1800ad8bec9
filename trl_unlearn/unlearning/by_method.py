"""Forgetting by a run's own method, which does less than training it again."""

import hashlib
import json
import secrets
from collections.abc import Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import numpy as np

from trl_unlearn.configs.bayes import BayesConfig
from trl_unlearn.configs.noisy import NoisyConfig
from trl_unlearn.configs.sharded import ShardedConfig
from trl_unlearn.core.files import write_text
from trl_unlearn.core.people import Forgotten, all_but
from trl_unlearn.methods.base import Revision
from trl_unlearn.methods.user_objects import UserObjects
from trl_unlearn.store import lineage, receipts
from trl_unlearn.store.descendants import relatives
from trl_unlearn.store.opening import require_as_checkpointed, seed_folders
from trl_unlearn.store.run_folder import RunFolder
from trl_unlearn.training.runner import machine_for
from trl_unlearn.unlearning.filing import DeletionOutcome, RequestDetails, file_receipt
from trl_unlearn.unlearning.request import DeletionRequest
from trl_unlearn.unlearning.rewriting import rewriting_without, write_revised
from trl_unlearn.unlearning.stale_parents import backbone_doubt

if TYPE_CHECKING:
    from trl_unlearn.methods.bayes.request import Request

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
                each, own, request.user_objects, self._before, request.device, cleanup, erased
            )
            for each, own in zip(configs, seed_folders(folder, config), strict=True)
        ]

    def knows(self, users: frozenset[str]) -> set[str]:
        return {user for each in self._revisions for user in each.knows(users)}

    def without(self, users: frozenset[str], details: RequestDetails) -> dict[str, Any]:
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
        outcome = DeletionOutcome(
            claim, self._revisions[0].relative_to, told, relatives(folder, config)
        )
        kept = {path for each in revised for path in each.kept}
        with rewriting_without(folder, config, forgotten, kept) as staged:
            write_revised(staged, revised, self._request.device, self._request.progress)
            receipt = file_receipt(folder, staged, outcome, details)
        return receipt


def open_revision(
    config: Forgettable,
    folder: RunFolder,
    user_objects: UserObjects,
    forgotten: Forgotten,
    device_name: str | None,
    cleanup: ExitStack,
    request: "Request | None" = None,
) -> Revision:
    require_as_checkpointed(folder, config)
    config = lineage.located(config, folder)
    device, user_filter = (
        machine_for(config, cleanup, device_name),
        all_but(config.exclude_users, forgotten),
    )
    if isinstance(config, BayesConfig):
        from trl_unlearn.methods.bayes.unlearn import BayesRevision

        assert request is not None
        return BayesRevision(config, user_objects, device, folder, request)
    if isinstance(config, NoisyConfig):
        from trl_unlearn.methods.noisy.unlearn import NoisyRevision

        return NoisyRevision(config, user_objects, user_filter, device, cleanup, folder)
    from trl_unlearn.methods.sharded.partition import Sharding
    from trl_unlearn.methods.sharded.unlearn import ShardedRevision

    sharding = Sharding(config, user_objects, user_filter, device, cleanup, folder)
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
