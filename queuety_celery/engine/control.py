"""What a pause, a resume, a retry and a cancel do to a workflow."""

from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from ..definition.model import Definition, UnreadableDefinition
from ..errors import InvalidTransition
from ..store.db.sql import micros
from ..store.tables import history, jobs, workflows
from ..store.tables.jobs import DEADLINE, Role
from ..store.tables.workflows import Workflow, WorkflowStatus
from . import advance, cleanup, ending
from .transition import Transition

ROLES = (*jobs.CANCELS, Role.RETRY)  # The jobs by which a parent steers a child.
_ACTIVE = (WorkflowStatus.RUNNING, WorkflowStatus.WAITING_FOR_SIGNAL, WorkflowStatus.WAITING_FOR_WORKFLOWS)


class Command(NamedTuple):
    verb: str
    allowed_from: tuple[WorkflowStatus, ...]
    leads_to: WorkflowStatus
    carry_out: Callable[[Transition], None]

    def applies_to(self, status: WorkflowStatus, cleanup: str | None) -> bool:
        return status in self.allowed_from or (self is RETRY and cleanup == "failed")


def _pause(transition: Transition) -> None:
    # Whoever takes up one of its jobs from now on sees this, and parks the job.
    transition.workflow.paused = True
    transition.log(history.Event.PAUSED)


def _resume(transition: Transition) -> None:
    ending.unpause(transition)
    transition.log(history.Event.RESUMED)


def _cancel(transition: Transition) -> None:
    ending.end(transition, WorkflowStatus.CANCELLED)


def _retry(transition: Transition) -> None:
    workflow = transition.workflow
    if why := why_not_retry(workflow, transition.definition):
        raise InvalidTransition(f"Workflow {workflow.id} is failed and {why}")
    workflow.retries += 1
    transition.log(history.Event.RETRIED)
    if workflow.cleanup == "failed":
        return ending.resume_cleanup(transition)
    workflow.outcome = workflow.error = workflow.cleanup = workflow.hook_ran_for = None
    workflow.idle_steps = 0
    transition.still_running = frozenset(job.slot for job in jobs.live(transition.tx, workflow.id))
    if allowance := transition.definition.budget.must_complete_within:
        workflow.deadline = transition.tx.now + micros(allowance)
        transition.wake(Role.DEADLINE, DEADLINE, at=workflow.deadline)
    return advance.enter(transition)


def why_not_retry(workflow: Workflow, definition: Definition) -> str | None:
    """What stands against a retry that its status allows."""
    if workflow.cleanup == "failed":
        return None
    if workflow.compensations_left is not None:
        return "its steps are compensated, so it cannot be retried. Dispatch a new one."
    if workflow.unrepeatable:
        return (
            "has a cancelled child with work that no compensation undoes, which a retry would repeat. "
            "See what its children have done, and dispatch the rest as a new workflow."
        )
    if workflow.cleanup in ("draining", "running") and cleanup.applies(workflow, definition):
        return "its cleanup is still running. Retry it when that is done."
    return None


PAUSE = Command("paused", _ACTIVE, WorkflowStatus.PAUSED, _pause)
RESUME = Command("resumed", (WorkflowStatus.PAUSED,), WorkflowStatus.RUNNING, _resume)
RETRY = Command("retried", (WorkflowStatus.FAILED,), WorkflowStatus.RUNNING, _retry)
CANCEL = Command(
    "cancelled", (*_ACTIVE, WorkflowStatus.PAUSED, WorkflowStatus.FAILED), WorkflowStatus.CANCELLED, _cancel
)


def apply_command(transition: Transition, role: Role) -> None:
    """Do what a parent has asked for, if that still makes sense."""
    workflow, command = transition.workflow, RETRY if role is Role.RETRY else CANCEL
    unwanted = role is Role.DROP and _came_late(transition)
    if unwanted or command.applies_to(workflow.status, workflow.cleanup):
        with suppress(InvalidTransition):
            command.carry_out(transition)
    if role is Role.CANCEL_ALL:
        cancel_children(transition)


def _came_late(transition: Transition) -> bool:
    """Whether a dropped child has completed with steps to undo. Its parent never hears of that result."""
    definition = transition.definition
    return transition.workflow.outcome is WorkflowStatus.COMPLETED and (
        isinstance(definition, UnreadableDefinition) or any(step.compensation for step in definition.steps)
    )


def cancel_children(transition: Transition) -> None:
    for child_id in workflows.children(transition.tx, transition.workflow.id):
        transition.send_command(child_id, Role.CANCEL_ALL)
