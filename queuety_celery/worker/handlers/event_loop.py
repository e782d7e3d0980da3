"""Running handlers' coroutines.

A process's attempts share one loop, so that an async client can outlive a step. A thread cannot be stopped,
so while a coroutine blocks that loop, attempts go to a spare one. They come back once it turns again,
because the clients are bound to it.
"""

import asyncio
import contextlib
import itertools
import logging
import math
import threading
import time
from collections.abc import Awaitable, Iterator
from concurrent.futures import Future, wait
from typing import Any

from ...errors import leaves
from ...processes import PerProcess
from . import attempt_threads, greenlets

log = logging.getLogger("queuety_celery")

# The attempt's alarm rings at the same deadline. If it came second, it could interrupt the cancelling.
_ALARM_HEAD_START = 0.02
# How long an attempt waits for its turn on a loop. Leaving parts it from its clients, so this is generous.
_PATIENCE_SECONDS = 3.0
# A block may be the doing of an attempt that is still running, and is only slow.
_PATIENCE_BEHIND_AN_ATTEMPT = 30.0
# A loop that turns this often is not blocked.
_TICK_SECONDS = 0.05

Outcome = tuple[Any, BaseException | None]


class Overran(BaseException):
    """Raised into a handler at its deadline. `except Exception` does not catch it."""


def run(awaitable: Awaitable[Any], deadline: float | None) -> Any:
    """`deadline` is on the monotonic clock."""
    outcomes = (loop.run(awaitable, deadline or math.inf) for loop in _loops.get())
    value, error = next(filter(None, outcomes))
    if error is None:
        return value
    # Signals do not reach a loop's thread, so the coroutine raised this itself. It must not stop the worker.
    if any(isinstance(each, KeyboardInterrupt) for each in leaves(error)):
        raise RuntimeError("The coroutine raised KeyboardInterrupt.") from error
    raise error


class _Loop:
    """An event loop on a thread of its own."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._loop.close = lambda: None  # type: ignore[method-assign]  # No coroutine may close it.
        attempt_threads.install(self._loop)
        self._lock = threading.Lock()
        self._trusted = threading.Event()
        self._trusted.set()
        self._outcomes: set[Future[Outcome]] = set()  # Of the attempts that have come here and not ended.
        self._answer_by = math.inf  # While it is not trusted: from when it counts as blocked.
        threading.Thread(target=self._serve, name="queuety-asyncio", daemon=True).start()

    def run(self, awaitable: Awaitable[Any], deadline: float) -> Outcome | None:
        """None if this loop is blocked, and so has not started `awaitable`."""
        began = time.monotonic()
        if began >= deadline:
            raise Overran
        half = max((deadline - began) / 2, _TICK_SECONDS)

        def leave_at() -> float:
            return min(began + min(half, self._patience), self._answer_by)

        if not self._trusted.wait(_seconds_until(leave_at())):
            return None
        outcome: Future[Outcome] = Future()
        coroutine: Any = _await(awaitable, outcome)
        # The task inherits this thread's context, and with it current_step().
        task = asyncio.run_coroutine_threadsafe(coroutine, self._loop)
        try:
            self._outcomes.add(outcome)
            while not (outcome.running() or outcome.done()):
                wait([outcome], _TICK_SECONDS)
                if time.monotonic() >= leave_at() and outcome.cancel():
                    self._doubt(began + self._patience - time.monotonic())
                    return None
            return outcome.result(_seconds_until(deadline + _ALARM_HEAD_START))
        except TimeoutError:
            raise Overran from None
        finally:
            self._outcomes.discard(outcome)
            if not outcome.done():
                blocks_the_loop = coroutine.cr_running
                outcome.cancel()
                task.cancel()
                self._doubt(0 if blocks_the_loop else min(half, _PATIENCE_SECONDS))

    @property
    def _patience(self) -> float:
        running = any(each.running() for each in list(self._outcomes))
        return _PATIENCE_BEHIND_AN_ATTEMPT if running else _PATIENCE_SECONDS

    def _doubt(self, seconds: float) -> None:
        """Start no more attempts here until the loop has answered. After `seconds`, none waits for that."""
        with self._lock:
            self._answer_by = min(self._answer_by, time.monotonic() + seconds)
            if self._trusted.is_set():
                # A timer fires after what is ready, such as a cancelled task that goes on to block.
                self._loop.call_soon_threadsafe(self._loop.call_later, 0.001, self._answer)
                self._trusted.clear()

    def _answer(self) -> None:
        with self._lock:
            if time.monotonic() < self._answer_by:
                self._answer_by = math.inf
                self._trusted.set()
            else:  # Whatever blocked it may do so at every turn, so it must now fire a timer on time.
                self._answer_by = time.monotonic() + 3 * _TICK_SECONDS
                self._loop.call_later(_TICK_SECONDS, self._answer)

    def _serve(self) -> None:
        greenlets.hide_loop_from_others()
        while True:  # A run ends at `loop.stop()`, or when a task or callback raises one of these two.
            with contextlib.suppress(SystemExit, KeyboardInterrupt):
                self._loop.run_forever()
            log.warning("A coroutine has stopped the event loop that async steps share. It is started again.")


async def _await(awaitable: Awaitable[Any], outcome: Future[Outcome]) -> None:
    """The task's own result will not do, since any coroutine may cancel the task as it ends."""
    if not outcome.set_running_or_notify_cancel():  # The attempt has gone to another loop.
        return
    try:
        with attempt_threads.own():
            value = await awaitable
    except BaseException as error:
        outcome.set_result((None, error))
    else:
        outcome.set_result((value, None))


class _Loops:
    """The usual loop, and then as many spares as are asked for."""

    def __init__(self) -> None:
        self._adding = threading.Lock()
        self._loops: list[_Loop] = []

    def __iter__(self) -> Iterator[_Loop]:
        for index in itertools.count():
            with self._adding:
                if index == len(self._loops):
                    self._loops.append(_Loop())
            yield self._loops[index]
            log.warning("A coroutine is blocking an event loop, so this attempt goes to a spare one.")


def _seconds_until(moment: float) -> float | None:
    return None if moment == math.inf else max(moment - time.monotonic(), 0)


_loops = PerProcess(_Loops)
