"""Calling a handler, whatever its form, and stopping it at its deadline where that is possible."""

import inspect
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from ...definition.registry import Handler
from . import event_loop, streaming
from .event_loop import Overran as Overran


class OwnRetry(Exception):
    """A handler with a retry policy of its own failed with `cause`, and wants to run again."""

    def __init__(self, cause: BaseException, seconds: float) -> None:
        super().__init__(cause, seconds)
        self.cause = cause
        self.seconds = seconds


def call(handler: Handler, arguments: Sequence[Any], timeout: float | None) -> Any:
    if timeout is None:
        value = _begin(handler, arguments)
        return event_loop.run(value, None) if inspect.isawaitable(value) else value
    deadline = time.monotonic() + timeout
    with alarm(timeout, Overran):
        value = _begin(handler, arguments)
    return event_loop.run(value, deadline - time.monotonic()) if inspect.isawaitable(value) else value


def _begin(handler: Handler, arguments: Sequence[Any]) -> Any:
    if not inspect.isclass(handler.target):
        return handler.target(*arguments)
    instance: Any = handler.target()
    return streaming.run(instance, *arguments) if handler.streams else instance.handle(*arguments)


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
