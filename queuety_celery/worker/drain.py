"""Running every due job in this process, one at a time, with no broker."""

from functools import partial

from ..store.db.transaction import Hint, Transaction
from ..store.tables import due_jobs, jobs
from ..store.tables.due_jobs import Lane
from .executor import Executor
from .upkeep.reconciler import Reconciler

_AT_A_TIME = 50


def run_until_idle(executor: Executor, reconciler: Reconciler) -> int:
    """Returns how many jobs ran."""
    ran, database = 0, executor.engine.database
    reconciler.free_leases()
    reconciler.tend_limits()
    while (due := database.read(_next_due)) and executor.host.room():
        lane, hints = due
        for hint in hints:
            ran += executor.run(hint, backlog_aware=False)
            if hint is not hints[-1] and database.read(partial(_outranked, lane)):
                break
    return ran


def _next_due(tx: Transaction) -> tuple[Lane, list[Hint]] | None:
    if not (due := [lane for lane in due_jobs.waiting(tx) if lane.first_due <= tx.now]):
        return None
    lane = min(due, key=due_jobs.urgency)
    return lane, [jobs.hint_for(tx, job) for job in due_jobs.due(tx, lane, _AT_A_TIME)]


def _outranked(lane: Lane, tx: Transaction) -> bool:
    return any(each.priority > lane.priority for each in due_jobs.due_lanes(tx, lane.queue))
