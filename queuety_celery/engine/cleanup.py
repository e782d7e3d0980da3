"""Compensations and hooks: durable jobs, one at a time, newest first.

The plan is kept as parts. The shared part is the state for the next compensation, and each other part
says how to get from there to the state for the one before it. So no state is stored twice.
"""

from collections.abc import Iterator

import msgspec

from .. import codec
from ..codec import Json
from ..definition.model import Definition, HandlerRef
from ..errors import Failure, UnstorableValue
from ..store.db.transaction import Transaction
from ..store.tables import history, parts
from ..store.tables.jobs import Job, Role
from ..store.tables.parts import SHARED
from ..store.tables.workflows import Workflow, WorkflowStatus
from . import replay
from .outcomes import Raised, Returned
from .snapshot import Snapshot
from .steps import kind_of
from .transition import Transition

ROLES = (Role.COMPENSATION, Role.ON_CANCEL, Role.ON_FAILURE)


def compensates(workflow: Workflow, definition: Definition) -> bool:
    wanted = workflow.outcome is WorkflowStatus.CANCELLED or definition.compensate_on_failure
    return wanted and definition.has_compensations


def applies(workflow: Workflow, definition: Definition) -> bool:
    """Whether this ended workflow has any cleanup at all."""
    return bool(compensates(workflow, definition) or _hook(workflow, definition)[0] or workflow.hook_ran_for)


def proceed(transition: Transition) -> None:
    """Nothing of the workflow is running: add the next job of the cleanup, if there is one."""
    workflow = transition.workflow
    if workflow.compensations_left is None and compensates(workflow, transition.definition):
        try:
            _plan(transition)
        except UnstorableValue as error:  # The part-done outcome of a for_each with a reducer has no cap.
            workflow.cleanup, workflow.cleanup_error = "failed", Failure.of(error)
            transition.report(workflow.cleanup_error)
            return
    if workflow.entered and (workflow.compensations_left or workflow.outcome is WorkflowStatus.CANCELLED):
        workflow.entered = False
        if not workflow.compensations_left:  # Otherwise the plan has taken the place of its rows.
            kind_of(transition.step).leave(transition.step, transition)
    hook, role = _hook(workflow, transition.definition)
    workflow.cleanup = "running"
    if workflow.compensations_left:
        slot = workflow.compensations_left - 1
        step_seq, position, *_ = codec.loads(parts.inputs(transition.tx, workflow.id, [slot])[slot])
        ref = transition.definition.steps[position].compensation
        assert ref
        transition.call(ref, Role.COMPENSATION, place=(step_seq, position))
    elif hook and workflow.hook_ran_for is not workflow.outcome:
        transition.call(hook, role)
    else:
        workflow.cleanup = "done" if applies(workflow, transition.definition) else None


def record(transition: Transition, event: Returned | Raised) -> None:
    """One job of the cleanup has ended."""
    workflow, job = transition.workflow, event.job
    if isinstance(event, Raised):
        step = (
            transition.definition.step_name(job.position) if job.role is Role.COMPENSATION else job.role.value
        )
        workflow.cleanup, workflow.cleanup_error = "failed", msgspec.structs.replace(event.failure, step=step)
        workflow.hook_failed, happened = job.role is not Role.COMPENSATION, history.Event.CLEANUP_FAILED
    elif job.role is Role.COMPENSATION:
        _step_back(transition)
        workflow.cleanup, happened = "draining", history.Event.COMPENSATED
    else:
        workflow.hook_ran_for = (
            WorkflowStatus.CANCELLED if job.role is Role.ON_CANCEL else WorkflowStatus.FAILED
        )
        workflow.cleanup, happened = "draining", history.Event.HOOK_COMPLETED
    details = {"role": job.role.value} | (event.details if isinstance(event, Returned) else {})
    history.append(transition.tx, workflow.id, happened, job.position, job.step_seq, details)


def handler_of(definition: Definition, job: Job) -> HandlerRef | None:
    if job.role is Role.COMPENSATION:
        return definition.steps[job.position].compensation
    return definition.on_cancel if job.role is Role.ON_CANCEL else definition.on_failure


def arguments(snapshot: Snapshot, job: Job, tx: Transaction) -> list[list[str]]:
    if job.role is Role.COMPENSATION:
        return [[text] for text in parts.inputs(tx, job.workflow_id, [SHARED]).values()]
    return [[snapshot.read_state(tx)]]


def _hook(workflow: Workflow, definition: Definition) -> tuple[HandlerRef | None, Role]:
    if workflow.outcome is WorkflowStatus.CANCELLED:
        return definition.on_cancel, Role.ON_CANCEL
    return definition.on_failure, Role.ON_FAILURE


def _passes(transition: Transition) -> Iterator[tuple[int | None, int | None, dict[str, Json]]]:
    """The `step_seq`, position and state of each pass that has something to undo, oldest first."""
    workflow, steps = transition.workflow, transition.definition.steps
    for entry, state in replay.states(transition.tx, workflow.id):
        if steps[entry.position or 0].compensation:
            yield entry.step_seq, entry.position, state
    if workflow.entered and transition.step.compensation:
        part_done = kind_of(transition.step).abandon(transition.step, transition)
        if part_done is not None:
            yield workflow.step_seq, workflow.position, transition.state | part_done


def _plan(transition: Transition) -> None:
    plan: list[str] = []
    earlier: dict[str, Json] = {}
    for step_seq, position, state in _passes(transition):
        restore = {
            key: value for key, value in earlier.items() if key not in state or state[key] is not value
        }
        plan.append(codec.dumps([step_seq, position, restore, [key for key in state if key not in earlier]]))
        earlier = state
    if not plan:
        return
    newest = codec.dumps(earlier)
    transition.engine.database.check_fits(max(map(len, [newest, *plan])))
    if transition.workflow.entered:
        kind_of(transition.step).leave(transition.step, transition)
    parts.add(transition.tx, transition.workflow.id, [(SHARED, newest), *enumerate(plan)])
    transition.workflow.compensations_left = len(plan)


def _step_back(transition: Transition) -> None:
    workflow = transition.workflow
    slot = workflow.compensations_left = (workflow.compensations_left or 1) - 1
    if not slot:
        parts.clear(transition.tx, workflow.id)
        return
    inputs = parts.inputs(transition.tx, workflow.id, [SHARED, slot])
    *_, restore, added = codec.loads(inputs[slot])
    state = codec.loads(inputs[SHARED]) | restore
    for key in added:
        del state[key]
    parts.set_input(transition.tx, workflow.id, SHARED, codec.dumps(state))
