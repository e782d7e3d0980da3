"""Sending a hint at the moment when its job falls due.

Celery's own countdown would hold the message in a worker's memory, against its prefetch limit, and trust
two machines' clocks to agree. A hint held here dies with its process; the reconciler then sends it.
"""

import heapq
import threading
import time
from collections.abc import Callable, Sequence

from ..store.db.transaction import Hint

_CAPACITY = 20_000


class DelayedHints:
    def __init__(self, send: Callable[[Sequence[Hint]], None]) -> None:
        self._send = send
        self._heap: list[tuple[float, Hint]] = []
        self._changed = threading.Condition()
        self._running = False

    def add(self, hint: Hint) -> None:
        with self._changed:
            if len(self._heap) < _CAPACITY:
                heapq.heappush(self._heap, (time.monotonic() + hint.delay, hint._replace(delay=0.0)))
            if not self._running:
                self._running = True
                threading.Thread(
                    target=self._send_when_due, name="queuety-delayed-hints", daemon=True
                ).start()
            self._changed.notify()

    def _send_when_due(self) -> None:
        while due := self._wait():
            self._send(due)

    def _wait(self) -> list[Hint]:
        with self._changed:
            while self._heap and (left := self._heap[0][0] - time.monotonic()) > 0:
                self._changed.wait(left)
            due = []
            while self._heap and self._heap[0][0] <= time.monotonic():
                due.append(heapq.heappop(self._heap)[1])
            self._running = bool(due)
            return due
