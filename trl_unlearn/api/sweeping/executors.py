"""Executors that run a sweep's tasks: in local processes, or on a Ray cluster."""

import functools
import json
import logging
import os
import queue
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

from trl_unlearn.api.sweeping.tasks import Task, attempt
from trl_unlearn.core.errors import UserError
from trl_unlearn.training.devices import WORKER

logger = logging.getLogger(__name__)

SECONDS_TO_SAVE = 120


class WorkerLostError(Exception):
    """A worker died, so its task may be retried, unlike a task that failed by itself."""


class Executor(Protocol):
    """Runs a sweep's tasks on workers."""

    def cores(self) -> int: ...

    def do(self, task: Task, threads: int, needs_gpu: bool) -> str | None:
        """Run a task, and return its error message, if any. Several threads call this at once."""

    def stop(self, at_once: bool = False) -> None:
        """Have the workers save and stop or, with `at_once`, kill them."""

    def close(self) -> None: ...


def _import_path() -> list[str]:
    return [str(Path(each).resolve()) for each in sys.path]


def _kill(worker: int) -> None:
    """Kill a worker, with any processes that step its environments."""
    with suppress(ProcessLookupError):
        os.killpg(worker, signal.SIGKILL) if os.name == "posix" else os.kill(worker, signal.SIGTERM)


class LocalExecutor:
    """Keeps a subprocess per calling thread. `multiprocessing` would rerun the user's script."""

    def __init__(self) -> None:
        self._processes: dict[int, subprocess.Popen[str]] = {}
        self._numbers: dict[int, int] = {}
        self._lock, self._is_stopped = threading.Lock(), False

    def cores(self) -> int:
        is_known = hasattr(os, "sched_getaffinity")
        return len(os.sched_getaffinity(0)) if is_known else os.cpu_count() or 1

    def do(self, task: Task, threads: int, needs_gpu: bool) -> str | None:
        path = os.pathsep.join(_import_path())
        with self._lock, suppress(BrokenPipeError):
            if self._is_stopped:
                raise WorkerLostError
            process = self._processes.get(threading.get_ident())
            if process is None or process.poll() is not None:
                number = self._numbers.setdefault(threading.get_ident(), len(self._numbers))
                own = {"PYTHONPATH": path, WORKER: str(number)}
                process = self._processes[threading.get_ident()] = subprocess.Popen(
                    [sys.executable, "-P", "-c", f"import {__name__} as own; own.serve()"],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    text=True,
                    env={"OMP_NUM_THREADS": str(threads), **os.environ, **own},
                    start_new_session=True,  # Ctrl-C is for the sweep, which then stops it once.
                )
            print(json.dumps([task, _import_path()]), file=process.stdin, flush=True)
        assert process is not None
        assert process.stdout is not None
        if not (answer := process.stdout.readline()):
            process.wait()
            raise WorkerLostError
        error: str | None = json.loads(answer)
        return error

    def stop(self, at_once: bool = False) -> None:
        with self._lock:
            self._is_stopped = True
            for process in self._processes.values():
                assert process.stdin is not None
                with suppress(BrokenPipeError):
                    process.stdin.close()
                if at_once and process.poll() is None:
                    _kill(process.pid)

    def close(self) -> None:
        for process in self._processes.values():
            with process:
                pass


def serve() -> None:
    """Run a worker: read a task from each line of stdin. If that closes, checkpoint and exit."""
    orders, answers = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Keeps an environment's prints out of the answers.
    waiting = queue.SimpleQueue[str]()

    def listen() -> None:
        for line in orders:
            waiting.put(line)
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(SECONDS_TO_SAVE)
        _kill(os.getpid())

    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # So that environments are closed.
    threading.Thread(target=listen, daemon=True).start()
    while True:
        task, path = json.loads(waiting.get())
        print(json.dumps(attempt(Task(*task), path)), file=answers, flush=True)


class RayExecutor:
    """Runs each task as a Ray task, on the cluster at `address`."""

    def __init__(self, address: str) -> None:
        try:
            import ray
        except ImportError as error:
            raise UserError("an address needs Ray: pip install 'trl_unlearn[ray]'") from error
        self._ray: Any = ray
        self._is_ours = not ray.is_initialized()
        try:
            if self._is_ours:
                ray.init(address, logging_level="error")
        except (ConnectionError, ImportError, RuntimeError, ValueError) as error:
            raise UserError(f"cannot reach Ray at {address}: {error}") from error
        # Ray's own retries would not know that the sweep was stopped.
        self._attempt = self._ray.remote(max_retries=0)(attempt)
        self._running: set[Any] = set()
        # Not an error, since a cluster may add machines on demand.
        message = "no machine of the cluster has %s, so runs wait for one to join"
        self._warn_once = functools.cache(functools.partial(logger.warning, message))
        self._lock, self._is_stopped = threading.Lock(), False

    def cores(self) -> int:
        return int(self._ray.cluster_resources().get("CPU", 1))

    def do(self, task: Task, threads: int, needs_gpu: bool) -> str | None:
        errors = self._ray.exceptions
        sizes = (node["Resources"] for node in self._ray.nodes())
        if not any(
            own.get("CPU", 0) >= threads and own.get("GPU", 0) >= needs_gpu for own in sizes
        ):
            self._warn_once(f"{threads} cores" + " and a GPU" * needs_gpu)
        with self._lock:
            if self._is_stopped:
                raise WorkerLostError
            sized = self._attempt.options(num_cpus=threads, num_gpus=int(needs_gpu))
            self._running.add(ref := sized.remote(task, _import_path()))
        try:
            error: str | None = self._ray.get(ref)
            return error
        except errors.RayTaskError as failure:
            return str(failure.cause)
        except errors.RayError as loss:
            raise WorkerLostError from loss
        finally:
            with self._lock:
                self._running.remove(ref)

    def stop(self, at_once: bool = False) -> None:
        with self._lock:
            self._is_stopped = True
            for ref in self._running:
                self._ray.cancel(ref, force=at_once)

    def close(self) -> None:
        if self._is_ours:
            self._ray.shutdown()
