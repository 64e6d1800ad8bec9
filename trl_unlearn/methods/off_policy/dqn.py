"""DQN as an off-policy algorithm. With `transfer.mode: rwt` it is RWT-DQN."""

from collections.abc import Sequence

import torch
from torch import Tensor

from trl_unlearn.agents.dqn import DqnUpdate
from trl_unlearn.agents.learner import EachExpert, QLearner, UpdateRule
from trl_unlearn.agents.nn.networks import CorrectionShape, Expert, MemberQNetwork
from trl_unlearn.agents.policy import AveragedPolicy, GreedyPolicy, training_policy
from trl_unlearn.agents.rwt import RwtUpdate
from trl_unlearn.configs.dqn import DqnConfig
from trl_unlearn.core.codecs import Codecs
from trl_unlearn.core.interfaces import Policy
from trl_unlearn.core.masks import legal_actions
from trl_unlearn.core.records import Batch
from trl_unlearn.core.state import State
from trl_unlearn.methods.off_policy.algorithms import OffPolicyAlgorithm
from trl_unlearn.methods.rl.collectors import uses_graphs
from trl_unlearn.methods.rl.experience import epsilon_greedy
from trl_unlearn.methods.rl.networks import build_network
from trl_unlearn.methods.user_objects import UserObjects
from trl_unlearn.ops.bellman import action_value, among_legal, td_target
from trl_unlearn.rollout.exploration import Exploration
from trl_unlearn.training.update_schedule import UpdateSchedule

# The most floats that one member's layer holds in one pass of the target network: it fits a cache.
FLOATS_PER_PASS = 2**18


class Dqn(OffPolicyAlgorithm[MemberQNetwork]):
    """A Q-network over discrete actions, with a target network and epsilon-greedy exploration."""

    title = "DQN"

    def describe(self, config: DqnConfig, codecs: Codecs) -> State:
        _ = codecs.actions.count  # It refuses continuous actions.
        transfer, is_rwt = config.transfer, config.transfer.mode == "rwt"
        shape = transfer.correction.model_dump(include=set(CorrectionShape._fields))
        shape |= {"behind_cnn": True} if codecs.observations.has_frames else {}
        # Without these keys, a model is described as those stored before them are.
        unsaid = {"layer_norm": not config.network.layer_norm, "cnn": config.network.cnn == "small"}
        network = config.network.model_dump(exclude={key for key in unsaid if unsaid[key]})
        own = {"network": network, "correction": shape if is_rwt else None}
        if is_rwt and (transfer.guard or len(transfer.used) > 1):
            own["experts"] = {"sources": len(transfer.used), "guarded": transfer.guard}
        return own

    def networks(
        self, model: State, seeds: Sequence[int], user_objects: UserObjects, device: torch.device
    ) -> MemberQNetwork:
        return build_network(model, seeds, user_objects).to(device)

    def start_weights(self, networks: MemberQNetwork, member: int) -> list[dict[str, Tensor]]:
        """Return each expert's base, but for a guard's last, which owes nothing to any source."""
        started = [each for each in networks.experts if each.correction is not None]
        units = networks.units.member_weights(member) if networks.units else {}
        shared = {f"features.{name}": view for name, view in units.items()}
        return [each.base.member_weights(member) | shared for each in started or networks.experts]

    def schedule(self, config: DqnConfig, codecs: Codecs) -> UpdateSchedule:
        dqn, hidden = config.dqn, config.network.hidden
        widest = max(codecs.observations.feature_count, codecs.actions.count, *hidden)
        return UpdateSchedule(
            warmup=dqn.warmup,
            train_every=dqn.train_every,
            target_every=dqn.target_every,
            updates=dqn.updates,
            updates_per_pass=max(1, FLOATS_PER_PASS // (widest * config.batch_size)),
            batch_size=config.batch_size,
            buffer_size=dqn.buffer_size,
            n_step=dqn.n_step,
        )

    def learner(self, config: DqnConfig, networks: MemberQNetwork, *, offline: bool) -> QLearner:
        conservatism = config.value_of("conservatism") if offline else 0.0
        first, *others = rules = [_rule(config, each, conservatism) for each in networks.experts]
        graphs = uses_graphs(config.speed, networks.trust.device)
        return QLearner(networks, EachExpert(rules) if others else first, config.dqn.double, graphs)

    def policy(self, networks: MemberQNetwork, codecs: Codecs, *, training: bool) -> Policy:
        codec = codecs.observations
        return training_policy(networks, codec) if training else GreedyPolicy(networks)

    def ensemble_policy(self, networks: MemberQNetwork, codecs: Codecs, members: int) -> Policy:
        return AveragedPolicy(networks)

    def exploration(
        self, config: DqnConfig, policy: Policy, codecs: Codecs, steps: int, *, in_source: bool
    ) -> Exploration:
        return epsilon_greedy(config, policy, codecs, steps, config.dqn.warmup, in_source)

    @torch.no_grad()
    def td_errors(self, networks: MemberQNetwork, rows: Batch) -> Tensor:
        q_values = networks.q_values(rows.observation)
        next_q, mask = networks.q_values(rows.next_observation), networks.features.mask
        legal = None if mask is None else legal_actions(rows.next_observation[..., mask])
        target = td_target(rows.reward, rows.discount, among_legal(next_q, legal).amax(-1))
        return action_value(q_values, rows.action) - target


def _rule(config: DqnConfig, expert: Expert, conservatism: float) -> UpdateRule:
    dqn, correction = config.dqn, config.transfer.correction
    both = State(lr=config.lr, max_norm=dqn.max_grad_norm, loss=dqn.loss, conservatism=conservatism)
    both["weight_decay"] = config.weight_decay
    if expert.correction is None:
        return DqnUpdate(expert, uses_target=config.transfer.mode != "darc", **both)
    return RwtUpdate(expert, correction_lr=correction.lr, shrinkage=correction.shrinkage, **both)
