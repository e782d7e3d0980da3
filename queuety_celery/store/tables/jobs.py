"""The jobs table: live work only.

A job is `timed` until a hint is on its way, then `hinted`, then `leased`; or `parked` by a pause, or
`held` by a limit.
Jobs are changed by primary key. A scan could wait for a neighbouring row that a caller's open transaction
has inserted.
"""

import secrets
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, Literal, NamedTuple

from ..db.sql import SECOND, Sql, micros
from ..db.transaction import Hint, Statement, Transaction

# A job's slot says what it is for. Items and branches count up from 0, and wake jobs, of which any
# number may be waiting, lie at random below these three.
CALL, TIMER, DEADLINE = -1, -2, -3

Reason = Literal["retry", "limit", "handler"]


class Role(StrEnum):
    # These run a handler, under a lease.
    STEP = "step"
    ITEM = "item"
    REDUCER = "reducer"
    COMPENSATION = "compensation"
    ON_CANCEL = "on_cancel"
    ON_FAILURE = "on_failure"
    # These run none. Each is one transaction, so it needs no lease.
    WAKE = "look"
    DEADLINE = "deadline"
    CANCEL = "cancel"
    CANCEL_ALL = "cancel_all"
    RETRY = "retry"


@dataclass(slots=True)
class Job:
    workflow_id: int
    slot: int
    visit: int
    position: int
    role: Role
    label: str
    queue: str  # Empty for wherever Celery routes it.
    priority: int
    subject: int | None = None  # The workflow that a wake job is about.
    attempts: int = 0
    passes: int = 0  # How often a worker has handed it back unstarted.
    retries: int = 0  # How many of its attempts ended in a retry that the handler itself asked for.
    token: int | None = None
    was_held: bool = False  # A limit has called it up, and keeps a place for it.
    has_progress: bool = False

    @property
    def index(self) -> int | None:
        return self.slot if self.slot >= 0 else None

    def hint(self, delay: float = 0.0) -> Hint:
        return Hint(self.workflow_id, self.slot, self.visit, self.queue, self.label, delay)


class Live(NamedTuple):
    slot: int
    role: str
    phase: str
    due_at: int
    reason: Reason | None
    progress: str | None


JOB = "workflow_id = :workflow_id AND slot = :slot"
HELD = JOB + " AND token = :token"
_FREE = "token = NULL, lease_until = NULL, resends = 0, hinted_at = {now}"

_INSERT = Sql(
    """
    INSERT INTO {jobs} (workflow_id, slot, visit, position, role, subject, label, queue, priority,
                        phase, due_at, hinted_at, attempts, token, lease_until)
    VALUES (:workflow_id, :slot, :visit, :position, :role, :subject, :label, :queue, :priority,
            :phase, COALESCE(:due_at, {now}), {now}, :attempts, :token, {now} + :lease)
""",
    merges=True,
)
_SUCCEED = (
    "UPDATE {jobs} SET visit = :visit, position = :position, role = :role, label = :label, "
    "priority = :priority, passes = 0, retries = 0, reason = NULL, progress = NULL, "
)
_SUCCEED_LEASED = Sql(_SUCCEED + "attempts = 1, lease_until = {now} + :lease WHERE " + HELD)
_SUCCEED_HINTED = Sql(
    _SUCCEED + "attempts = 0, queue = :queue, phase = 'hinted', due_at = {now}, " + _FREE + " WHERE " + HELD
)
_FINISH = Sql("DELETE FROM {jobs} WHERE " + HELD)
_FINISH_ALL = Sql(
    "DELETE FROM {jobs} WHERE workflow_id = :workflow_id AND slot IN [slots] AND token = :token"
)
_RELEASE = Sql(f"""
    UPDATE {{jobs}}
    SET visit = :visit, position = :position, label = :label,
        phase = :phase, due_at = COALESCE(:due_at, due_at), reason = :reason, attempts = :attempts,
        passes = :passes, retries = :retries, queue = :queue, priority = :priority, {_FREE}
    WHERE {HELD}
""")
_TRY_LOCK = Sql("SELECT 1 FROM {jobs} WHERE " + JOB + " {skip_locked}")
_RENEW = Sql("UPDATE {jobs} SET lease_until = {now} + :lease WHERE " + JOB + " AND token = :token")
_FENCE = Sql("UPDATE {jobs} SET progress = COALESCE(:progress, progress) WHERE " + HELD)
_STILL_WANTED = Sql(
    f"SELECT w.status FROM {{jobs}} j JOIN {{workflows}} w ON w.id = j.workflow_id WHERE {HELD}"
)
_DELETE = Sql("DELETE FROM {jobs} WHERE " + JOB)
_DELETE_UNLEASED = Sql(_DELETE.text + " AND token IS NULL")
_PARK = Sql("UPDATE {jobs} SET phase = 'parked' WHERE " + JOB)
_PARKED = Sql("""
    SELECT slot, visit, queue, label, due_at FROM {jobs}
    WHERE workflow_id = :workflow_id AND phase = 'parked'
""")
_UNPARK = Sql("UPDATE {jobs} SET phase = :phase, " + _FREE + " WHERE " + JOB)
_HAS_WAKE = Sql(f"SELECT 1 FROM {{jobs}} WHERE workflow_id = :workflow_id AND slot < {DEADLINE} LIMIT 1")
_CALL_UP = Sql(f"""
    UPDATE {{jobs}} SET phase = :phase, due_at = :due_at, {_FREE}
    WHERE {JOB} AND visit = :visit AND phase IN ('held', 'timed', 'hinted') AND reason = 'limit'
""")
_LIVE = Sql(f"""
    SELECT slot, role, phase, due_at, reason, progress FROM {{jobs}}
    WHERE workflow_id = :workflow_id AND slot >= {DEADLINE} ORDER BY slot LIMIT :limit
""")


def wake_slot() -> int:
    return DEADLINE - 1 - secrets.randbits(52)


def add(
    tx: Transaction, job: Job, *, at: int | None = None, since: int | None = None, lease: float = 0
) -> None:
    """Insert a job that falls due `at` some time, or has been due `since` one, or is due now."""
    delay = max(at - tx.now, 0) / SECOND if at else 0
    tx.run(
        _INSERT,
        **_identity(job),
        **_purpose(job),
        subject=job.subject,
        queue=job.queue.encode(),
        phase="leased" if job.token else "timed" if delay else "hinted",
        due_at=at or since,
        attempts=job.attempts,
        lease=micros(lease) if job.token else None,
    )
    if not job.token:
        tx.hints.append(job.hint(delay))


def differs_only_in_place(finished: Job, job: Job) -> bool:
    """Whether the row of a job that has finished would do as it is for the next."""
    same_purpose = finished.role is job.role is Role.STEP and finished.priority == job.priority
    used = finished.passes or finished.retries or finished.was_held or finished.has_progress
    return same_purpose and finished.token == job.token and finished.attempts == job.attempts and not used


def succeed(tx: Transaction, finished: Job, job: Job, lease: float) -> None:
    """Finish one job and add the next in a single fenced statement, by reusing the row."""
    if not job.token:
        tx.expect(_SUCCEED_HINTED, **_identity(finished), **_purpose(job), queue=job.queue.encode())
        tx.hints.append(job.hint())
    else:
        tx.expect(_SUCCEED_LEASED, **_identity(finished), **_purpose(job), lease=micros(lease))


def finish(tx: Transaction, job: Job, *others: Job) -> Statement:
    """`others` must be of the same workflow, under the same token."""
    if others:
        slots = [each.slot for each in (job, *others)]
        return tx.expect(_FINISH_ALL, len(slots), workflow_id=job.workflow_id, slots=slots, token=job.token)
    return tx.expect(_FINISH, **_identity(job))


def release(
    tx: Transaction,
    job: Job,
    *,
    delay: float = 0,
    reason: Reason | None = None,
    phase: Literal["parked", "held"] | None = None,
) -> None:
    """Give up a lease, and store `job` as it now stands."""
    tx.expect(
        _RELEASE,
        **_identity(job),
        phase=phase or ("timed" if delay else "hinted"),
        due_at=tx.now + micros(delay) if delay else None,
        reason=reason,
        attempts=job.attempts,
        passes=job.passes,
        retries=job.retries,
        queue=job.queue.encode(),
        **_purpose(job),
    )
    if not phase:
        tx.hints.append(job.hint(delay))


def renew(tx: Transaction, job: Job, lease: float) -> bool:
    """Skips a row that is locked, as by its own long boundary: that must not hold up other renewals."""
    if unlocked := bool(tx.rows(_TRY_LOCK, **_identity(job))):
        tx.run(_RENEW, **_identity(job), lease=micros(lease))
    return unlocked


def fence(tx: Transaction, job: Job, progress: str | None = None) -> None:
    """Make the rest of the transaction conditional on the lease."""
    job.has_progress |= progress is not None
    tx.expect(_FENCE, **_identity(job), progress=progress)


def holder_status(tx: Transaction, job: Job) -> str | None:
    """The status of the job's workflow, or None if the lease is gone."""
    row = tx.row(_STILL_WANTED, **_identity(job))
    return row[0] if row else None


def delete(tx: Transaction, workflow_id: int, slot: int, *, spare_leased: bool = False) -> None:
    tx.run(_DELETE_UNLEASED if spare_leased else _DELETE, workflow_id=workflow_id, slot=slot)


def call_up(tx: Transaction, job: Job, at: int) -> None:
    """Say when a job that waits for a limit is due."""
    delay = max(at - tx.now, 0) / SECOND
    tx.run(
        _CALL_UP,
        **_identity(job),
        visit=job.visit,
        phase="timed" if delay else "hinted",
        due_at=max(at, tx.now),
    )
    tx.hints.append(job.hint(delay))


def park(tx: Transaction, job: Job) -> None:
    tx.run(_PARK, workflow_id=job.workflow_id, slot=job.slot)


def unpark(tx: Transaction, workflow_id: int) -> None:
    for slot, visit, queue, label, due_at in tx.rows(_PARKED, workflow_id=workflow_id):
        delay = max(due_at - tx.now, 0) / SECOND
        tx.run(_UNPARK, workflow_id=workflow_id, slot=slot, phase="timed" if delay else "hinted")
        tx.hints.append(Hint(workflow_id, slot, visit, queue.decode(), label.decode(), delay))


def has_wake(tx: Transaction, workflow_id: int) -> bool:
    return bool(tx.rows(_HAS_WAKE, workflow_id=workflow_id))


def live(tx: Transaction, workflow_id: int, limit: int = 2**31) -> list[Live]:
    """A workflow's calls and timers."""
    return [Live(*row) for row in tx.rows(_LIVE, workflow_id=workflow_id, limit=limit)]


def _identity(job: Job) -> dict[str, Any]:
    return {"workflow_id": job.workflow_id, "slot": job.slot, "token": job.token}


def _purpose(job: Job) -> dict[str, Any]:
    label = job.label.encode()
    return {
        "visit": job.visit,
        "position": job.position,
        "role": job.role.value,
        "label": label,
        "priority": job.priority,
    }
