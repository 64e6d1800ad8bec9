"""Holds back Ctrl-C and SIGTERM until a checkpoint is written."""

import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import FrameType


class Interrupted(BaseException):
    """A signal came in an `interruptible` block. It is still to be delivered."""


class _Deferral(threading.local):
    received: Sequence[int] = ()
    is_interruptible = False


_deferral = _Deferral()


@contextmanager
def interruptible() -> Iterator[None]:
    """Let a signal end a wait that may be long, and that can be given up with nothing lost."""
    _deferral.is_interruptible = True
    try:
        if _deferral.received:
            raise Interrupted
        yield
    finally:
        _deferral.is_interruptible = False


@contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Yield a list that a signal is put in. It is delivered on leaving; a second, at once."""
    received: list[int] = []
    # Only the main thread may handle signals; None is a handler that Python cannot put back.
    in_main_thread = threading.current_thread() is threading.main_thread()
    previous = {
        number: handler
        for number in (signal.SIGINT, signal.SIGTERM)
        if in_main_thread and (handler := signal.getsignal(number)) not in (None, signal.SIG_IGN)
    }

    def restore() -> None:
        for number, handler in previous.items():
            signal.signal(number, handler)

    def note(number: int, _frame: FrameType | None) -> None:
        received.append(number)
        restore()
        if _deferral.is_interruptible:
            raise Interrupted

    for number in previous:
        signal.signal(number, note)
    outer, _deferral.received = _deferral.received, received
    try:
        yield received
    finally:
        _deferral.received = outer
        restore()
    if received:
        signal.raise_signal(received[0])
