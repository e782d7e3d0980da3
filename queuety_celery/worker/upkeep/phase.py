"""One phase of a reconciler pass. An error costs only the job, queue or limit that it came from.

Only a database that is away ends the pass.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from ...errors import DatabaseUnavailable, QueuetyError
from ...store.db.database import Database
from ...store.db.faults import Fault, classify
from ...store.db.transaction import Transaction
from ...store.tables import due_jobs, jobs
from ...store.tables.jobs import Job

T = TypeVar("T")
log = logging.getLogger("queuety_celery")

_PATIENCE_SECONDS = 0.1  # The next pass tries again, and the rest of this one must not wait.
_MAX_LOCKED = 3  # Each takes as long as a lease.
_ERROR_LENGTH = 500


class Phase:
    def __init__(self, name: str, database: Database) -> None:
        self.name = name
        self.error: str | None = None  # Its first.
        self._database = database
        self._locked = 0

    def run(self, work: Callable[["Phase"], object]) -> None:
        try:
            work(self)
        except Exception as error:
            if _fault(error) is Fault.AWAY:
                raise
            self._note("", error)

    @contextmanager
    def isolating(self, subject: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._locked += _fault(error) is Fault.CONTENTION
            if _fault(error) is Fault.AWAY or self._locked >= _MAX_LOCKED:
                raise
            self._note(f"{subject}: ", error)

    def transact(self, work: Callable[[Transaction], T]) -> T:
        return self._database.transact(work, patience=_PATIENCE_SECONDS)

    def hint(self, lock: Callable[[Transaction], list[Job]]) -> list[Job]:
        """Send a hint for each of the jobs that `lock` finds: in one transaction or, failing that, apart."""
        found: list[Job] = []

        def hint_all(tx: Transaction) -> list[Job]:
            found[:] = lock(tx)
            for job in found:
                jobs.send_own_hint(tx, job)
            return found

        try:
            return self.transact(hint_all)
        except Exception as error:
            if not found or _fault(error) is Fault.AWAY:
                raise
        return [job for job in found if self._hint_alone(job)]

    def _hint_alone(self, job: Job) -> bool:
        def hint(tx: Transaction) -> bool:
            locked = due_jobs.lock_hinted(tx, jobs.hint_for(tx, job))
            tx.flush()
            for row in locked.rows:
                jobs.send_own_hint(tx, jobs.decode(row))
            return bool(locked.rows)

        with self.isolating(f"workflow {job.workflow_id}"):
            return self.transact(hint)
        return False

    def _note(self, prefix: str, error: Exception) -> None:
        if self.error is None:  # A line for each of thousands of jobs, in every pass, would flood the log.
            self.error = f"{prefix}{type(error).__name__}: {error}"[:_ERROR_LENGTH]
            unexpected = not isinstance(error, QueuetyError)
            log.error("The reconciler failed in %s: %r", self.name, self.error, exc_info=unexpected)


def _fault(error: Exception) -> Fault | None:
    return classify(error.__cause__) if isinstance(error, DatabaseUnavailable) and error.__cause__ else None
