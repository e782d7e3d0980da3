"""`retention_days`: a purge that the reconciler carries on a little in each pass."""

import threading
import time
from collections.abc import Iterator

from ...commands.purge import Purge
from ...processes import PerProcess
from ...store.db.database import Database

_REST = 20  # Once through, it rests this many times as long as that took.


class Retention:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._busy = PerProcess(threading.Lock)
        self._purge: Iterator[int] | None = None
        self._spent = 0.0
        self._rest_until = 0.0

    def purge_some(self, seconds: float) -> None:
        days, began = self._database.settings.retention_days, time.monotonic()
        if not days or began < self._rest_until or not self._busy.get().acquire(blocking=False):
            return
        # Taken out while it runs, so that a fork never inherits a generator in mid-step.
        purge, self._purge = self._purge or iter(Purge(self._database, days * 86_400)), None
        try:
            if any(time.monotonic() - began > seconds for _ in purge):
                self._purge, self._spent = purge, self._spent + seconds
            else:
                self._rest_until = time.monotonic() + min(
                    (self._spent + time.monotonic() - began) * _REST, 3_600
                )
                self._spent = 0.0
        finally:
            self._busy.get().release()
