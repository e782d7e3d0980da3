"""Waiting for a workflow's result."""

import time
from collections.abc import Callable
from typing import Any

from .. import codec
from ..engine.core import Engine
from ..engine.snapshot import not_found
from ..errors import ResultTimeout, WorkflowCancelled, WorkflowFailed
from ..store.db.transaction import Transaction
from ..store.tables import workflows
from ..store.tables.workflows import WorkflowStatus
from .status import WorkflowState, status

_ENDED = (WorkflowStatus.COMPLETED, WorkflowStatus.FAILED, WorkflowStatus.CANCELLED)


def poll_interval(waited: float) -> float:
    """4% of the time waited so far: quick answers come quickly, and long waits cost little."""
    return min(max(waited / 25, 0.002), 0.1)


def result_if_ended(engine: Engine, workflow_id: int) -> dict[str, Any] | None:
    def look(tx: Transaction) -> WorkflowState | None:
        if not (standing := workflows.standings(tx, [workflow_id]).get(workflow_id)):
            raise not_found(workflow_id)
        if standing.status not in _ENDED:
            return None
        # A program computes with a result, so it must never hold a placeholder.
        read = codec.revive if standing.status == WorkflowStatus.COMPLETED else codec.preview
        found = status(engine, tx, workflow_id, read)
        return found if found.status == standing.status else None  # Else retried meanwhile.

    if not (ended := engine.database.read(look)):
        return None
    raise_if_unsuccessful(ended)
    return ended.state


def raise_if_unsuccessful(workflow: WorkflowState) -> None:
    who = f"Workflow {workflow.workflow_id} ({workflow.name})"
    if workflow.status is WorkflowStatus.CANCELLED:
        raise WorkflowCancelled(f"{who} was cancelled, so it has no result.", workflow.workflow_id)
    if workflow.status is WorkflowStatus.FAILED and (error := workflow.error):
        raise WorkflowFailed(f"{who} failed in step {error.step!r} with {error}", workflow.workflow_id, error)


class Awaiter:
    """`help_along` may do some of the workflow's work in this process, and says whether it did."""

    def __init__(
        self, engine: Engine, workflow_id: int, timeout: float | None, help_along: Callable[[int], bool]
    ) -> None:
        self._engine = engine
        self._workflow_id = workflow_id
        self._timeout = timeout
        self._help_along = help_along
        self._began = time.monotonic()

    def wait(self) -> dict[str, Any]:
        while (state := self.poll()) is None:
            time.sleep(self.interval)
        return state

    @property
    def interval(self) -> float:
        return poll_interval(time.monotonic() - self._began)

    def poll(self) -> dict[str, Any] | None:
        state = result_if_ended(self._engine, self._workflow_id)
        if state is None and self._help_along(self._workflow_id):
            state = result_if_ended(self._engine, self._workflow_id)
        if state is None and self._timeout is not None and time.monotonic() - self._began >= self._timeout:
            raise ResultTimeout(
                f"Workflow {self._workflow_id} has not finished after {self._timeout:g} seconds, and goes "
                "on. See workflow_status() for what it waits for, and check that a worker is running."
            )
        return state
