"""Messages on their way to the broker. Threads send them, so that no transport can hold up a caller.

A caller waits a moment for its own messages. So a healthy broker has them by the time it goes on, even if
it then takes the GIL for good or leaves by `os._exit`. A process that exits in order waits longer.
"""

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from multiprocessing.util import Finalize
from typing import Any
from weakref import WeakSet

from celery import signals

from ..processes import PerProcess
from .connections import BrokerUnavailable

_CALLER_WAIT_SECONDS = 0.25
_EXIT_WAIT_SECONDS = 5.0
_GIVE_UP_SECONDS = 10.0  # Longer than Celery's own retries last.
_RETRY_SECONDS = 0.5
_IDLE_THREAD_SECONDS = 1.0
_CAPACITY = 10_000


@dataclass(eq=False, slots=True)
class Delivery:
    send: Callable[[], None]
    queued_at: float = field(default_factory=time.monotonic)
    tried: threading.Event = field(default_factory=threading.Event)
    error: Exception | None = None  # Of its last attempt.

    def attempt(self) -> None:
        try:
            self.send()
            self.error = None
        except Exception as error:
            self.error = error

    @property
    def found_no_broker(self) -> bool:
        return isinstance(self.error, BrokerUnavailable)


class Outbox:
    """One process's messages, oldest first. `on_dropped` hears why some were not sent."""

    def __init__(self, max_threads: int, on_dropped: Callable[[Exception], None]) -> None:
        self._max_threads = max_threads
        self._on_dropped = on_dropped
        self._pid = os.getpid()
        self._changed = threading.Condition()
        self._waiting: deque[Delivery] = deque()
        self._unsent: dict[Delivery, None] = {}  # Those that wait, and those that threads have taken.
        self._threads = self._idle_threads = 0
        _outboxes.get().add(self)

    def put(self, deliveries: Sequence[Delivery]) -> None:
        with self._changed:
            needs_thread = len(self._waiting) >= self._idle_threads and self._threads < self._max_threads
            self._threads += needs_thread
            self._waiting += deliveries
            self._unsent |= dict.fromkeys(deliveries)
            oldest = next(iter(self._unsent))
            overflowed = self._drop_while(lambda: len(self._waiting) > _CAPACITY)
            self._changed.notify()
        if overflowed:
            self._on_dropped(BrokerUnavailable(f"{_CAPACITY:,} messages are waiting for the broker"))
        if needs_thread:
            self._start_thread()
        # Counted from the oldest message, so that nobody waits for a broker that is known to be slow or away.
        if not oldest.found_no_broker:
            self._wait_for(deliveries, until=oldest.queued_at + _CALLER_WAIT_SECONDS)

    def close(self) -> None:
        """Give the broker some seconds, unless it is away, and drop what it has not taken by then."""
        with self._changed:
            unsent = list(self._unsent)
        if unsent:
            self._wait_for(unsent, until=unsent[-1].queued_at + _EXIT_WAIT_SECONDS)
        with self._changed:  # What other threads have put since is kept.
            left = [each for each in unsent if each in self._unsent]
            for each in left:
                del self._unsent[each]
            self._waiting = deque(each for each in self._waiting if each in self._unsent)
        if left:
            self._on_dropped(left[0].error or BrokerUnavailable("The broker has not answered"))

    def _wait_for(self, deliveries: Iterable[Delivery], until: float) -> None:
        for each in deliveries:
            if not each.tried.wait(until - time.monotonic()) or each.found_no_broker:
                return

    def _drop_while(self, condition: Callable[[], bool]) -> bool:
        before = len(self._waiting)
        while self._waiting and condition():
            del self._unsent[self._waiting.popleft()]
        return len(self._waiting) < before

    def _start_thread(self) -> None:
        try:
            threading.Thread(target=self._work, name="queuety-publisher", daemon=True).start()
        except RuntimeError:  # Python 3.12 starts no thread for an exit handler.
            self._work(idle_seconds=0, give_up_seconds=0)

    def _work(
        self, idle_seconds: float = _IDLE_THREAD_SECONDS, give_up_seconds: float = _GIVE_UP_SECONDS
    ) -> None:
        while delivery := self._take(idle_seconds):
            self._deliver(delivery, give_up_seconds)

    def _take(self, idle_seconds: float) -> Delivery | None:
        with self._changed:
            self._idle_threads += 1
            self._changed.wait_for(lambda: self._waiting, idle_seconds)
            self._idle_threads -= 1
            if self._waiting and not self._forked:
                return self._waiting.popleft()
            self._threads -= 1
            return None

    def _deliver(self, delivery: Delivery, give_up_seconds: float) -> None:
        while delivery in self._unsent and not self._forked:
            delivery.attempt()
            if not delivery.found_no_broker or time.monotonic() > delivery.queued_at + give_up_seconds:
                break
            delivery.tried.set()
            time.sleep(_RETRY_SECONDS)
        with self._changed:
            closed = delivery not in self._unsent
            self._unsent.pop(delivery, None)
            if delivery.found_no_broker:  # One failure stands for all that have waited as long.
                expired = time.monotonic() - give_up_seconds
                self._drop_while(lambda: self._waiting[0].queued_at < expired)
        if delivery.error and not closed:
            self._on_dropped(delivery.error)
        delivery.tried.set()

    @property
    def _forked(self) -> bool:
        """Under gevent the threads are greenlets, which live on in a forked child."""
        return os.getpid() != self._pid


def _close_all(**_: Any) -> None:
    for outbox in list(_outboxes.get()):
        outbox.close()


def _closed_at_exit() -> WeakSet[Outbox]:
    # Unlike atexit, this also runs in a child of multiprocessing, and after exit handlers that send hints.
    Finalize(None, _close_all, exitpriority=0)
    return WeakSet()


_outboxes = PerProcess(_closed_at_exit)
signals.worker_process_shutdown.connect(_close_all)  # A prefork child runs no exit handler at all.
