"""Deletes people from a noisy run's learner, in memory."""

import hashlib
import itertools
import json
import secrets

import numpy as np

from trl_unlearn.configs.noisy import NoisyConfig
from trl_unlearn.core.files import write_text
from trl_unlearn.core.people import Roster, is_place_number
from trl_unlearn.core.state import load_state
from trl_unlearn.methods.base import Context, Revised
from trl_unlearn.methods.noisy.building import build_noisy
from trl_unlearn.methods.rl.environments import EnvFactory, stored_codecs
from trl_unlearn.noisy_counts.job import NoisyJob
from trl_unlearn.rollout import determinism
from trl_unlearn.store.opening import parent_run
from trl_unlearn.store.receipts import NOT_REPLAYED
from trl_unlearn.store.run_folder import RunFolder


class NoisyRevision:
    """One seed of a noisy run, loaded from its checkpoint so that users can be deleted."""

    relative_to = (
        "the distribution of runs in the same environment, with the same config and seed, "
        "that have an empty episode in each of their places"
    )

    def __init__(self, context: Context[NoisyConfig]) -> None:
        config, folder, user_filter = context.config, context.folder, context.user_filter
        assert folder is not None
        self._config, self._folder = config, folder
        self._roster, self._setup = Roster(config.roster, user_filter), build_noisy(context)
        maker = context.user_objects.target_maker(config)
        self._env_factory = EnvFactory(maker, "env", context.cleanup, like=stored_codecs(context))
        job, self._step = self._setup.start([]), 0
        assert isinstance(job, NoisyJob)
        if folder.checkpoint.exists():
            checkpoint = load_state(folder.checkpoint)
            job.load_member_state(0, checkpoint["job"] | {"logged": 0})
            self._step = checkpoint["step"]
        self._learner = job.members[0].learner

    def knows(self, users: frozenset[str]) -> set[str]:
        if self._roster.listed is not None:
            return set(users.intersection(self._roster.listed))
        places = len(self._learner.episodes.lengths)
        return {user for user in users if is_place_number(user) and int(user) < places}

    def _replays_alike(self, users: frozenset[str]) -> bool:
        episodes, checked = self._learner.episodes, set(determinism.spread(self._learner.played))
        visits = self._roster.visits(self._config.seed, skip_empty=False)
        played = (
            determinism.Played(
                visit,
                episodes.observations[at, : episodes.lengths[at] + 1],
                episodes.actions[at, : episodes.lengths[at]],
                episodes.rewards[at, : episodes.lengths[at]],
                bool(episodes.terminated[at]),
            )
            for at, visit in enumerate(itertools.islice(visits, self._learner.played))
            if at in checked and visit and visit.user_id not in users
        )
        return determinism.replays_alike(
            self._env_factory.make(), self._env_factory.codecs, played, exactly=True
        )

    def without(self, users: frozenset[str]) -> Revised:
        """Delete and replay in memory, so that no file's timestamp shows whether a replay ran."""
        claim = {} if self._replays_alike(users) else {"reason": NOT_REPLAYED}
        learner, played = self._learner, self._learner.played
        owners = itertools.islice(self._roster.places(), played)
        places = [place for place, user in enumerate(owners) if user in users]
        cost = {"replay_probability": learner.replay_bound(places), "episodes_to_retrain": played}
        replayed = learner.delete(places, _coins(self._folder, self._config.seed, users))
        while learner.played < played:
            learner.play_some(played)
        is_finished = self._step == self._config.steps
        step = self._step if is_finished else played * self._config.planner.horizon
        setup = self._setup._replace(label="forgetting", notice="")
        return Revised(setup, step, [], cost, {"episodes_replayed": replayed}, claim)


def _coins(folder: RunFolder, seed: int, users: frozenset[str]) -> np.random.Generator:
    """Return a deletion's secret generator, which is the same if it is killed and run again.

    A replay takes longer and is likelier to be killed, so fresh draws would favour keeping a sum.
    """
    whole = parent_run(folder) or folder
    if not whole.coins.exists():
        whole.make_private()
        write_text(whole.coins, secrets.token_hex(32))
    request = hashlib.blake2b(json.dumps(sorted(users)).encode()).digest()
    return np.random.default_rng(
        [int.from_bytes(whole.coins.read_bytes()), seed, int.from_bytes(request)]
    )
