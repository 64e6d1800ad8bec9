"""Makes the learner of a Q-network, and the rhythm of its updates."""

from trl_unlearn.agents.dqn import DqnUpdate
from trl_unlearn.agents.learner import EachExpert, QLearner, UpdateRule
from trl_unlearn.agents.nn.networks import Expert, MemberQNetwork
from trl_unlearn.agents.rwt import RwtUpdate
from trl_unlearn.configs.dqn import DqnConfig
from trl_unlearn.core.spaces import Codecs
from trl_unlearn.training.devices import uses_graphs
from trl_unlearn.training.update_schedule import TrainFrequency

# The most floats that one member's layer holds in one pass of the target network: it fits a cache.
FLOATS_PER_PASS = 2**18


def build_learner(
    config: DqnConfig, network: MemberQNetwork, conservatism: float = 0.0
) -> QLearner:
    dqn, correction = config.dqn, config.transfer.correction

    def rule(expert: Expert) -> UpdateRule:
        if expert.correction is None:
            return DqnUpdate(
                expert,
                lr=config.lr,
                max_norm=dqn.max_grad_norm,
                loss=dqn.loss,
                conservatism=conservatism,
                uses_target=config.transfer.mode != "darc",
            )
        return RwtUpdate(
            expert,
            lr=config.lr,
            correction_lr=correction.lr,
            shrinkage=correction.shrinkage,
            max_norm=dqn.max_grad_norm,
            loss=dqn.loss,
            conservatism=conservatism,
        )

    first, *others = rules = [rule(expert) for expert in network.experts]
    graphs = uses_graphs(config.speed, network.trust.device)
    return QLearner(network, EachExpert(rules) if others else first, dqn.double, graphs)


def train_frequency(config: DqnConfig, codecs: Codecs) -> TrainFrequency:
    dqn = config.dqn
    widest = max(codecs.observations.feature_count, codecs.actions.count, *config.network.hidden)
    per_pass = max(1, FLOATS_PER_PASS // (widest * config.batch_size))
    return TrainFrequency(
        dqn.warmup, dqn.train_every, dqn.target_every, dqn.updates, per_pass, config.batch_size
    )
