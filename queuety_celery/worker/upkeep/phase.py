"""One phase of a reconciler pass. An error costs only the job, queue or limit that it came from."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ...errors import DatabaseUnavailable, QueuetyError
from ...store.db.database import Database
from ...store.db.transaction import Transaction
from ...store.tables import due_jobs, jobs
from ...store.tables.jobs import Job

log = logging.getLogger("queuety_celery")

_MAX_OUTAGES = 3  # After so many it is the database that is at fault, and each try takes seconds.
_ERROR_LENGTH = 500


class Phase:
    def __init__(self, name: str, database: Database) -> None:
        self.name = name
        self.error: str | None = None  # Its first.
        self._database = database
        self._outages = 0

    def run(self, work: Callable[["Phase"], object]) -> None:
        try:
            work(self)
        except Exception as error:
            self._note("", error)

    @contextmanager
    def isolating(self, subject: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._outages += isinstance(error, DatabaseUnavailable)
            if self._outages >= _MAX_OUTAGES:
                raise
            self._note(f"{subject}: ", error)

    def hint(self, lock: Callable[[Transaction], list[Job]]) -> list[Job]:
        """Send a hint for each of the jobs that `lock` finds: in one transaction or, failing that, apart."""
        found: list[Job] = []

        def hint_all(tx: Transaction) -> list[Job]:
            found[:] = lock(tx)
            for job in found:
                jobs.send_own_hint(tx, job)
            return found

        try:
            return self._database.transact(hint_all)
        except Exception:
            if not found:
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
            return self._database.transact(hint)
        return False

    def _note(self, prefix: str, error: Exception) -> None:
        if self.error is None:  # A line for each of thousands of jobs, in every pass, would flood the log.
            self.error = f"{prefix}{type(error).__name__}: {error}"[:_ERROR_LENGTH]
            unexpected = not isinstance(error, QueuetyError)
            log.error("The reconciler failed in %s: %r", self.name, self.error, exc_info=unexpected)
