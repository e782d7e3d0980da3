"""How a workflow ends: it stops what has not started, waits for what has, and then cleans up."""

import msgspec

from ..definition.model import UnreadableDefinition
from ..errors import ConfigurationError, Failure
from ..store.tables import history, jobs
from ..store.tables.jobs import CALL, DEADLINE, Role
from ..store.tables.workflows import WorkflowStatus
from . import cleanup
from .steps import kind_of, owned
from .transition import Transition


def complete(transition: Transition) -> None:
    transition.workflow.outcome = WorkflowStatus.COMPLETED
    if transition.workflow.deadline:
        transition.delete_job(DEADLINE)
    unpause(transition)


def end(transition: Transition, outcome: WorkflowStatus, failure: Failure | None = None) -> None:
    """Fail or cancel. A cancel may follow a failure, whose cleanup then goes on."""
    workflow, definition = transition.workflow, transition.definition
    workflow.outcome, workflow.error = outcome, failure or workflow.error
    transition.log(history.Event(outcome.value), {"error": msgspec.to_builtins(failure)} if failure else None)
    if isinstance(definition, UnreadableDefinition):
        owned.cancel_unread(transition)
    elif transition.ended_for_good:
        kind_of(transition.step).stop(transition.step, transition)
    if workflow.cleanup == "running" or workflow.half_undone:
        return None
    workflow.cleanup_error = None  # A broken on_failure must not keep a cancel from undoing the steps.
    for job in jobs.live(transition.tx, workflow.id):
        if job.slot < CALL:
            transition.delete_job(job.slot)
        else:  # A handler that has started is waited for.
            jobs.delete_unless_leased(transition.tx, workflow.id, job.slot)
    unpause(transition)
    workflow.cleanup, workflow.hook_failed = "draining", False
    if not isinstance(definition, UnreadableDefinition):
        return wind_down(transition)
    # There may be steps to undo. As a failed cleanup this is seen, and a retry goes on with it.
    workflow.cleanup = "failed"
    workflow.cleanup_error = Failure(ConfigurationError.__name__, definition.problem)
    return transition.wake(Role.RETRY) if definition.newer else None


def wind_down(transition: Transition) -> None:
    """Go on to the cleanup, once the last of the work under way has ended."""
    if transition.workflow.cleanup != "draining" or jobs.live(transition.tx, transition.workflow.id, 1):
        return
    if not (transition.ended_for_good and kind_of(transition.step).busy(transition.step, transition)):
        cleanup.proceed(transition)


def unpause(transition: Transition) -> None:
    if transition.workflow.paused:
        transition.workflow.paused = False
        jobs.unpark(transition.tx, transition.workflow.id)


def resume_cleanup(transition: Transition) -> None:
    transition.workflow.cleanup, transition.workflow.cleanup_error = "draining", None
    transition.workflow.hook_failed = False
    if transition.ended_for_good:
        kind_of(transition.step).stop(transition.step, transition)
    wind_down(transition)
