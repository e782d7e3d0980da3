"""How a workflow ends: it stops what has not started, waits for what has, and then cleans up."""

import msgspec

from ..errors import Failure
from ..store import history, jobs
from ..store.jobs import DEADLINE
from ..store.workflows import WorkflowStatus
from . import cleanup
from .steps import kind_of
from .turn import Turn


def complete(turn: Turn) -> None:
    turn.workflow.outcome = WorkflowStatus.COMPLETED
    if turn.workflow.deadline:
        jobs.delete(turn.tx, turn.workflow.id, DEADLINE)
    unpause(turn)


def end(turn: Turn, outcome: WorkflowStatus, failure: Failure | None = None) -> None:
    """Fail or cancel. A cancel may follow a failure, whose cleanup then goes on."""
    workflow = turn.workflow
    workflow.outcome, workflow.error = outcome, failure or workflow.error
    turn.log(history.Event(outcome.value), {"error": msgspec.to_builtins(failure)} if failure else None)
    if _for_good(turn):
        kind_of(turn.step).stop(turn.step, turn)
    if workflow.cleanup == "running" or (workflow.cleanup == "failed" and workflow.compensations_left):
        return
    workflow.cleanup_error = None  # A broken on_failure must not keep a cancel from undoing the steps.
    for job in jobs.live(turn.tx, workflow.id):
        jobs.delete(turn.tx, workflow.id, job.slot, spare_leased=True)
    unpause(turn)
    workflow.cleanup = "draining"
    wind_down(turn)


def wind_down(turn: Turn) -> None:
    """Go on to the cleanup, once the last of the work under way has ended."""
    if turn.workflow.cleanup != "draining" or jobs.live(turn.tx, turn.workflow.id, 1):
        return
    if not (_for_good(turn) and kind_of(turn.step).busy(turn.step, turn)):
        cleanup.proceed(turn)


def unpause(turn: Turn) -> None:
    if turn.workflow.paused:
        turn.workflow.paused = False
        jobs.unpark(turn.tx, turn.workflow.id)


def _for_good(turn: Turn) -> bool:
    """Whether a step is open that no retry will go on with."""
    workflow = turn.workflow
    cancelled = workflow.outcome is WorkflowStatus.CANCELLED
    return workflow.entered and (cancelled or cleanup.compensates(workflow, turn.definition))
