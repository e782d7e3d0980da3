"""What becomes of a job: which handler it runs, with what, and what its end does to the workflow."""

from dataclasses import replace
from typing import Any

import msgspec

from ..definition.model import Definition, HandlerRef
from ..store.db import sessions
from ..store.db.sql import micros
from ..store.db.transaction import Transaction
from ..store.tables import due_jobs, history, jobs
from ..store.tables.jobs import CALL, Job, Role
from ..store.tables.workflows import Workflow
from . import advance, cleanup, control, ending, limiter
from .outcomes import HandedBack, ItemsClaimed, JobEvent, Raised, Returned, Withheld, Woken
from .snapshot import Snapshot
from .steps import kind_of
from .transition import Transition


def handler_of(definition: Definition, job: Job) -> HandlerRef | None:
    """None for a job of the engine's own."""
    if job.slot < CALL:
        return None
    if job.role in cleanup.ROLES:
        return cleanup.handler_of(definition, job)
    step = definition.steps[job.position]
    return step.opening_call or step.handler_for(job.index)


def arguments(snapshot: Snapshot, of: list[Job], tx: Transaction) -> list[list[str]]:
    """The stored arguments of each of one step's jobs, or nothing if the step is over."""
    job = of[0]
    if job.role in cleanup.ROLES:
        found = cleanup.arguments(snapshot, job, tx)
    else:
        step = snapshot.definition.steps[job.position]
        found = kind_of(step).arguments(step, snapshot, of, tx)
    # If the job is still ours afterwards, what was read belongs to its step and to no later one.
    return found if found and jobs.holder_status(tx, job) else []


def is_stopped(workflow: Workflow, job: Job, now: int, *, cancel_pending: bool = False) -> bool:
    """Whether the job must not start. After an outage, it can overtake the deadline's own job."""
    stopped = workflow.paused or workflow.outcome or (workflow.deadline and workflow.deadline <= now)
    return bool(stopped or cancel_pending) and job.role not in cleanup.ROLES


def apply(transition: Transition, event: JobEvent) -> None:
    """Act on what a worker has to say of a job that it has leased."""
    job = event.job
    match event:
        case Returned():
            _ended(transition, event)
        case Raised():
            _raised(transition, event)
        case Woken():
            _wake(transition, job)
        case ItemsClaimed():
            kind_of(transition.step).claimed(transition.step, transition, event)
        case Withheld():
            limiter.step_aside(transition.tx, job)
            advance.check_deadline(transition)
            _release(transition, replace(job, attempts=job.attempts - 1, reason=None), 0)
        case HandedBack():
            _release(transition, replace(job, attempts=job.attempts - 1), event.delay)
            if event.postponed:
                _log(transition.tx, job, history.Event.POSTPONED, {"retry_in": event.delay})


def take_back(tx: Transaction, job: Job, dead_owner: int | None) -> bool:
    """Free a job whose worker has died or gone silent, unless it was renewed or finished since."""
    if not due_jobs.still_abandoned(tx, job, dead_owner, lock=False):
        return False
    # Before the lock, because a worker that froze in its handler's transaction may hold the job's row.
    sessions.kill(tx, job)
    if not due_jobs.still_abandoned(tx, job, dead_owner, lock=True):
        return False
    # Nobody can tell which job of a set was to blame. So none pays, and each runs alone from now on.
    jobs.schedule(tx, replace(job, attempts=job.attempts - job.shared, alone=job.alone or job.shared))
    if job.slot >= CALL:
        tx.commit_marker = job.key
        _log(tx, job, history.Event.LEASE_LOST, {"shared": True} if job.shared else {})
    return True


def _raised(transition: Transition, event: Raised) -> None:
    job, failure = event.job, msgspec.structs.replace(event.failure, attempts=event.job.attempts)
    details = {"error": msgspec.to_builtins(failure), "seconds": round(event.seconds, 6)}
    _log(transition.tx, job, history.Event.ATTEMPT_FAILED, details | {"retry_in": event.retry_in})
    if event.retry_in is not None:
        return _release(transition, replace(job, reason="retry"), event.retry_in)
    if not event.reported:
        transition.report(failure, job)
    return _ended(transition, replace(event, failure=failure))


def _ended(transition: Transition, event: Returned | Raised) -> None:
    for each in (event, *event.earlier) if isinstance(event, Returned) else (event,):
        transition.delete_job(each.job.slot)
    if event.job.role in cleanup.ROLES:
        cleanup.record(transition, event)
        ending.wind_down(transition)
    else:
        advance.deliver(transition, event)


def _wake(transition: Transition, job: Job) -> None:
    workflow = transition.workflow
    if workflow.paused and job.role is Role.WAKE:
        return jobs.put(transition.tx, replace(job), "parked")
    transition.delete_job(job.slot)
    if job.role in control.ROLES:
        return control.apply_command(transition, job.role)
    advance.check_deadline(transition)  # A wake job may overtake the deadline's own, and start children.
    if job.role is not Role.WAKE:  # A deadline needs no more, and a report has been made by its worker.
        return None
    if workflow.entered and (not workflow.outcome or kind_of(transition.step).outlasts_its_workflow):
        advance.deliver(transition, Woken(job))
    elif not workflow.outcome:
        advance.enter(transition)
    return None


def _release(transition: Transition, job: Job, delay: float) -> None:
    tx, workflow = transition.tx, transition.workflow
    if delay:
        job.due_at = tx.now + micros(delay)
    if job.slot < CALL:  # The engine's own jobs see for themselves what has become of their workflow.
        jobs.schedule(tx, job)
    elif workflow.outcome and job.role not in cleanup.ROLES:
        transition.delete_job(job.slot)
        ending.wind_down(transition)
    elif workflow.paused:
        jobs.put(tx, job, "parked")
    else:
        jobs.schedule(tx, job)


def _log(tx: Transaction, job: Job, event: history.Event, details: dict[str, Any]) -> None:
    details = {"role": str(job.role), "index": job.index, "attempt": job.attempts} | details
    history.append(tx, job.workflow_id, event, job.position, job.step_seq, details)
