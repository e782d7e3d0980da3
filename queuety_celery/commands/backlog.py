"""Dispatching behind a backlog, where a job needs no message: workers claim it with the jobs before it."""

import time
from collections.abc import Callable
from typing import TypeVar

from ..definition.model import Definition
from ..definition.options import RANKS
from ..engine.core import Engine
from ..store.db.transaction import BacklogHint, Statement, Transaction
from ..store.tables import due_jobs

T = TypeVar("T")

_HINT_SECONDS = 1.0  # A hint is sent this often anyway, in case the backlog's own was lost.


def transact(engine: Engine, definition: Definition, start: Callable[[Transaction], T]) -> T:
    """Run `start` in a transaction, whose hints are left out if the workers are sure to find its jobs."""
    database, ref = engine.database, definition.steps[0].opening_call
    if not engine.settings.burst_seconds:
        return database.transact(start)
    options = engine.options(ref, definition) if ref else definition.defaults
    queue, priority = options.queue or "", RANKS[options.priority]
    seen = engine.backlogs[queue, priority]
    if not seen.present and time.monotonic() - seen.looked_at < engine.settings.burst_seconds / 4:
        return database.transact(start)

    def work(tx: Transaction) -> tuple[T, list[BacklogHint], Statement, int]:
        if seen.present:
            tx.own_hints = 0
        result = start(tx)
        withheld = [hint for hint in tx.hints if isinstance(hint, BacklogHint) and hint.queue == queue]
        tx.hints = [hint for hint in tx.hints if hint not in withheld]
        began = withheld[0].sent_at if withheld else tx.now  # None of our own unhinted jobs is older.
        return result, withheld, due_jobs.oldest_after_commit(tx, queue, priority), began - database.late

    result, withheld, oldest, late = database.transact(work)
    *first_due, shared = oldest.rows[0] if oldest.rows else (None, None, None)
    unhinted, hinted = (due_at is not None and due_at < late for due_at in first_due)
    # Jobs that run one at a time need a message each, which costs least if it is sent from here.
    seen.present, seen.looked_at = (unhinted or hinted) and shared != 0, time.monotonic()
    # An older job with no hint of its own was still unclaimed after our commit. The worker that claims it
    # looks for others afterwards, and so sees ours: `Claimer.leave_backlog` is that half.
    if withheld and not (unhinted and seen.looked_at - seen.hinted_at < _HINT_SECONDS):
        seen.hinted_at = seen.looked_at
        database.send_hints(withheld)
    return result
