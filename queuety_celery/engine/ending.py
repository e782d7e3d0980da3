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
    if turn.ended_for_good:
        kind_of(turn.step).stop(turn.step, turn)
    if workflow.cleanup == "running" or workflow.half_undone:
        return
    workflow.cleanup_error = None  # A broken on_failure must not keep a cancel from undoing the steps.
    for job in jobs.live(turn.tx, workflow.id):
        jobs.delete(turn.tx, workflow.id, job.slot, spare_leased=True)
    unpause(turn)
    workflow.cleanup, workflow.hook_failed = "draining", False
    wind_down(turn)


def wind_down(turn: Turn) -> None:
    """Go on to the cleanup, once the last of the work under way has ended."""
    if turn.workflow.cleanup != "draining" or jobs.live(turn.tx, turn.workflow.id, 1):
        return
    if not (turn.ended_for_good and kind_of(turn.step).busy(turn.step, turn)):
        cleanup.proceed(turn)


def unpause(turn: Turn) -> None:
    if turn.workflow.paused:
        turn.workflow.paused = False
        jobs.unpark(turn.tx, turn.workflow.id)


def resume_cleanup(turn: Turn) -> None:
    turn.workflow.cleanup, turn.workflow.cleanup_error = "draining", None
    turn.workflow.hook_failed = False
    if turn.ended_for_good:
        kind_of(turn.step).stop(turn.step, turn)
    wind_down(turn)
