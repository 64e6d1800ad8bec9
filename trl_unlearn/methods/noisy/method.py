"""`method: noisy`: UCB-VI on noisy counts, which forgets by correcting them."""

import itertools
from collections import Counter
from dataclasses import replace

import torch

from trl_unlearn.configs.noisy import NoisyConfig
from trl_unlearn.core.interfaces import Policy
from trl_unlearn.core.people import Roster
from trl_unlearn.core.state import State, copy_into
from trl_unlearn.exporting.cards import ModelDescription
from trl_unlearn.methods.base import Context, Revision, StoredRun
from trl_unlearn.methods.noisy.building import build_noisy
from trl_unlearn.methods.noisy.encoder import build_codes
from trl_unlearn.methods.noisy.unlearn import NoisyRevision
from trl_unlearn.methods.rl.card import IF_REPEATABLE
from trl_unlearn.methods.rl.method import AgentMethod
from trl_unlearn.methods.rl.users import check_roster
from trl_unlearn.methods.user_objects import UserObjects
from trl_unlearn.noisy_counts.codes import TablePolicy
from trl_unlearn.training.runner import Setup


class NoisyMethod(AgentMethod[NoisyConfig]):
    """Builds, loads and evaluates noisy UCB-VI agents, and makes them forget."""

    title = "Noisy UCB-VI agent"
    is_stationary = False

    def build(self, context: Context[NoisyConfig]) -> Setup:
        check_roster(context)
        return build_noisy(context)

    def revision(self, context: Context[NoisyConfig]) -> Revision:
        return NoisyRevision(context)

    def policy(self, model: State, user_objects: UserObjects, device: torch.device) -> Policy:
        codes, weights = build_codes(model, 0, user_objects, device)
        copy_into(weights, model["encoder"])
        return TablePolicy(codes, model["q"].numpy().copy())

    def longest_episode(self, config: NoisyConfig) -> int:
        return config.planner.horizon

    def describe(self, config: NoisyConfig, model: State) -> ModelDescription:
        return replace(
            super().describe(config, model),
            summaries=["values worked out from the counts of each state and action"],
            forgets="exactly in distribution, by mending its noisy counts" + IF_REPEATABLE,
        )

    def episodes_begun(
        self, run: StoredRun[NoisyConfig], roster: Roster, saved: State
    ) -> Counter[str]:
        played = saved["step"] // run.config.planner.horizon  # Empty places use theirs up too.
        return Counter(filter(None, itertools.islice(roster.places(), played)))
