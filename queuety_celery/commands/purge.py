"""Purging finished workflows, in transactions so short that traffic does not notice."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import TypeVar

from ..store.db.database import Database
from ..store.db.sql import micros
from ..store.db.transaction import Transaction
from ..store.tables import purging
from ..store.tables.workflows import WorkflowStatus

T = TypeVar("T")

# Failed ones first: they may be all that keeps their children and dependencies.
_FINISHED = (WorkflowStatus.FAILED, WorkflowStatus.CANCELLED, WorkflowStatus.COMPLETED)
_AIM_SECONDS = 0.025
_ROWS_PER_WORKFLOW = 8


class Purge:
    """Iterate to do the work. Each value is the number of workflows purged so far."""

    def __init__(self, database: Database, older_than: float) -> None:
        self._database = database
        self._older_than = older_than
        self._batch = 8
        self._purged = 0

    def __iter__(self) -> Iterator[int]:
        cutoff = self._database.read(lambda tx: tx.now) - micros(self._older_than)
        yield from self._sweep()
        while True:
            before, found = self._purged, 0
            for ids in self._old(cutoff):
                found += len(ids)
                if ids:
                    self._purged += self._timed(partial(purging.remove, ids=ids, cutoff=cutoff))
                    yield from self._sweep()
                yield self._purged
            # Go round again only if what has gone may have freed what was spared.
            if self._purged - before in (0, found):
                return

    def _old(self, cutoff: int) -> Iterator[list[int]]:
        for status in _FINISHED:
            after = 0
            while found := self._database.read(
                partial(purging.candidates, status=status.value, after=after, limit=self._batch)
            ):
                yield [each.id for each in found if each.finished_at < cutoff]
                if found[0].created_at >= cutoff:  # Ids rise with time, so the rest are younger still.
                    break
                after = found[-1].id

    def _sweep(self) -> Iterator[int]:
        while self._timed(lambda tx: purging.sweep(tx, self._batch, self._batch * _ROWS_PER_WORKFLOW)):
            yield self._purged

    def _timed(self, work: Callable[[Transaction], T]) -> T:
        """Rows differ in size a millionfold, so the batch follows the clock."""
        began = time.monotonic()
        result = self._database.transact(work)
        took = time.monotonic() - began
        self._batch = max(1, min(int(self._batch * _AIM_SECONDS / took), self._batch * 5 // 4 + 1, 500))
        # At full speed the server's redo log fills, and then every commit on it stalls for a checkpoint.
        time.sleep(took / 2)
        return result
