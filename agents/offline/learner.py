"""The update of cloning and of IQL: regressions on logged rows, which ask about no other action."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from trl_unlearn.agents.nn.manual_backward import make_vjp
from trl_unlearn.agents.nn.optimiser import MemberAdam
from trl_unlearn.agents.offline.networks import ActionUnits, Critic, OfflineNetworks
from trl_unlearn.core.masks import legal_actions
from trl_unlearn.core.records import Batch, Weighted
from trl_unlearn.core.state import State, copy_into
from trl_unlearn.ops.bellman import action_value, among_legal, on_action, td_target
from trl_unlearn.ops.offline import expectile_weight, parabola_terms

# The share that one update phase has in a running scale.
NOVELTY = 0.1
# Of a phase's actions, this share on either side may lie outside the range that the agent keeps to.
OUTSIDE = 0.001


class OfflineSettings(NamedTuple):
    """The optimisers' keys, and IQL's expectile."""

    lr: float
    weight_decay: float = 0.0
    expectile: float = 0.7


class Minibatch(NamedTuple):
    """One update's rows, `[members, rows, ...]`. A continuous action is scaled."""

    features: Tensor
    action: Tensor
    legal: Tensor | None = None
    td_target: Tensor | None = None


class OfflineLearner:
    """Updates every member's networks. A phase's TD targets are fixed as it begins."""

    def __init__(self, networks: OfflineNetworks, settings: OfflineSettings) -> None:
        self._networks, self._settings = networks, settings
        self._optimisers = {
            name: MemberAdam(network, settings.lr, weight_decay=settings.weight_decay)
            for name, network in networks.trained.items()
        }
        self._passes = {name: make_vjp(network) for name, network in networks.trained.items()}

    @torch.inference_mode()
    def update(self, target: Batch, sources: Sequence[Weighted], updates: int) -> dict[str, Tensor]:
        networks, action, legal, goal = self._networks, target.action, None, None
        if networks.action_units:
            _follow_actions(networks.action_units, action)
            action = networks.action_units.scaled(action)
        if (mask := networks.features.mask) is not None:
            legal = legal_actions(target.observation[..., mask])
        if critic := networks.critic:
            following = networks.features(target.next_observation).chunk(updates, 1)
            values = torch.cat([critic(each)[0] for each in following], 1)  # Each fits a cache.
            goal = td_target(networks.scaled_rewards(target.reward), target.discount, values)
        columns = networks.features(target.observation), action, legal, goal
        split = ([None] * updates if each is None else each.chunk(updates, 1) for each in columns)
        steps = [self._step(Minibatch(*rows)) for rows in zip(*split, strict=True)]
        by_row = {name: torch.stack([each[name] for each in steps], 1) for name in steps[0]}
        metrics = {"train/imitation_loss": by_row["imitation"].mean(-1)}
        if critic:
            _follow(critic.scale, by_row["gain"].flatten(1).square().mean(1, keepdim=True).sqrt())
            metrics["train/loss"] = by_row["error"].square().mean(-1)
            metrics["train/q_value"] = networks.in_users_units(by_row["q"].mean(-1))
        return metrics

    def _step(self, rows: Minibatch) -> dict[str, Tensor]:
        """Take one gradient step, and return each row's figures."""
        outputs, backward = self._passes["actor"](rows.features)
        if rows.action.is_floating_point():
            mean, deviation = outputs.chunk(2, -1)
            residual = rows.action - mean
            gradient = torch.cat([-residual, deviation - residual.abs()], -1)
            loss, taken = residual.square().mean(-1), parabola_terms(residual)
            usual = parabola_terms(torch.zeros_like(residual))
        else:
            taken = on_action(torch.ones_like(outputs[..., 0]), rows.action, outputs.shape[-1])
            # An action that was taken was possible, whatever its mask says.
            legal = None if rows.legal is None else rows.legal | (taken > 0)
            log_chances = among_legal(outputs, legal).log_softmax(-1)
            loss, usual = -action_value(log_chances, rows.action), log_chances.exp()
            gradient = usual - taken
        self._optimisers["actor"].unclipped_step(backward(gradient / loss.shape[1]))
        critic = self._fit_critic(rows, taken, usual) if self._networks.critic else {}
        return critic | {"imitation": loss}

    def _fit_critic(self, rows: Minibatch, taken: Tensor, usual: Tensor) -> dict[str, Tensor]:
        """Fit V to an expectile of Q, and the advantage to the rest of the TD target.

        The critic's terms times `taken` are the logged action's advantage, and times
        `usual` the clone's.
        """
        assert rows.td_target is not None
        outputs, backward = self._passes["critic"](rows.features)
        value, terms = Critic.split(outputs)
        advantage = torch.linalg.vecdot(terms, taken)
        gain = advantage - torch.linalg.vecdot(terms, usual)
        # The weight follows the action and not the outcome, so that luck does not raise V.
        weight = expectile_weight(gain, self._settings.expectile)
        value_error = value - rows.td_target
        error = value_error + advantage
        gradient = torch.cat([(weight * value_error)[..., None], taken * error[..., None]], -1)
        self._optimisers["critic"].unclipped_step(backward(gradient / value.shape[1]))
        return {"gain": gain, "q": value + advantage, "error": error}

    def sync_target_network(self) -> None:
        """Do nothing: the weights as a phase begins are its target network."""

    def weights(self, member: int) -> dict[str, Tensor]:
        return self._networks.member_weights(member)

    def member_state(self, member: int) -> State:
        optimisers = {name: adam.member_state(member) for name, adam in self._optimisers.items()}
        return {"weights": self.weights(member), "optimisers": optimisers}

    def load_member_state(self, member: int, state: State) -> None:
        copy_into(self.weights(member), state["weights"])
        for name, adam in self._optimisers.items():
            adam.load_member_state(member, state["optimisers"][name])


def _follow(scale: Tensor, measured: Tensor, is_set: Tensor | None = None) -> None:
    """Move a running figure towards what a phase has measured, or set it if it is the first."""
    is_set = scale > 0 if is_set is None else is_set
    scale.copy_(torch.where(is_set, scale + NOVELTY * (measured - scale), measured))


def _follow_actions(units: ActionUnits, action: Tensor) -> None:
    """Bring the actions' units up to date. The range only widens, and leaves out stray values."""
    ordered, is_set = action.mT.sort().values, units.high > units.low
    outside = int(OUTSIDE * ordered.shape[-1])
    low, high = ordered[:, None, :, outside], ordered[:, None, :, -1 - outside]
    units.low.copy_(torch.where(is_set, units.low.minimum(low), low))
    units.high.copy_(torch.where(is_set, units.high.maximum(high), high))
    within = action.clamp(units.low, units.high).mT.contiguous()
    centre = within.mean(-1, keepdim=True)
    _follow(units.centre, centre.mT, is_set)
    _follow(units.spread, (within - centre).square().mean(-1, keepdim=True).sqrt().mT, is_set)
