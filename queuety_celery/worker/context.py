"""`current_step()`: what a handler can know and do while it runs."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from sqlalchemy import Connection

from .. import codec
from ..definition.model import Step
from ..definition.options import DEFAULT_ATTEMPTS, Options
from ..definition.registry import Handler
from ..engine.core import Engine
from ..engine.turn import Snapshot
from ..errors import Failure, PermanentError, QueuetyError, StepError, UnstorableValue
from ..store import jobs
from ..store.database import FOR_EVER
from ..store.faults import Conflict
from ..store.jobs import Job, Role
from ..store.step_connection import StepTransaction
from ..store.transaction import Transaction
from ..store.workflows import WorkflowStatus

MAX_PROGRESS_BYTES = 16_000
_CANCEL_CHECK_SECONDS = 0.05
CURRENT: ContextVar[StepContext] = ContextVar("queuety_step")


def current_step() -> StepContext:
    """The attempt that the calling handler is part of."""
    try:
        return CURRENT.get()
    except LookupError:
        raise QueuetyError(
            "current_step() works only inside a handler that a workflow is running. In a thread of your "
            "own, pass its result along."
        ) from None


class StepContext:
    """One attempt at one job."""

    def __init__(
        self, engine: Engine, snapshot: Snapshot, job: Job, handler: Handler, options: Options
    ) -> None:
        self.workflow_id: int = job.workflow_id
        self.attempt: int = job.attempts
        self.index: int | None = job.index
        self.expired = False
        self.transaction: StepTransaction | None = None
        self.engine = engine
        self._snapshot = snapshot
        self.job = job
        self._handler = handler
        self._options = options
        self.reset: Callable[[], None] | None = None
        self._checked_at = 0.0
        self._cancelled = False

    @property
    def name(self) -> str:
        """The step's name."""
        return self.job.label[len(self._snapshot.definition.name) + 1 :]

    @property
    def description(self) -> Step:
        """The step, as its definition has it. A hook belongs to no step, and has none."""
        return self._snapshot.definition.steps[self.job.position]

    @property
    def in_branch(self) -> bool:
        """Whether the workflow is a part of another, which goes on when it ends."""
        return self._snapshot.workflow.written is not None

    @property
    def timeout(self) -> float | None:
        return self._options.timeout

    @property
    def last_attempt(self) -> bool:
        """Whether an exception now would be the end of the job."""
        allowed = self._options.max_attempts or (DEFAULT_ATTEMPTS if self._handler.retries_errors else 1)
        return self.attempt >= allowed

    def will_retry(self, error: BaseException) -> bool:
        return not (self.last_attempt or isinstance(error, PermanentError | UnstorableValue))

    @property
    def key(self) -> str:
        """The same on every attempt, and different for every item and loop pass: an idempotency key."""
        job = self.job
        which = {Role.ITEM: job.slot, Role.ON_FAILURE: f"failure{self._snapshot.workflow.failures}"}
        return f"{self._snapshot.workflow.uid}-{job.visit}-{which.get(job.role, job.role)}"

    @property
    def error(self) -> Failure | None:
        """In a cleanup handler, why the workflow failed."""
        return self._snapshot.workflow.error

    @property
    def cancelled(self) -> bool:
        """Whether the result is no longer wanted. A long handler can check this and stop early."""
        if not self._cancelled and time.monotonic() - self._checked_at > _CANCEL_CHECK_SECONDS:
            status = self.engine.database.read(lambda tx: jobs.holder_status(tx, self.job), patience=FOR_EVER)
            cleaning_up = self._snapshot.workflow.outcome is not None
            self._cancelled = status is None or (status == WorkflowStatus.CANCELLED and not cleaning_up)
            self._checked_at = time.monotonic()
        return self._cancelled or self.expired

    @property
    def connection(self) -> Connection:
        """A connection whose writes commit together with this step's result, or not at all."""
        if self.expired:
            raise QueuetyError("This attempt is past its timeout, so nothing that it writes could commit.")
        if self.transaction is None:
            self.transaction = StepTransaction(self.engine.database, self.job.token)
        return self.transaction.connection

    def progress(self, /, **data: Any) -> None:
        """Show `data` as `progress` in the workflow's status."""
        text = codec.dumps(codec.prepare(data, "progress"))
        if len(text) > MAX_PROGRESS_BYTES:
            raise UnstorableValue(
                f"The progress takes {len(text):,} bytes, and at most {MAX_PROGRESS_BYTES:,} are allowed."
            )
        self.write(lambda tx: jobs.fence(tx, self.job, text))

    def reset_stream(self) -> None:
        """In a streaming step, tell readers to discard the chunks so far, and start over."""
        if self.reset is None:
            raise StepError("reset_stream() works only in a step derived from StreamingStep.")
        self.reset()

    def write(self, work: Callable[[Transaction], None]) -> bool:
        """Commit fenced work in mid-attempt. Returns False if the lease is gone."""
        database = self.engine.database
        try:
            if self.transaction and database.dialect.sqlite:  # The handler itself holds the one write lock.
                work(tx := database.join(self.transaction.driver_connection))
                tx.flush()
            else:
                database.transact(work, patience=FOR_EVER)
        except Conflict:
            self._cancelled = True
            return False
        return True
