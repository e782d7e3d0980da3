"""Calling a handler, whatever its form, and stopping it at its deadline where that is possible."""

import inspect
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from . import event_loop, streaming
from .event_loop import Overran as Overran
from .running import Running


class OwnRetry(Exception):
    """A handler with a retry policy of its own failed with `cause`, and wants to run again."""

    def __init__(self, cause: BaseException, seconds: float) -> None:
        super().__init__(cause, seconds)
        self.cause = cause
        self.seconds = seconds


def call(running: Running, arguments: Sequence[Any]) -> Any:
    target = running.handler.target
    if isinstance(target, type):
        instance = target()
        value = (
            streaming.run(instance, *arguments) if running.handler.streams else instance.handle(*arguments)
        )
    else:
        value = target(*arguments)
    if value is None or type(value) is dict or not inspect.isawaitable(value):
        return value
    return event_loop.run(value, running.deadline)


@contextmanager
def alarm(seconds: float, error: type[BaseException]) -> Iterator[None]:
    """Raise `error` into the block after `seconds`. Only the main thread can be interrupted."""
    if threading.current_thread() is not threading.main_thread() or not hasattr(signal, "setitimer"):
        yield
        return

    armed = True

    def disarm() -> None:
        nonlocal armed
        armed = False
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, earlier_handler)
        if earlier_delay:
            left = max(earlier_delay - (time.monotonic() - began), 0.001)
            signal.setitimer(signal.ITIMER_REAL, left, earlier_interval)

    def ring(*_: object) -> None:
        disarm()  # The block may catch the error and go on, and an outer alarm must still ring.
        raise error

    began = time.monotonic()
    earlier_delay, earlier_interval = signal.setitimer(signal.ITIMER_REAL, 0)
    earlier_handler = signal.signal(signal.SIGALRM, ring)
    try:
        signal.setitimer(signal.ITIMER_REAL, seconds)
        yield
    finally:
        if armed:
            disarm()
