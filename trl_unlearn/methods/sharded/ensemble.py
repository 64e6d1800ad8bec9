"""One seed's shards, as the agent that ships."""

from collections.abc import Sequence

import torch

from trl_unlearn.agents.mentor.gate import Gate, GatedPolicy
from trl_unlearn.agents.policy import AveragedPolicy
from trl_unlearn.core.interfaces import Metrics, Policy
from trl_unlearn.core.state import State, as_tensors, copy_into
from trl_unlearn.methods.rl.evaluators import make_evaluators
from trl_unlearn.methods.rl.networks import build_network
from trl_unlearn.methods.sharded.partition import Sharding, shard_seed
from trl_unlearn.methods.user_objects import UserObjects


class DqnEnsemble:
    """It acts on the mean of the shards' Q, under one gate that has all their answers.

    That gate is made afresh from the snapshots, and no shard reads it.
    """

    def __init__(self, sharding: Sharding, seed: int) -> None:
        self.numbers, self._description = sharding.shards(seed), sharding.description
        config, seeds = sharding.config, [shard_seed(seed, number) for number in self.numbers]
        network = build_network(self._description, seeds, sharding.user_objects).to(sharding.device)
        self._weights = [network.member_weights(member) for member in range(len(seeds))]
        self._supervision = sharding.supervision([(seed, self.numbers[0])])
        self._substitutes, self._gated = config.gate.substitute, State()
        self._gates: list[Gate] = []
        policy: Policy = AveragedPolicy(network, len(seeds), sharding.device)
        self._is_gated = config.mentor.is_given and config.gate.enabled
        if self._is_gated:
            policy = GatedPolicy(policy, self._gates, self._substitutes)
            self._pool([], 0)
        self._evaluators = []
        if sharding.targets and config.eval.every:
            mentor = self._supervision.mentor if self._supervision else None
            self._evaluators = make_evaluators(config, [seed], sharding.targets, policy, mentor)

    def load(self, snapshots: Sequence[State]) -> None:
        jobs = [snapshot["job"] for snapshot in snapshots]
        for views, job in zip(self._weights, jobs, strict=True):
            copy_into(views, job["learner"]["weights"])
        if self._is_gated:
            supervisors = [job["target"]["supervisor"] for job in jobs]
            self._pool([own["answers"] for own in supervisors], supervisors[0]["progress"][0])

    def _pool(self, answers: Sequence[State], step: int) -> None:
        assert self._supervision is not None
        gate = self._supervision.pooled_gate(answers, step)
        self._gates[:] = [Gate(**gate)]
        self._gated = {"gate": as_tensors(gate), "substitutes": self._substitutes}

    def evaluate(self) -> Metrics:
        metrics = Metrics()
        for evaluator in self._evaluators:
            metrics.update(*evaluator())
        return metrics

    def model(self) -> State:
        shards = dict(zip(map(str, self.numbers), self._weights, strict=True))
        return self._description | {"shards": shards} | self._gated


def averaged_policy(
    model: State, user_objects: UserObjects, device: torch.device
) -> AveragedPolicy:
    shards = list(model["shards"].values())
    network = build_network(model, [0] * len(shards), user_objects)
    for member, weights in enumerate(shards):
        copy_into(network.member_weights(member), weights)
    return AveragedPolicy(network.to(device), len(shards), device)
