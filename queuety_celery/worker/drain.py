"""Running every due job in this process, with no broker."""

from ..store.db.transaction import Hint, Transaction
from ..store.tables import due_jobs
from .runner import Runner
from .upkeep.reconciler import Reconciler

_AT_A_TIME = 50


def run_until_idle(runner: Runner, reconciler: Reconciler) -> int:
    """Returns how many jobs ran."""
    ran = 0
    reconciler.free_expired_leases()
    reconciler.tend_limits()
    while hints := runner.engine.database.read(_next_due):
        for hint in hints:
            ran += len(runner.run([hint], backlog_aware=False).ran)
    return ran


def _next_due(tx: Transaction) -> list[Hint]:
    due = [lane for lane in due_jobs.waiting(tx) if lane.first_due <= tx.now]
    if not due:
        return []
    return due_jobs.due(tx, min(due, key=lambda lane: (-lane.priority, lane.first_due)), tx.now, _AT_A_TIME)
