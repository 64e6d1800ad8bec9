"""The agent of a log with named columns: it takes their cells, and answers in the log's words."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from trl_unlearn.agents.action_module import ActionModule
from trl_unlearn.agents.agent import Agent
from trl_unlearn.core.codecs import Codecs, ObservationCodec
from trl_unlearn.core.errors import UserError
from trl_unlearn.core.interfaces import Array, Policy
from trl_unlearn.core.log_keys import ActionName
from trl_unlearn.core.masks import NEEDS_A_MASK, NONE_LEGAL, read_mask
from trl_unlearn.core.table_source import TableFormat
from trl_unlearn.data.encoding_module import EncoderModule
from trl_unlearn.data.features import features_from
from trl_unlearn.data.frames import by_column
from trl_unlearn.data.log_schema import LogSchema, observations
from trl_unlearn.data.tables import column_name


class NamedAgent(Agent):
    """An `Agent` whose observation is a row, as in `agent.act({"age": 41, "town": "Leeds"})`.

    None is a missing cell. A row may also be its values in the order of `features`. With `history`,
    give a list of the person's rows up to now, oldest first. If the run had an environment, one of
    its observations gets one of its actions.
    """

    def __init__(self, policy: Policy, codecs: Codecs, schema: LogSchema) -> None:
        super().__init__(policy, codecs)
        self._schema, self._has_env = schema, not codecs.observations.has_gaps
        self.features, self.actions = list(schema.features), list(schema.actions)
        self.history = schema.history

    @property
    def module(self) -> Any:
        """A `NamedModule` or, if the run had an environment, the `AgentModule` for that."""
        return super().module if self._has_env else NamedModule(self._acting, self._schema).eval()

    def q_values(
        self, observation: Any, step: int = 0, *, action_mask: ArrayLike | None = None
    ) -> Any:
        """Return each action's value, in a dict by its name. An illegal one has -inf."""
        return self._by_name(
            observation, super().q_values(observation, step, action_mask=action_mask)
        )

    def probabilities(self, observation: Any, *, action_mask: ArrayLike | None = None) -> Any:
        """Return a `bc` or `iql` agent's chance of each action, in a dict by its name."""
        return self._by_name(
            observation, super().probabilities(observation, action_mask=action_mask)
        )

    def _by_name(self, observation: Any, values: Array) -> Any:
        if not self._is_named(observation):
            return values
        return dict(zip(self.actions, values.tolist(), strict=True))

    def act(
        self,
        observation: Any,
        step: int | ArrayLike = 0,
        *,
        action_mask: ArrayLike | None = None,
        guess: bool = False,
    ) -> Any:
        """Return the best legal action as the log writes it. A mask follows `actions`.

        A continuous action is a number or, if it has several columns, a dict by their names.
        """
        return self.act_or_ask(observation, step, action_mask=action_mask)

    def act_or_ask(
        self, observation: Any, step: int | ArrayLike = 0, *, action_mask: ArrayLike | None = None
    ) -> Any:
        """Do as `act`, since an agent that learned from a log has no mentor to ask."""
        action = super().act_or_ask(observation, step, action_mask=action_mask)
        if not self._is_named(observation):
            return action
        if entries := self._schema.entries:
            amounts = dict(zip(entries, np.ravel(action).tolist(), strict=True))
            return amounts if len(entries) > 1 else amounts[entries[0]]
        return self.actions[int(self._codecs.actions.encode(action))]

    def _is_named(self, observation: Any) -> bool:
        if not self._has_env:
            return True
        keys = {leaf.path[0] for leaf in self._codecs.observations.leaves if leaf.path}
        is_envs = isinstance(observation, Mapping) and observation.keys() == keys
        return not is_envs and _as_records(observation) is not None

    def _encoded(self, observation: Any, mask: Array | None, codec: ObservationCodec) -> Array:
        if not self._is_named(observation):
            return super()._encoded(observation, mask, codec)
        if (records := _as_records(observation)) is None:
            cells = _as_array(observation)
            rows: Any = np.atleast_2d(cells)[-self.history :]
            count = len(np.atleast_2d(cells))
        else:
            rows = [_own_columns(each, self._schema) for each in records[-self.history :]]
            count = len(records)
        if not count or (count > 1 and self.history == 1):
            raise UserError(f"act takes one row, not {count}: agent.module and predict take many")
        inputs = _inputs(self._schema, rows, len(rows))
        stacked = inputs[np.maximum(np.arange(len(rows) - self.history, len(rows)), 0)]
        masks, codecs = None if mask is None else mask[None], Codecs(codec, self._codecs.actions)
        row: Array = observations("the observation", stacked.reshape(1, -1), masks, codecs)[0]
        return row


class NamedModule(nn.Module):
    """Maps a batch of rows to their actions: a tensor of numbers, or a list of words.

    The batch is a data frame or a dict, in which each feature has `[n]` cells, or `[n, history]`
    with the oldest first. An array `[n, features]` or `[n, history, features]` works too.
    """

    def __init__(self, acting: ActionModule, schema: LogSchema) -> None:
        super().__init__()
        self.acting, self._schema = acting, schema

    @torch.no_grad()
    def forward(self, batch: Any, *, action_mask: Any = None) -> Tensor | list[ActionName]:
        schema, codec, device = self._schema, self.acting.observations, self.acting.starts.device
        steps = (schema.history,) * (schema.history > 1)
        if hasattr(batch := by_column(batch), "keys"):
            columns = {name: _as_array(batch[name]) for name in batch.keys()}  # noqa: SIM118
            own = _own_columns(columns, schema)
            shapes = {each.shape for each in (own or columns).values()}
            cells: Any = {name: each.ravel().tolist() for name, each in own.items()}
        else:
            cells = _as_array(batch)
            shapes, cells = {cells.shape[:-1]}, cells.reshape(math.prod(cells.shape[:-1]), -1)
        shape = next(iter(shapes), ())
        if len(shapes) != 1 or not shape or shape[1:] != steps:
            wanted = ", ".join(map(str, ["n", *steps]))
            raise UserError(f"each feature needs [{wanted}] cells, not {sorted(shapes)}")
        inputs = _inputs(schema, cells, math.prod(shape)).reshape(shape[0], codec.size)
        masks = self._masks(action_mask, shape[0])
        places = self.acting(
            torch.from_numpy(inputs).to(device), None, None if masks is None else masks.to(device)
        )
        if schema.entries:
            amounts: Tensor = places.squeeze(1)
            return amounts
        if isinstance(schema.actions[0], str):
            return [schema.actions[at] for at in places.tolist()]
        return torch.from_numpy(np.array(schema.actions)).to(device)[places]

    def _masks(self, given: Any, rows: int) -> Tensor | None:
        codec = self.acting.observations
        if codec.appends_mask != (given is not None):
            unmasked = "this module takes no action_mask: agent.act takes one"
            raise UserError(NEEDS_A_MASK if given is None else unmasked)
        if given is None:
            return None
        masks = read_mask(_as_array(given).tolist(), rows * codec.mask_size)
        if not (masks := masks.reshape(rows, codec.mask_size)).any(1).all():
            raise UserError(NONE_LEGAL)
        return torch.from_numpy(masks)


class TensorColumns(nn.Module):
    """A traceable `NamedModule`. A category comes as its place in its list, and a gap as NaN.

    It returns a numeric action itself, and a word as its place among the actions.
    """

    def __init__(self, acting: ActionModule, schema: LogSchema) -> None:
        super().__init__()
        self.acting, self.encoder = acting, EncoderModule(schema.encoder)
        self._features, self._size = list(schema.features), acting.observations.size
        self.is_number = nn.Buffer(torch.from_numpy(schema.encoder.is_number))
        self._is_continuous = bool(schema.entries)
        are_words = any(isinstance(each, str) for each in schema.actions)
        answers = np.arange(len(schema.actions)) if are_words else np.array(schema.actions)
        self.answers = nn.Buffer(torch.from_numpy(answers) if len(answers) else torch.zeros(1))

    def forward(self, observation: dict[str, Tensor], action_mask: Tensor | None = None) -> Tensor:
        cells = torch.stack([observation[name].double().reshape(-1) for name in self._features], 1)
        raw = cells.index_select(1, self.encoder.column)
        inputs = torch.where(self.is_number, raw, self.encoder(cells))
        action: Tensor = self.acting(inputs.reshape(-1, self._size), None, action_mask)
        return action.squeeze(1) if self._is_continuous else self.answers[action]


def _as_records(given: Any) -> list[Mapping[Any, Any]] | None:
    """Return a dict, a list of dicts, a pandas row or a table as a list of dicts."""
    if (columns := by_column(given)) is not given:
        given = [
            dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)
        ]
    elif hasattr(given, "to_dict"):
        given = given.to_dict("records") if hasattr(given, "columns") else given.to_dict()
    rows = [given] if isinstance(given, Mapping) else given
    is_records = isinstance(rows, list | tuple) and all(isinstance(row, Mapping) for row in rows)
    return list(rows) if is_records else None


def _as_array(given: Any) -> Array:
    if isinstance(given, Tensor):
        return given.numpy(force=True)
    return given if isinstance(given, np.ndarray) else np.array(given, object)


def _own_columns(given: Mapping[Any, Any], schema: LogSchema) -> dict[str, Any]:
    """Return the cells of the features, under any spelling of their names. Others are not read."""
    named = {column_name(name): cell for name, cell in given.items()}
    if lacking := [name for name in schema.features if name not in named]:
        raise UserError(
            f"the observation lacks {', '.join(lacking):.300}: give each of the agent's features, "
            "with None for a missing cell"
        )
    return {name: named[name] for name in schema.features}


def _inputs(schema: LogSchema, given: Any, rows: int) -> Array:
    keys = TableFormat(**schema.conventions)
    cells = features_from(given, schema.column_layout, keys).columns if schema.features else {}
    return schema.inputs(cells, rows, warned=set())
