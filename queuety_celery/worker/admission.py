"""Getting a claimed job past its handler's rate and concurrency limits."""

import math
import time
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from ..engine import calls, cleanup, control, limiter
from ..engine.cancels import PendingCancels
from ..engine.core import Engine
from ..engine.limiter import Limiter
from ..engine.outcomes import Withheld
from ..engine.transition import Transition, close
from ..errors import WorkflowNotFound
from ..store.db.database import FOR_EVER, Database
from ..store.db.faults import Conflict
from ..store.db.sql import SECOND
from ..store.db.transaction import Transaction
from ..store.tables import jobs, limits
from ..store.tables.jobs import Job, Role
from ..store.tables.limits import Kind, Limit
from .sets import Claim


class _Granted(NamedTuple):
    job: Job  # With a new token.
    start_number: int
    at: float


def admit(engine: Engine, claim: Claim) -> bool:
    """False if the job must not start, and has been put in line or given up."""
    database, options = engine.database, claim.options
    if not options.limited:  # It was when the job was put in line.
        database.transact(partial(limiter.lift, job=claim.job), patience=FOR_EVER)
        claim.job.reason = None
        return True
    assert claim.handler and claim.arguments
    limit = limiter.limit_of(claim.handler.name, options, claim.arguments)
    try:
        granted = database.transact(partial(_ask, engine, claim.job, limit), patience=FOR_EVER)
    except (Conflict, WorkflowNotFound):
        return False
    if not granted:
        return False
    claim.job = granted.job
    if limit.concurrency:
        claim.limit, claim.limit_until = limit.name, time.monotonic() + (options.timeout or math.inf)
    if limit.rate and (waited := time.monotonic() - granted.at) > limiter.slack(limit.window / SECOND) / 2:
        # The handler starts later than the window's slack allows for. Count its start from later on,
        # allowing for this commit to be as slow as the last.
        ticket = Kind.START, limit.name, granted.start_number
        database.transact(lambda tx: limits.renew(tx, *ticket, min(waited, 1)), patience=FOR_EVER)
    return True


def leave(database: Database, limit: str, token: int | None) -> None:
    database.transact(lambda tx: Limiter(tx, limit).leave(token or 0), patience=FOR_EVER)


def _ask(engine: Engine, job: Job, limit: Limit, tx: Transaction) -> _Granted | None:
    transition = Transition.lock(engine, tx, job.workflow_id)
    line = Limiter(tx, limit.name, limit)
    pending = PendingCancels(tx, [transition.workflow])  # The locks may have taken long since the claim.
    jobs.fence(tx, job)
    if job.role not in cleanup.ROLES and pending.covered():
        control.apply_command(transition, Role.CANCEL)
    if calls.is_stopped(transition.workflow, job, tx.now):
        calls.apply(transition, Withheld(job))
        close(tx, [transition])
        return None
    if job.reason == "limit" and not line.has_called(job):  # `limit_by` has changed since.
        limiter.lift(tx, job)
    job, at = replace(job), time.monotonic()
    start_number = line.admit(job, engine.settings.lease_seconds)
    return None if start_number is None else _Granted(job, start_number, at)
