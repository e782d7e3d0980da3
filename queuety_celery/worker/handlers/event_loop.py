"""Running handlers' coroutines."""

import asyncio
import sys
import threading
from collections.abc import Awaitable
from typing import Any

from ...processes import PerProcess

# The attempt's alarm rings at the same deadline. If it came second, it could interrupt the cancelling.
_ALARM_HEAD_START = 0.02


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
                threading.Thread(
                    target=_serve, args=[self._loop], name="queuety-asyncio", daemon=True
                ).start()
        # The task inherits this thread's context, and with it current_step().
        future = asyncio.run_coroutine_threadsafe(outcome(), self._loop)
        try:
            value, error = future.result(None if timeout is None else timeout + _ALARM_HEAD_START)
        except TimeoutError:
            raise Overran from None
        finally:
            future.cancel()
        if error:
            raise error
        return value


def _serve(loop: asyncio.AbstractEventLoop) -> None:
    greenlet = sys.modules.get("greenlet")
    if greenlet and greenlet.getcurrent().parent:  # Under gevent, a thread is a greenlet.
        _hide_from_other_greenlets(greenlet)
    loop.run_forever()


def _hide_from_other_greenlets(greenlet: Any) -> None:
    """Swap the running loop at each switch into or out of this greenlet.

    asyncio keeps it per native thread. Every other task would see ours, and then `asyncio.run` and
    Django's ORM would refuse to work.
    """
    home = greenlet.getcurrent()
    hidden = asyncio._get_running_loop()
    asyncio._set_running_loop(None)

    def at_home(place: Any) -> bool:
        while place is not None and place is not home:  # Async SQLAlchemy works in child greenlets.
            place = place.parent
        return place is home

    def on_switch(event: str, places: tuple[Any, Any]) -> None:
        nonlocal hidden
        if at_home(places[0]) != at_home(places[1]):
            shown, hidden = hidden, asyncio._get_running_loop()
            asyncio._set_running_loop(shown)
        if earlier_tracer:
            earlier_tracer(event, places)

    earlier_tracer = greenlet.settrace(on_switch)


_event_loop = PerProcess(_EventLoop)
