"""The part of the `Method` protocol that is the same for every agent."""

import functools
from abc import abstractmethod
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, ClassVar

import numpy as np
import torch

from trl_unlearn.agents.agent import Agent
from trl_unlearn.agents.masking import masked
from trl_unlearn.agents.mentor.gate import GatedPolicy
from trl_unlearn.configs.common import SomeConfig
from trl_unlearn.core.answers import is_ask
from trl_unlearn.core.codecs import Codecs
from trl_unlearn.core.interfaces import Array, Policy
from trl_unlearn.core.people import Roster, is_place_number
from trl_unlearn.core.personal import PersonalPart
from trl_unlearn.core.state import State, load_state
from trl_unlearn.core.table_source import TableSource
from trl_unlearn.data.observations import Chunk, read_observations
from trl_unlearn.exporting.cards import ModelDescription
from trl_unlearn.exporting.writing import CPU, ExportTarget
from trl_unlearn.methods.base import EvalOptions, InputCopy, Method, Outputs, StoredRun, UserFile
from trl_unlearn.methods.rl.card import describe_agent, gate_parts
from trl_unlearn.methods.rl.estimating import (
    estimate_agent,
    estimate_report,
    read_episodes,
    reading_keys,
)
from trl_unlearn.methods.rl.programs import policy_program
from trl_unlearn.methods.rl.scoring import score_agent, score_report
from trl_unlearn.methods.rl.stored import stored_policy
from trl_unlearn.methods.rl.users import (
    copy_agent_inputs,
    logged_users,
    visitors_so_far,
)
from trl_unlearn.methods.user_objects import UserObjects
from trl_unlearn.store.tags import TAGS

ROWS_PER_PASS = 1024


def chosen_actions(policy: Policy, codecs: Codecs, chunks: Iterable[Chunk]) -> Iterator[Array]:
    """Yield the encoded actions for each chunk of rows, under any masks that came with it."""
    for seen, masks in chunks:
        rows, acting = seen, policy
        if masks is not None:
            rows = np.hstack([seen, masks.astype(seen.dtype)])
            if not codecs.observations.appends_mask:
                acting = masked(policy, codecs.observations.with_mask({"size": masks.shape[1]}))
        passes = np.split(rows, range(ROWS_PER_PASS, len(rows), ROWS_PER_PASS))
        yield np.concatenate([acting.act(some[None])[0] for some in passes])


class AgentMethod(Method[SomeConfig]):
    """A method whose model acts in an environment. Each adds its `title`, `build` and `policy`."""

    plays_episodes, tags = True, TAGS
    is_stationary: ClassVar[bool] = True
    title: ClassVar[str]

    @abstractmethod
    def policy(self, model: State, user_objects: UserObjects, device: torch.device) -> Policy:
        """Return the policy in a model, without any gate."""

    def load(self, run: StoredRun[SomeConfig]) -> Agent:
        return Agent(*stored_policy(self, run.model(), run.user_objects, run.device))

    def evaluate(self, run: StoredRun[SomeConfig], options: EvalOptions) -> State:
        if (file := options.data) is None:
            return score_agent(self, run, options, self.longest_episode(run.config))
        read = functools.partial(read_episodes, file, reading_keys(run.config, options.overrides))
        return estimate_agent(self, run, read, options.samples, self.learned_from(run))

    def longest_episode(self, config: SomeConfig) -> int:
        return int(config.value_of("eval.max_steps"))

    def learned_from(self, run: StoredRun[SomeConfig]) -> Collection[str]:
        """Return the ids in any log that the run was trained on, as far as it still knows them."""
        return ()

    def evaluation_report(self, result: Mapping[str, Any]) -> Iterator[str]:
        return estimate_report(result) if "estimate" in result else score_report(result)

    def predict(self, run: StoredRun[SomeConfig], file: TableSource) -> Iterator[Outputs]:
        policy, codecs = stored_policy(self, run.model(), run.user_objects, run.device)
        for actions in chosen_actions(policy, codecs, read_observations(file, codecs)):
            if codecs.actions.is_discrete:
                columns = {"action": actions + codecs.actions.lowest}
            else:
                rows = np.array([*map(codecs.actions.decode, actions)]).reshape(len(actions), -1)
                columns = {f"action_{at}": column for at, column in enumerate(rows.T)}
            asks = is_ask(actions) & isinstance(policy, GatedPolicy)
            yield {
                name: np.where(asks, "ask", column.astype(object)).tolist()
                for name, column in columns.items()
            }

    def export(self, run: StoredRun[SomeConfig], model: State, target: ExportTarget) -> str:
        policy, codecs = stored_policy(self, model, run.user_objects, CPU)
        return target.write_program(policy_program(policy, codecs))

    def describe(self, config: SomeConfig, model: State) -> ModelDescription:
        return describe_agent(self.title, config, model)

    def personal_parts(self, model: State) -> Iterable[PersonalPart]:
        return gate_parts(model)

    def users(self, run: StoredRun[SomeConfig], asked: frozenset[str]) -> Iterable[UserFile]:
        return logged_users(run)

    def visitors(self, run: StoredRun[SomeConfig], asked: frozenset[str]) -> Counter[str]:
        expected = listed = run.config.value_of("roster")
        if listed is None:
            is_finished = run.folder.read_summary().get("finished")
            expected = () if is_finished else filter(is_place_number, asked)
        counts = Counter(dict.fromkeys(filter(None, expected), 0))
        if run.folder.checkpoint.exists():
            saved = load_state(run.folder.checkpoint, tensors=False)
            counts.update(self.episodes_begun(run, Roster(listed, run.user_filter), saved))
        return counts

    def episodes_begun(
        self, run: StoredRun[SomeConfig], roster: Roster, saved: State
    ) -> Counter[str]:
        """Count each person's episodes up to the checkpoint that is `saved`."""
        return visitors_so_far(roster, saved["job"])

    def copy_inputs(self, run: StoredRun[SomeConfig], to: InputCopy) -> None:
        copy_agent_inputs(run, to)
