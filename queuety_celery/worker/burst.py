"""Going straight on to the next job, when a backlog shows that one more hint would only queue."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from ..definition.model import HandlerRef
from ..definition.options import Options
from ..store.tables.jobs import Job

_BATCH_SECONDS = 0.004
_MAX_BATCH = 48
_AHEAD_SECONDS = 0.02


class Paces:
    """How long this process has seen each handler take."""

    def __init__(self, burst_seconds: float) -> None:
        self._burst_seconds = burst_seconds
        self._seconds: dict[str, float] = {}

    def note(self, ref: HandlerRef, seconds: float) -> None:
        if seconds >= self._burst_seconds:
            self._seconds.pop(ref.name, None)
        else:  # A slow run counts at once, and trust comes back by degrees.
            self._seconds[ref.name] = max(seconds, 0.8 * self._seconds.get(ref.name, _BATCH_SECONDS))

    def is_quick(self, ref: HandlerRef) -> bool:
        return ref.name in self._seconds

    def batch_size(self, ref: HandlerRef) -> int:
        seconds = max(self._seconds.get(ref.name, _BATCH_SECONDS), _BATCH_SECONDS / _MAX_BATCH)
        return max(int(_BATCH_SECONDS / seconds), 1)


@dataclass(slots=True)
class Burst:
    until: float
    paces: Paces
    stopping: Callable[[], bool]
    queue: str = ""
    token: int | None = None
    _seconds_each: float = 1e-6  # How long the last claimed job took, with all that followed from it.

    @property
    def open(self) -> bool:
        return time.monotonic() < self.until and not self.stopping()

    @property
    def room(self) -> int:
        """How many more workflows like the last would fit. One that is cut short costs a message."""
        return 0 if self.stopping() else max(int((self.until - time.monotonic()) / self._seconds_each), 0)

    @contextmanager
    def spent_on(self, job: Job) -> Iterator[None]:
        self.queue, self.token, began = job.queue, job.token, time.perf_counter()
        yield
        self._seconds_each = time.perf_counter() - began

    def appetite(self, ref: HandlerRef, options: Options) -> int:
        """How many jobs of this handler the worker would take now."""
        if options.timeout or options.limited or (options.queue or "") != self.queue:
            return 0
        if not (self.paces.is_quick(ref) and self.open):
            return 0
        # A death spends an attempt of every job in a batch, so each must have one to spare.
        return self.paces.batch_size(ref) if options.attempts > 1 else 1

    def foresight(self, ref: HandlerRef, options: Options) -> int:
        """How many more workflows, each beginning with this handler, the worker would claim now."""
        if not self.appetite(ref, options) or options.attempts == 1:  # As for a batch.
            return 0
        return min(self.room, int(_AHEAD_SECONDS / self._seconds_each), _MAX_BATCH)
