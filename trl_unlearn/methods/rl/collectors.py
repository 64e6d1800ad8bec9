"""Chooses how an environment's copies are stepped: in turn, in workers, or in one batch."""

import logging
import weakref
from collections.abc import Sequence

import numpy as np
import torch

from trl_unlearn.agents.policy import GreedyPolicy
from trl_unlearn.configs.agents import SpeedSection
from trl_unlearn.core.arrays import Backend
from trl_unlearn.core.interfaces import Policy
from trl_unlearn.core.people import Queue
from trl_unlearn.envs.batched import BatchedEnv, batched_form
from trl_unlearn.methods.rl.environments import EnvFactory
from trl_unlearn.rollout.batched_collector import BatchedCollector
from trl_unlearn.rollout.collector import Collector, Collects
from trl_unlearn.rollout.env_runner import EnvRunner, Route
from trl_unlearn.rollout.supervisor import Supervisor
from trl_unlearn.rollout.vector import SyncVectorEnv
from trl_unlearn.rollout.workers import SubprocVectorEnv
from trl_unlearn.training import devices

logger = logging.getLogger(__name__)

# With fewer copies, a batch's many small calls take longer than stepping each copy.
LEAST_ON_A_CPU, LEAST_ON_A_DEVICE = 8, 16


def target_routes(queues: Sequence[Queue], names: Sequence[str]) -> list[Route]:
    named = zip(queues, names, strict=True)
    return [Route(queue, f"the environment of {name}") for queue, name in named]


def sync_vector_env(
    env_factory: EnvFactory, routes: Sequence[Route], careful: bool = False
) -> SyncVectorEnv:
    return SyncVectorEnv(
        [EnvRunner(env_factory.make(), env_factory.codecs, *route, careful) for route in routes]
    )


def build_collector(
    speed: SpeedSection,
    device: torch.device,
    env_factory: EnvFactory,
    routes: Sequence[Route],
    generators: Sequence[np.random.Generator],
    policy: Policy,
    supervisor: Supervisor | None,
) -> Collects:
    codecs, factory = env_factory.codecs, env_factory.factory
    if supervisor:
        return Collector(
            sync_vector_env(env_factory, routes, True), generators, policy, codecs, supervisor
        )
    graphs = devices.uses_graphs(speed, device)
    # States are in float64, which mps lacks.
    backend = Backend(device) if graphs or device.type not in ("cpu", "mps") else Backend()
    count = LEAST_ON_A_DEVICE if graphs else len(routes)  # A graph's calls cost nothing.
    if task := batched_task(speed.batched, env_factory, count, backend):
        act = policy.choose if isinstance(policy, GreedyPolicy) and backend.device else policy.act
        return BatchedCollector(task, routes, generators, act, codecs, graphs)
    if speed.batched:
        logger.warning(
            "%s has no batched form, so each copy is stepped by itself", env_factory.role
        )
    # A task with a batched form is a simulator, whose stored state must suit both collectors.
    careful = batched_form(env_factory.first, Backend()) is None
    if not speed.workers:
        return Collector(sync_vector_env(env_factory, routes, careful), generators, policy, codecs)
    vector_env = SubprocVectorEnv(
        lambda at: EnvRunner(factory(), codecs, *routes[at], careful), len(routes), speed.workers
    )
    collector = Collector(vector_env, generators, policy, codecs)
    # Pretraining and crews of shards are dropped before the run ends, and their workers with them.
    env_factory.cleanup.callback(weakref.finalize(collector, vector_env.close))
    return collector


def batched_task(
    wanted: bool | None, env_factory: EnvFactory, count: int, backend: Backend
) -> BatchedEnv | None:
    """Unasked, the CPU batches only what keeps every bit, so that a seed is the same alone."""
    on_cpu = backend.device is None
    pays = count >= (LEAST_ON_A_CPU if on_cpu else LEAST_ON_A_DEVICE)
    if not (pays and env_factory.factory.is_uniform if wanted is None else wanted):
        return None
    if batched_form(env_factory.first, Backend()) is None:
        return None
    task = batched_form(env_factory.make(), backend)
    return task if task and (wanted or not on_cpu or task.is_exact) else None
