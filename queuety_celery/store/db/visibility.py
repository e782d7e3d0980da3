"""Sending the hints of a transaction that somebody else commits.

No commit event can be trusted for this: some fire before the rows are visible, some for savepoints. So
a thread looks for the rows. If the process dies first, the reconciler sends the hints.
"""

import atexit
import concurrent.futures.thread  # noqa: F401  The first hint needs it, and at exit it cannot be imported.
import logging
import os
import threading
import time
from typing import NamedTuple

from . import commit_marker
from .database import Database
from .transaction import AnyHint, Transaction

log = logging.getLogger("queuety_celery")

_GIVE_UP_SECONDS = 600  # One that was rolled back looks just like one that is still open.
_CAPACITY = 2_000


class _Awaited(NamedTuple):
    workflow_id: int
    hints: list[AnyHint]
    since: float


class Watcher:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._awaited: dict[int, _Awaited] = {}
        self._changed = threading.Condition()
        self._looking = threading.Lock()
        self._pause = 0.0
        self._pid = os.getpid()

    def hint_when_visible(self, tx: Transaction) -> None:
        if not (tx.hints and tx.commit_marker):
            return
        with self._changed:
            if len(self._awaited) >= _CAPACITY:
                del self._awaited[next(iter(self._awaited))]
            self._awaited[tx.id] = _Awaited(tx.commit_marker[0], tx.hints, time.monotonic())
            if not self._pause:
                atexit.register(self._look)
                threading.Thread(target=self._watch, name="queuety-commits", daemon=True).start()
            self._pause = 0.005
            self._changed.notify()

    def close(self) -> None:
        """Take a last look, and leave the rest to the reconciler."""
        self._look()
        with self._changed:
            self._awaited.clear()
            self._changed.notify()

    def _watch(self) -> None:
        while True:
            time.sleep(0.005)
            self._look()
            with self._changed:
                if not self._awaited:
                    self._pause = 0.0
                    atexit.unregister(self._look)
                    return
                self._pause = min(self._pause * 1.5, 0.25)
                self._changed.wait(self._pause)

    def _look(self) -> None:
        if os.getpid() != self._pid:  # A forked child inherits the exit handler.
            return
        with self._looking:
            with self._changed:
                awaited = dict(self._awaited)
            if not awaited:
                return
            markers = {tx_id: each.workflow_id for tx_id, each in awaited.items()}
            try:
                visible = self._database.read(lambda tx: commit_marker.visible(tx, markers))
                self._database.send_hints([hint for tx_id in visible for hint in awaited[tx_id].hints])
            except Exception as error:
                log.warning("Could not see whether a caller's transaction has committed: %s", error)
                visible = set()
            with self._changed:
                for tx_id, each in awaited.items():
                    if tx_id in visible or time.monotonic() - each.since > _GIVE_UP_SECONDS:
                        self._awaited.pop(tx_id, None)
