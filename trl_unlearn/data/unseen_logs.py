"""Encodes the named rows from which a return is estimated, under a schema that never saw them."""

from dataclasses import replace

import numpy as np

from trl_unlearn.core.codecs import Codecs
from trl_unlearn.core.errors import UserError
from trl_unlearn.core.interfaces import Array
from trl_unlearn.core.log import Log
from trl_unlearn.core.table import distinct, fold, is_text
from trl_unlearn.data.log_schema import LogSchema, folded_action, transitions
from trl_unlearn.data.named_log import NEXT, NOW, NamedLog, as_numbers
from trl_unlearn.data.numbers import as_number


def unseen_transitions(source: object, log: NamedLog, schema: LogSchema, codecs: Codecs) -> Log:
    """Return steps that have all of each episode's rewards. New actions follow the schema's."""
    taken = log.steps["action"]
    if schema.actions:
        new = {fold(text): text for text in sorted(distinct(taken)[0])}
        unknown = sorted(new.keys() - {*map(folded_action, schema.actions), ""})
        schema = replace(schema, actions=[*schema.actions, *map(new.__getitem__, unknown)])
    elif is_text(taken) and None in map(as_number, {*taken} - {""}):
        raise UserError(f"{source} has a word among its actions, and the agent's are continuous")
    steps = log.steps | _numbers_where_trained(log, schema) | {"reward": _credited(log)}
    return transitions(source, replace(log, steps=steps), schema, codecs, takes_last_rows=True)


def _numbers_where_trained(log: NamedLog, schema: LogSchema) -> dict[str, Array]:
    """Parse the features that only these people's words have made text. A word is then a gap."""
    parsed = {}
    for prefix in (NOW, NEXT):
        for name, column in log.cells(prefix).items():
            if is_text(column) and not schema.encoder.kinds[name]:
                (texts, which), style = distinct(column), schema.styles.get(NOW + name)
                cells = (np.array([text], object) for text in texts)
                read = (as_numbers(each, name, log.conventions, style) for each in cells)
                parsed[prefix + name] = np.array([r[0][0] if r else np.nan for r in read])[which]
    return parsed


def _credited(log: NamedLog) -> Array:
    """Move the reward of a row without an action to its episode's last action, or else its next.

    A blank reward adds nothing.
    """
    reward, episode = np.nan_to_num(log.steps["reward"]), (~np.roll(log.continues(), 1)).cumsum()
    steps, loose = np.flatnonzero(log.has_action()), np.flatnonzero(~log.has_action())
    if not len(steps):
        return reward
    after = np.searchsorted(steps, loose)
    earlier, later = steps[(after - 1).clip(min=0)], steps[after.clip(max=len(steps) - 1)]
    to = np.where(episode[earlier] == episode[loose], earlier, later)
    is_own = episode[to] == episode[loose]
    return np.asarray(reward + np.bincount(to[is_own], reward[loose[is_own]], len(log)))
