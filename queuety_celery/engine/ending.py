"""How a workflow ends: it stops what has not started, waits for what has, and then cleans up."""

import msgspec

from ..errors import Failure
from ..store import history, jobs
from ..store.jobs import DEADLINE
from ..store.workflows import WorkflowStatus
from .turn import Turn


def complete(turn: Turn) -> None:
    turn.workflow.outcome, turn.workflow.paused = WorkflowStatus.COMPLETED, False
    if turn.workflow.deadline:
        jobs.delete(turn.tx, turn.workflow.id, DEADLINE)


def end(turn: Turn, outcome: WorkflowStatus, failure: Failure | None = None) -> None:
    workflow = turn.workflow
    workflow.outcome, workflow.error, workflow.paused = outcome, failure or workflow.error, False
    turn.log(history.Event(outcome.value), {"error": msgspec.to_builtins(failure)} if failure else None)
    for job in jobs.live(turn.tx, workflow.id):
        jobs.delete(turn.tx, workflow.id, job.slot, spare_leased=True)
    workflow.cleanup = "draining"
    wind_down(turn)


def wind_down(turn: Turn) -> None:
    if turn.workflow.cleanup == "draining" and not jobs.live(turn.tx, turn.workflow.id, 1):
        turn.workflow.cleanup = None
