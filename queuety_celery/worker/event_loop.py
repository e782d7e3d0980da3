"""Running handlers' coroutines."""

import asyncio
import threading
from collections.abc import Awaitable
from typing import Any

from ..processes import PerProcess


class Overran(BaseException):
    """Raised into a handler at its deadline. `except Exception` does not catch it."""


def run(awaitable: Awaitable[Any], timeout: float | None) -> Any:
    return _event_loop.get().run(awaitable, timeout)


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
