"""Waiting for a workflow's result."""

import time
from collections.abc import Callable
from typing import Any

from ..errors import ResultTimeout, WorkflowCancelled, WorkflowFailed
from ..store import workflows
from ..store.transaction import Transaction
from ..store.workflows import WorkflowStatus
from .core import Engine
from .status import WorkflowState, status
from .turn import not_found

_ENDED = (WorkflowStatus.COMPLETED, WorkflowStatus.FAILED, WorkflowStatus.CANCELLED)


def poll_interval(waited: float) -> float:
    """A tenth of the time waited so far: quick answers come quickly, and long waits cost little."""
    return min(max(waited / 10, 0.002), 0.1)


def result_if_ended(engine: Engine, workflow_id: int) -> dict[str, Any] | None:
    def look(tx: Transaction) -> WorkflowState | None:
        if not (standing := workflows.standings(tx, [workflow_id]).get(workflow_id)):
            raise not_found(workflow_id)
        return status(engine, tx, workflow_id) if standing.status in _ENDED else None

    if not (ended := engine.database.read(look)):
        return None
    raise_if_unsuccessful(ended)
    return ended.state if ended.status is WorkflowStatus.COMPLETED else None  # Else retried meanwhile.


def raise_if_unsuccessful(workflow: WorkflowState) -> None:
    who = f"Workflow {workflow.workflow_id} ({workflow.name})"
    if workflow.status is WorkflowStatus.CANCELLED:
        raise WorkflowCancelled(f"{who} was cancelled, so it has no result.", workflow.workflow_id)
    if workflow.status is WorkflowStatus.FAILED and (error := workflow.error):
        raise WorkflowFailed(f"{who} failed in step {error.step!r} with {error}", workflow.workflow_id, error)


def wait_for_result(
    engine: Engine, workflow_id: int, timeout: float | None, pause: Callable[[float], None]
) -> dict[str, Any]:
    began = time.monotonic()
    while (state := result_if_ended(engine, workflow_id)) is None:
        waited = time.monotonic() - began
        if timeout is not None and waited >= timeout:
            raise ResultTimeout(
                f"Workflow {workflow_id} has not finished after {timeout:g} seconds, and goes on. "
                "See workflow_status() for what it waits for, and check that a worker is running."
            )
        pause(poll_interval(waited))
    return state
