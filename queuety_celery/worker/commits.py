"""Committing what a worker does to a job, fenced by its lease."""

import logging
from collections.abc import Callable
from dataclasses import replace

from ..engine import calls
from ..engine.core import Engine
from ..engine.transition import Snapshot, Transition
from ..errors import WorkflowNotFound
from ..store.db.database import FOR_EVER
from ..store.db.faults import Conflict
from ..store.db.transaction import Transaction
from ..store.tables.jobs import Job, Reason
from .burst import Burst

log = logging.getLogger("queuety_celery")


def commit(
    engine: Engine,
    job: Job,
    snapshot: Snapshot | None,
    change: Callable[[Transition], None],
    burst: Burst | None = None,
) -> Transition | None:
    """Commit a fenced change, however long the database is away. None means the lease was lost."""
    unused = [snapshot] if snapshot else []
    locked = False

    def boundary(tx: Transaction) -> Transition:
        nonlocal locked
        locked = not unused
        transition = (
            Transition.lock(engine, tx, job.workflow_id)
            if locked
            else Transition.resume(engine, tx, unused.pop())
        )
        transition.taker = burst
        change(transition)
        return transition.close()

    while True:
        try:
            return engine.database.transact(boundary, patience=FOR_EVER)
        except (Conflict, WorkflowNotFound):
            if locked:  # Otherwise the snapshot may merely have been stale.
                log.warning(
                    "Workflow %d, %r: the lease was lost; nothing was committed", job.workflow_id, job.label
                )
                return None


def pass_on(
    engine: Engine, job: Job, snapshot: Snapshot, delay: float = 0, reason: Reason | None = None
) -> None:
    """Hand a claimed job back unstarted, and count that it was."""
    passed = replace(job, passes=job.passes + 1)
    commit(
        engine,
        job,
        snapshot,
        lambda transition: calls.hand_back(transition, passed, delay=delay, reason=reason),
    )
