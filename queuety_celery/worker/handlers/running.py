"""An attempt while its handler runs, as our own code sees it. Handlers see it through `current_step()`."""

import time
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass

from ...definition.model import Step
from ...definition.options import DEFAULT_ATTEMPTS, Options
from ...definition.registry import Handler
from ...engine.cancels import PendingCancels
from ...engine.core import Engine
from ...engine.snapshot import Snapshot
from ...store.db.database import FOR_EVER
from ...store.db.faults import Conflict
from ...store.db.step_connection import StepTransaction
from ...store.db.transaction import Transaction
from ...store.tables import jobs
from ...store.tables.jobs import Job
from ...store.tables.workflows import WorkflowStatus
from . import raised

_CANCEL_CHECK_SECONDS = 0.05


@dataclass(slots=True, eq=False)
class Running:
    engine: Engine
    snapshot: Snapshot
    job: Job
    handler: Handler
    options: Options
    deadline: float | None = None  # When its timeout is up, on the monotonic clock.
    expired: bool = False  # It is past its timeout.
    transaction: StepTransaction | None = None
    reset_stream: Callable[[], None] | None = None
    _unwanted: bool = False
    _checked_at: float = 0.0

    @property
    def step(self) -> Step:
        """A hook belongs to no step, and has none."""
        return self.snapshot.definition.steps[self.job.position]

    @property
    def in_branch(self) -> bool:
        """Whether the workflow is a part of another, which goes on when it ends."""
        return self.snapshot.workflow.owned_depth > 0

    @property
    def last_attempt(self) -> bool:
        """Whether an exception now would be the end of the job."""
        allowed = self.options.max_attempts or (DEFAULT_ATTEMPTS if self.handler.retries_errors else 1)
        return self.job.attempts >= allowed

    def will_retry(self, error: BaseException) -> bool:
        return not self.last_attempt and raised.permanent(error) is None

    @property
    def unwanted(self) -> bool:
        """Whether it has lost its job, or a cancel covers its workflow."""
        if not self._unwanted and time.monotonic() - self._checked_at > _CANCEL_CHECK_SECONDS:
            self._unwanted = self.engine.database.read(self._read_unwanted, patience=FOR_EVER)
            self._checked_at = time.monotonic()
        return self._unwanted

    def _read_unwanted(self, tx: Transaction) -> bool:
        if self.snapshot.workflow.outcome:  # This is its cleanup.
            return jobs.holder_status(tx, self.job) is None
        # The status last, since a pending cancel may be carried out between the two reads.
        pending = PendingCancels(tx, [self.snapshot.workflow])
        return jobs.holder_status(tx, self.job) in (None, WorkflowStatus.CANCELLED) or bool(pending.covered())

    def write(self, work: Callable[[Transaction], None]) -> bool:
        """Commit fenced work in mid-attempt. Returns False if the lease is gone."""

        def fenced(tx: Transaction) -> None:
            jobs.fence(tx, self.job)
            work(tx)

        database = self.engine.database
        try:
            if self.transaction and database.dialect.sqlite:  # The handler itself holds the one write lock.
                fenced(tx := database.join(self.transaction.driver_connection))
                tx.flush()
            else:
                database.transact(fenced, patience=FOR_EVER)
        except Conflict:
            self._unwanted = True
            return False
        return True


CURRENT: ContextVar[Running] = ContextVar("queuety_step")
