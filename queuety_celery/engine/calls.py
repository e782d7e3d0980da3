"""What becomes of a job: which handler it runs, with what, and what its end does to the workflow."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import msgspec

from ..codec import Json
from ..definition.model import Definition, HandlerRef
from ..errors import Failure
from ..store.db.transaction import Hint, Transaction
from ..store.tables import claiming, due_jobs, history, jobs, workflows
from ..store.tables.jobs import Job, Reason, Role
from . import advance, cleanup, control, ending
from .core import Engine
from .outcomes import Raised, Returned, Woken
from .steps import kind_of
from .transition import Snapshot, Transition, label_of


def handler_of(definition: Definition, job: Job) -> HandlerRef:
    if job.role in cleanup.ROLES:
        ref = cleanup.handler_of(definition, job)
    else:
        ref = definition.steps[job.position].handler_for(job.index)
    assert ref, "a job is only ever made for a handler"
    return ref


def arguments(snapshot: Snapshot, taken: Sequence[Job], tx: Transaction) -> list[list[str]] | None:
    """The stored arguments of each of one step's jobs, or None if the step is over."""
    job = taken[0]
    if job.role in cleanup.ROLES:
        found = cleanup.arguments(snapshot, job, tx)
    else:
        step = snapshot.definition.steps[job.position]
        found = kind_of(step).arguments(step, snapshot, taken, tx)
    # If the job is still ours afterwards, what was read belongs to its step and to no later one.
    return found if found and jobs.holder_status(tx, job) else None


def accept(engine: Engine, definition: Definition, job: Job, value: Any) -> tuple[Json, str | None]:
    if job.role in cleanup.ROLES:
        return None, None
    step = definition.steps[job.position]
    return kind_of(step).accept(step, job, value, engine.settings.max_state_bytes)


def may_start(snapshot: Snapshot, job: Job, now: Callable[[], int]) -> bool:
    workflow = snapshot.workflow
    if job.role in cleanup.ROLES:
        return True
    # After an outage, a job can reach a worker before the deadline's own job does.
    return not (workflow.paused or workflow.outcome or (workflow.deadline and workflow.deadline <= now()))


def withhold(transition: Transition, job: Job) -> None:
    """Give up a claim on a job that may not start."""
    advance.check_deadline(transition)
    hand_back(transition, job)


def in_window(definition: Definition, job: Job) -> bool:
    return job.role is Role.ITEM and kind_of(definition.steps[job.position]).has_window


def claimed(transition: Transition, job: Job, quick: bool) -> None:
    jobs.fence(transition.tx, job)
    transition.tx.flush()
    kind_of(transition.step).claimed(transition.step, transition, job, quick)


def hand_back(transition: Transition, job: Job, *, delay: float = 0, reason: Reason | None = None) -> None:
    """Give up a claim without spending its attempt."""
    _release(transition, replace(job, attempts=job.attempts - 1), delay, reason)


def postpone(transition: Transition, job: Job, delay: float) -> None:
    hand_back(transition, job, delay=delay, reason="retry")
    _log(transition.tx, job, history.Event.POSTPONED, {"retry_in": delay})


def returned(transition: Transition, event: Returned) -> None:
    _ended(transition, event)


def raised(
    transition: Transition, job: Job, failure: Failure, seconds: float, retry_in: float | None
) -> None:
    """Record a failed attempt. `retry_in` is None if it was the last."""
    failure = msgspec.structs.replace(failure, attempts=job.attempts)
    details = {"error": msgspec.to_builtins(failure), "seconds": round(seconds, 6), "retry_in": retry_in}
    _log(transition.tx, job, history.Event.ATTEMPT_FAILED, details)
    if retry_in is None:
        _ended(transition, Raised(job, failure))
    else:
        _release(transition, job, retry_in, "retry")


def take_back(engine: Engine, tx: Transaction, lease: due_jobs.Expired) -> Job | None:
    """Free the job of a worker that has gone silent. Its attempt stays spent."""
    if not (due_jobs.seize(tx, lease) and (found := claiming.leased(tx, lease.hint, lease.token))):
        return None
    job, workflow = found.job, found.loaded.workflow
    if job.role is Role.STEP:
        # A burst leaves the job's row as it was at its first step, and checks only the workflow's revision.
        workflows.outdate_snapshots(tx, workflow.id)
        job.visit, job.position = workflow.visit, workflow.position
        job.label = label_of(engine.definitions.of(tx, workflow), job.role, job.position)
    jobs.release(tx, job)
    _log(tx, job, history.Event.LEASE_LOST, {})
    return job


def wake(transition: Transition, hint: Hint) -> Job | None:
    """Run a job that has no handler, if it is still there and due."""
    if not (job := claiming.due_wake(transition.tx, hint)):
        return None
    workflow = transition.workflow
    if workflow.paused and job.role is Role.WAKE:
        jobs.park(transition.tx, job)
        return job
    jobs.delete(transition.tx, job.workflow_id, job.slot)
    if job.role is Role.DEADLINE:
        advance.check_deadline(transition)
    elif job.role is not Role.WAKE:
        control.apply_command(transition, job.role)
    elif workflow.entered and (not workflow.outcome or kind_of(transition.step).outlasts_its_workflow):
        advance.deliver(transition, Woken(job))
    elif not workflow.outcome:
        advance.enter(transition)
    return job


def _ended(transition: Transition, event: Returned | Raised) -> None:
    transition.finish(
        event.job, *(each.job for each in (event.earlier if isinstance(event, Returned) else ()))
    )
    if event.job.role in cleanup.ROLES:
        cleanup.record(transition, event)
        ending.wind_down(transition)
    else:
        advance.deliver(transition, event)


def _release(transition: Transition, job: Job, delay: float, reason: Reason | None) -> None:
    if transition.workflow.outcome and job.role not in cleanup.ROLES:
        transition.finish(job)
        ending.wind_down(transition)
    else:
        jobs.release(
            transition.tx,
            job,
            delay=delay,
            reason=reason,
            phase="parked" if transition.workflow.paused else None,
        )


def _log(tx: Transaction, job: Job, event: history.Event, details: dict[str, Any]) -> None:
    details = {"role": job.role.value, "index": job.index, "attempt": job.attempts} | details
    history.append(tx, job.workflow_id, event, job.position, job.visit, details)
