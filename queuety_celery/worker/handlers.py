"""Calling a handler, whatever its form, and stopping it at its deadline where that is possible."""

import inspect
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from ..definition.registry import Handler
from . import event_loop, streaming
from .event_loop import Overran as Overran


def call(handler: Handler, arguments: Sequence[Any], timeout: float | None) -> Any:
    if timeout is None:
        value = _begin(handler, arguments)
        return event_loop.run(value, None) if inspect.isawaitable(value) else value
    deadline = time.monotonic() + timeout
    with _alarm(timeout):
        value = _begin(handler, arguments)
    return event_loop.run(value, deadline - time.monotonic()) if inspect.isawaitable(value) else value


def _begin(handler: Handler, arguments: Sequence[Any]) -> Any:
    if not inspect.isclass(handler.target):
        return handler.target(*arguments)
    instance: Any = handler.target()
    return streaming.run(instance, *arguments) if handler.streams else instance.handle(*arguments)


@contextmanager
def _alarm(seconds: float) -> Iterator[None]:
    """Only the main thread can be interrupted. Elsewhere the handler runs on, but cannot commit."""
    if threading.current_thread() is not threading.main_thread() or not hasattr(signal, "setitimer"):
        yield
        return

    def ring(*_: object) -> None:
        raise Overran

    began = time.monotonic()
    earlier_handler = signal.signal(signal.SIGALRM, ring)
    earlier_delay, earlier_interval = signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        try:
            signal.setitimer(signal.ITIMER_REAL, 0)
        finally:
            signal.signal(signal.SIGALRM, earlier_handler)
            if earlier_delay:
                left = max(earlier_delay - (time.monotonic() - began), 0.001)
                signal.setitimer(signal.ITIMER_REAL, left, earlier_interval)
