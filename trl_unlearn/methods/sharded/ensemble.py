"""Combines one seed's shards into the agent that is evaluated and saved."""

from trl_unlearn.agents.mentor.gate import Gate
from trl_unlearn.core.interfaces import Metrics
from trl_unlearn.core.state import State, as_tensors, copy_into
from trl_unlearn.methods.off_policy.algorithms import algorithm_of
from trl_unlearn.methods.rl.evaluators import make_evaluators
from trl_unlearn.methods.sharded.partition import Sharding
from trl_unlearn.store.snapshots import Snapshots, snapshot_name


class ShardEnsemble:
    """Acts as the algorithm combines the shards, under one gate that has all their answers.

    That gate is made afresh from the snapshots, and no shard reads it.
    """

    def __init__(self, sharding: Sharding, seed: int) -> None:
        self.seed, self.numbers = seed, sharding.shards(seed)
        self._description, config = sharding.description, sharding.config
        context = sharding.shards_context([(seed, number) for number in self.numbers])
        algorithm, count = algorithm_of(self._description), len(self.numbers)
        networks = algorithm.networks(
            self._description, context.seeds, context.user_objects, context.device
        )
        self._weights = [networks.member_weights(member) for member in range(count)]
        policy = algorithm.ensemble_policy(networks, sharding.codecs, count)
        self._supervision = supervision = sharding.supervision([(seed, self.numbers[0])])
        self._gated, self._pooled = None, State()
        if supervision and config.gate.enabled:
            self._pooled = supervision.pooled_gate([], 0)
            policy = self._gated = supervision.gated(policy, [Gate(**self._pooled)])
        self._evaluators = []
        if sharding.targets:
            mentor = supervision.mentor if supervision else None
            self._evaluators = make_evaluators(config, [seed], sharding.targets.own, policy, mentor)

    def load(self, store: Snapshots, step: int) -> None:
        """Take the weights, and any answers, from the shards' snapshots at this step."""
        jobs = [store.load(snapshot_name(number, step))["job"] for number in self.numbers]
        for views, job in zip(self._weights, jobs, strict=True):
            copy_into(views, job["learner"]["weights"])
        if self._gated and self._supervision:
            supervisors = [job["target"]["supervisor"] for job in jobs]
            answers = [own["answers"] for own in supervisors]
            self._pooled = self._supervision.pooled_gate(answers, supervisors[0]["progress"][0])
            self._gated.gates[0].reset(**self._pooled)

    def evaluate(self) -> Metrics:
        metrics = Metrics()
        for evaluator in self._evaluators:
            metrics.update(*evaluator())
        return metrics

    def model(self) -> State:
        shards = dict(zip(map(str, self.numbers), self._weights, strict=True))
        model = self._description | {"shards": shards}
        if self._gated:
            model |= {"gate": as_tensors(self._pooled), "substitutes": self._gated.substitutes}
        return model
