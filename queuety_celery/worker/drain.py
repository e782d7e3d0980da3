"""Running every due job in this process, one at a time, with no broker."""

from ..store.db.transaction import Hint, Transaction
from ..store.tables import due_jobs, jobs
from .executor import Executor
from .upkeep.reconciler import Reconciler

_AT_A_TIME = 50


def run_until_idle(executor: Executor, reconciler: Reconciler) -> int:
    """Returns how many jobs ran."""
    ran = 0
    reconciler.free_leases()
    reconciler.tend_limits()
    while (hints := executor.engine.database.read(_next_due)) and executor.host.room():
        for hint in hints:
            ran += executor.run(hint, backlog_aware=False)
    return ran


def _next_due(tx: Transaction) -> list[Hint]:
    if not (due := [lane for lane in due_jobs.waiting(tx) if lane.first_due <= tx.now]):
        return []
    return [jobs.hint_for(tx, job) for job in due_jobs.due(tx, min(due, key=due_jobs.urgency), _AT_A_TIME)]
