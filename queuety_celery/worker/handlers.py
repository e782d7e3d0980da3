"""Calling a handler, whatever its form, and stopping it at its deadline where that is possible."""

import asyncio
import inspect
import signal
import threading
import time
from collections.abc import Awaitable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from ..definition.registry import Handler
from ..processes import PerProcess
from . import streaming


class Overran(BaseException):
    """Raised into a handler at its deadline. `except Exception` does not catch it."""


def call(handler: Handler, arguments: Sequence[Any], timeout: float | None) -> Any:
    if timeout is None:
        value = _begin(handler, arguments)
        return _event_loop.get().run(value, None) if inspect.isawaitable(value) else value
    deadline = time.monotonic() + timeout
    with _alarm(timeout):
        value = _begin(handler, arguments)
    return _event_loop.get().run(value, deadline - time.monotonic()) if inspect.isawaitable(value) else value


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


class _EventLoop:
    """One loop for all of a process's coroutines, so that an async client can outlive a step."""

    def __init__(self) -> None:
        self._starting = threading.Lock()
        self._loop: asyncio.AbstractEventLoop | None = None

    def run(self, awaitable: Awaitable[Any], timeout: float | None) -> Any:
        async def outcome() -> tuple[Any, BaseException | None]:
            try:
                return await awaitable, None
            except BaseException as error:  # SystemExit would stop the loop itself.
                return None, error

        with self._starting:
            if self._loop is None:
                self._loop = asyncio.new_event_loop()
                threading.Thread(target=self._loop.run_forever, name="queuety-asyncio", daemon=True).start()
        # The task inherits this thread's context, and with it current_step().
        future = asyncio.run_coroutine_threadsafe(outcome(), self._loop)
        try:
            value, error = future.result(timeout)
        except TimeoutError:
            raise Overran from None
        finally:
            future.cancel()
        if error:
            raise error
        return value


_event_loop = PerProcess(_EventLoop)
