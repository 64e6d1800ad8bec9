"""Chooses how an environment's copies are stepped: in turn, in workers, or in one batch."""

import logging
import weakref
from collections.abc import Sequence

import numpy as np
import torch

from trl_unlearn.configs.agents import SpeedSection
from trl_unlearn.core.arrays import Backend
from trl_unlearn.core.people import Queue
from trl_unlearn.envs.batched import BatchedEnv, batched_form
from trl_unlearn.methods.rl.environments import EnvFactory
from trl_unlearn.rollout.batched_collector import BatchedCollector
from trl_unlearn.rollout.collector import Collector
from trl_unlearn.rollout.env_runner import EnvRunner, EnvSlot
from trl_unlearn.rollout.exploration import Exploration
from trl_unlearn.rollout.supervisor import Supervisor
from trl_unlearn.rollout.vector import SyncVectorEnv
from trl_unlearn.rollout.workers import SubprocVectorEnv

logger = logging.getLogger(__name__)

# With fewer copies, a batch's many small calls take longer than stepping each copy.
LEAST_ON_A_CPU, LEAST_ON_A_DEVICE = 8, 16


def uses_graphs(speed: SpeedSection, device: torch.device) -> bool:
    """Return whether to use CUDA graphs. A CPU ignores the key, so it can resume a GPU's run."""
    return speed.graphs and device.type == "cuda"


def target_slots(queues: Sequence[Queue], names: Sequence[str], copies: int = 1) -> list[EnvSlot]:
    """Return a slot for each of each member's copies, which take turns in its queue."""
    return [
        EnvSlot(
            queue.every(copies, at),
            f"environment {at} of {name}" if copies > 1 else f"the environment of {name}",
        )
        for queue, name in zip(queues, names, strict=True)
        for at in range(copies)
    ]


def sync_vector_env(
    env_factory: EnvFactory, slots: Sequence[EnvSlot], careful: bool = False
) -> SyncVectorEnv:
    return SyncVectorEnv(
        [EnvRunner(env_factory.make(), env_factory.codecs, *slot, careful) for slot in slots]
    )


def build_collector(
    speed: SpeedSection,
    device: torch.device,
    env_factory: EnvFactory,
    slots: Sequence[EnvSlot],
    generators: Sequence[np.random.Generator],
    exploration: Exploration,
    supervisor: Supervisor | None,
) -> Collector | BatchedCollector:
    """Return the fastest collector that the environment, `speed` and any supervisor allow."""
    codecs, factory = env_factory.codecs, env_factory.for_workers()
    if supervisor:
        runners = sync_vector_env(env_factory, slots, careful=True)
        return Collector(runners, generators, exploration, codecs, supervisor)
    graphs = uses_graphs(speed, device)
    # States are in float64, which mps lacks.
    backend = Backend(device) if graphs or device.type not in ("cpu", "mps") else Backend()
    count = LEAST_ON_A_DEVICE if graphs else len(slots)  # A graph's calls cost nothing.
    if task := batched_task(speed.batched, env_factory, count, backend):
        return BatchedCollector(task, slots, generators, exploration, codecs, graphs)
    if speed.batched:
        logger.warning(
            "%s has no batched form, so each copy is stepped by itself", env_factory.role
        )
    # A task with a batched form is a simulator, whose stored state must suit both collectors.
    careful = batched_form(env_factory.first, Backend()) is None
    if not speed.workers:
        runners = sync_vector_env(env_factory, slots, careful)
        return Collector(runners, generators, exploration, codecs)
    vector_env = SubprocVectorEnv(
        lambda at: EnvRunner(factory(), codecs, *slots[at], careful), len(slots), speed.workers
    )
    collector = Collector(vector_env, generators, exploration, codecs)
    # Pretraining and shard trainers are dropped before the run ends, and their workers with them.
    env_factory.cleanup.callback(weakref.finalize(collector, vector_env.close))
    return collector


def batched_task(
    wanted: bool | None, env_factory: EnvFactory, count: int, backend: Backend
) -> BatchedEnv | None:
    """Return the environment's batched form, if it is `wanted` or would pay for `count` copies.

    Unasked, the CPU batches only what keeps every bit, so that a seed is the same alone.
    """
    on_cpu = backend.device is None
    pays = count >= (LEAST_ON_A_CPU if on_cpu else LEAST_ON_A_DEVICE)
    if not (pays and env_factory.factory.is_uniform if wanted is None else wanted):
        return None
    if batched_form(env_factory.first, Backend()) is None:
        return None
    task = batched_form(env_factory.make(), backend)
    return task if task and (wanted or not on_cpu or task.is_exact) else None
