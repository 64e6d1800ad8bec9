"""Chooses how an environment's copies are stepped: in turn, in workers, or in one batch."""

import logging
import weakref
from collections.abc import Sequence

import numpy as np
import torch

from trl_unlearn.agents.policy import GreedyPolicy
from trl_unlearn.api import machine
from trl_unlearn.api.environments import Copies
from trl_unlearn.configs.agents import Speed
from trl_unlearn.core.arrays import Backend
from trl_unlearn.core.interfaces import Policy
from trl_unlearn.core.people import Queue
from trl_unlearn.envs.batched import BatchedEnv, batched_form
from trl_unlearn.training.batched_collector import BatchedCollector
from trl_unlearn.training.collector import Collector, Collects
from trl_unlearn.training.fleets import LocalFleet
from trl_unlearn.training.lane import Lane, Route
from trl_unlearn.training.supervisor import Supervisor
from trl_unlearn.training.workers import WorkerFleet

logger = logging.getLogger(__name__)

# With fewer copies, a batch's many small calls take longer than stepping each copy.
LEAST_ON_A_CPU, LEAST_ON_A_DEVICE = 8, 16


def target_routes(queues: Sequence[Queue], names: Sequence[str]) -> list[Route]:
    named = zip(queues, names, strict=True)
    return [Route(queue, f"the environment of {name}") for queue, name in named]


def local_fleet(copies: Copies, routes: Sequence[Route], careful: bool = False) -> LocalFleet:
    return LocalFleet([Lane(copies.make(), copies.codecs, *route, careful) for route in routes])


def build_collector(
    speed: Speed,
    device: torch.device,
    copies: Copies,
    routes: Sequence[Route],
    generators: Sequence[np.random.Generator],
    policy: Policy,
    supervisor: Supervisor | None,
) -> Collects:
    codecs, factory = copies.codecs, copies.factory
    if supervisor:
        return Collector(local_fleet(copies, routes, True), generators, policy, codecs, supervisor)
    graphs = machine.uses_graphs(speed, device)
    # States are in float64, which mps lacks.
    backend = Backend(device) if graphs or device.type not in ("cpu", "mps") else Backend()
    count = LEAST_ON_A_DEVICE if graphs else len(routes)  # A graph's calls cost nothing.
    if task := batched_task(speed.batched, copies, count, backend):
        act = policy.choose if isinstance(policy, GreedyPolicy) and backend.device else policy.act
        return BatchedCollector(task, routes, generators, act, codecs, graphs)
    if speed.batched:
        logger.warning("%s has no batched form, so each copy is stepped by itself", copies.role)
    # A task with a batched form is a simulator, whose stored state must suit both collectors.
    careful = batched_form(copies.first, Backend()) is None
    if not speed.workers:
        return Collector(local_fleet(copies, routes, careful), generators, policy, codecs)
    fleet = WorkerFleet(
        lambda at: Lane(factory(), codecs, *routes[at], careful), len(routes), speed.workers
    )
    collector = Collector(fleet, generators, policy, codecs)
    # Pretraining and crews of shards are dropped before the run ends, and their workers with them.
    copies.cleanup.callback(weakref.finalize(collector, fleet.close))
    return collector


def batched_task(
    wanted: bool | None, copies: Copies, count: int, backend: Backend
) -> BatchedEnv | None:
    """Unasked, the CPU batches only what keeps every bit, so that a seed is the same alone."""
    on_cpu = backend.device is None
    pays = count >= (LEAST_ON_A_CPU if on_cpu else LEAST_ON_A_DEVICE)
    if not (pays and copies.factory.is_uniform if wanted is None else wanted):
        return None
    if batched_form(copies.first, Backend()) is None:
        return None
    task = batched_form(copies.make(), backend)
    return task if task and (wanted or not on_cpu or task.is_exact) else None
