"""`current_step()`: what a handler can know and do while it runs."""

from __future__ import annotations

from typing import Any

from sqlalchemy import Connection

from ... import codec
from ...errors import Failure, QueuetyError, StepError, UnstorableValue
from ...store.db.step_connection import StepTransaction
from ...store.tables import jobs
from ...store.tables.jobs import Role
from .running import CURRENT, Running

MAX_PROGRESS_BYTES = 16_000


def current_step() -> StepContext:
    """The attempt that the calling handler is part of."""
    try:
        return StepContext(CURRENT.get())
    except LookupError:
        raise QueuetyError(
            "current_step() works only inside a handler that a workflow is running. In a thread of your "
            "own, pass its result along."
        ) from None


class StepContext:
    """One attempt at one job."""

    def __init__(self, running: Running) -> None:
        self._running = running
        self._job = running.job
        self._workflow = running.snapshot.workflow
        self.workflow_id: int = running.job.workflow_id
        self.attempt: int = running.job.attempts
        self.index: int | None = running.job.index

    @property
    def name(self) -> str:
        """The step's name."""
        return self._job.label[len(self._running.snapshot.definition.name) + 1 :]

    @property
    def key(self) -> str:
        """The same on every attempt, and different for every item and loop pass: an idempotency key."""
        which = {Role.ITEM: self._job.slot, Role.ON_FAILURE: f"failure{self._workflow.failures}"}
        return f"{self._workflow.uid}-{self._job.step_seq}-{which.get(self._job.role, self._job.role)}"

    @property
    def error(self) -> Failure | None:
        """In a cleanup handler, why the workflow failed."""
        return self._workflow.error

    @property
    def cancelled(self) -> bool:
        """Whether the result is no longer wanted. A long handler can check this and stop early."""
        return self._running.unwanted or self._running.expired

    @property
    def connection(self) -> Connection:
        """A connection whose writes commit together with this step's result, or not at all."""
        running = self._running
        if running.expired:
            raise QueuetyError("This attempt is past its timeout, so nothing that it writes could commit.")
        if running.transaction is None:
            running.transaction = StepTransaction(running.engine.database, self._job)
        return running.transaction.connection

    def progress(self, /, **data: Any) -> None:
        """Show `data` as `progress` in the workflow's status."""
        text = codec.dumps(codec.prepare(data, "progress"))
        if len(text) > MAX_PROGRESS_BYTES:
            raise UnstorableValue(
                f"The progress takes {len(text):,} bytes, and at most {MAX_PROGRESS_BYTES:,} are allowed."
            )
        self._running.write(lambda tx: jobs.set_progress(tx, self._job, text))

    def reset_stream(self) -> None:
        """In a streaming step, tell readers to discard the chunks so far, and start over."""
        if self._running.reset_stream is None:
            raise StepError("reset_stream() works only in a step derived from StreamingStep.")
        self._running.reset_stream()
