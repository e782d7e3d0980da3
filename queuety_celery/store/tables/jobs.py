"""The jobs table: live work only.

A job is `timed` until a hint of its own is on its way, then `hinted`, then `leased`; or `parked` by a pause,
or `limited` by a limit. A `timed` job that is already due relies on a backlog hint.

Jobs are changed by primary key. A scan could wait for a neighbouring row that a caller's open transaction
has inserted.
"""

import secrets
from collections.abc import Collection
from dataclasses import dataclass
from enum import StrEnum
from typing import Literal, NamedTuple

import msgspec

from ... import codec
from ...errors import Failure
from ...processes import PerProcess
from ..db.faults import Conflict
from ..db.sql import SECOND, Rows, Sql, micros
from ..db.transaction import BacklogHint, Hint, Row, Statement, Transaction

# A job's slot says what it is for. Items and branches count up from 0, and wake jobs, of which any
# number may be waiting, lie at random below these three. Cancels lie below all, to be found by their key.
CALL, TIMER, DEADLINE = -1, -2, -3
_WAKE_SLOTS = 2**52
_LOWEST_WAKE = DEADLINE - _WAKE_SLOTS

Key = tuple[int, int]
Phase = Literal["timed", "hinted", "leased", "parked", "limited"]
Reason = Literal["retry", "limit", "handler"]

# Marks this process's leases, so that its parent can free them if it dies.
lease_owner = PerProcess(lambda: secrets.randbits(63))


class Role(StrEnum):
    # These run a handler.
    STEP = "step"
    ITEM = "item"
    REDUCER = "reducer"
    COMPENSATION = "compensation"
    ON_CANCEL = "on_cancel"
    ON_FAILURE = "on_failure"
    # These are the engine's own.
    WAKE = "wake"
    DEADLINE = "deadline"
    CANCEL = "cancel"
    CANCEL_ALL = "cancel_all"
    DROP = "drop"  # Cancels a child whose result is not needed, and undoes one that has completed since.
    RETRY = "retry"
    REPORT = "report"  # Shows the host app a final failure that no traced attempt raised.


CANCELS = (Role.CANCEL, Role.CANCEL_ALL, Role.DROP)


@dataclass(slots=True)
class Job:
    workflow_id: int
    slot: int
    step_seq: int
    position: int
    role: Role
    label: str
    queue: str  # Empty for wherever Celery routes it.
    priority: int
    subject: int | None = None  # The workflow that a wake job is about.
    due_at: int = 0
    reason: Reason | None = None  # Why it waits. A job that a limit has called up keeps "limit".
    token: int | None = None
    attempts: int = 0
    retries: int = 0  # How many of its attempts ended in a retry that the handler itself asked for.
    reruns: int = 0  # How often a database fault has taken its handler's writes.
    bounces: int = 0  # How often it has reached a worker that cannot run it.
    overtaken: int = 0  # How often it has given way to a higher priority.
    resends: int = 0  # How often its hint was lost.
    rerouted: bool = False  # A worker that knows its handler has chosen its queue.
    shared: bool = False  # It is leased together with other jobs.
    alone: bool = False  # A set that it was in has died, so it joins no other.

    @property
    def key(self) -> Key:
        return self.workflow_id, self.slot

    @property
    def index(self) -> int | None:
        return self.slot if self.slot >= 0 else None


class Live(NamedTuple):
    slot: int
    role: str
    phase: Phase
    due_at: int
    reason: Reason | None
    progress: str | None


JOB = "workflow_id = :workflow_id AND slot = :slot"
# Each column of a result costs the driver more than a number in a JSON array does.
COLUMNS = """
    JSON_ARRAY(workflow_id, slot, step_seq, position, role, priority, subject, due_at, reason, token,
               attempts, retries, reruns, bounces, overtaken, resends, rerouted, shared, alone), label, queue
"""
_ROLES = {role.value: role for role in Role}
_CHANGING = """
    step_seq position role label queue priority subject due_at reason token attempts retries reruns bounces
    overtaken resends rerouted shared alone phase hinted_at lease_until lease_owner
"""
_PUT = Rows(
    "jobs",
    "workflow_id slot" + _CHANGING,
    update=_CHANGING,
    # A job takes over the row of the one before it in its slot, but not that one's progress.
    first="progress = CASE WHEN step_seq = NEW(step_seq) AND role = NEW(role) THEN progress END",
    delete=Sql("{delete_jobs_in} [job_rows] {joined_by_key}"),
)
_TOKENS = Sql("SELECT workflow_id, slot, token FROM {jobs} {by_key} WHERE [job_keys]")
_LOCK_TOKENS = {True: Sql(_TOKENS.text + " {for_update}"), False: Sql(_TOKENS.text + " {skip_locked}")}
_RENEW = Sql("UPDATE {jobs} {by_key} SET lease_until = {now} + :lease WHERE [job_keys]")
_UNSHARE = Sql(f"UPDATE {{jobs}} SET shared = 0 WHERE {JOB} AND token = :token")
_SET_PROGRESS = Sql("UPDATE {jobs} SET progress = :progress WHERE " + JOB)
_SET_FAILURE = Sql("UPDATE {jobs} SET failure = :failure WHERE " + JOB)
_FAILURE = Sql("SELECT failure FROM {jobs} WHERE " + JOB)
_HOLDER_STATUS = Sql(
    f"SELECT w.status FROM {{jobs}} JOIN {{workflows}} w ON w.id = workflow_id WHERE {JOB} AND token = :token"
)
_DELETE_UNLEASED = Sql(f"DELETE FROM {{jobs}} WHERE {JOB} AND token IS NULL")
_PARKED = Sql(f"SELECT {COLUMNS} FROM {{jobs}} WHERE workflow_id = :workflow_id AND phase = 'parked'")
_HAS_WAKE = Sql(f"SELECT 1 FROM {{jobs}} WHERE workflow_id = :workflow_id AND slot < {DEADLINE} LIMIT 1")
_CANCELS = Sql(
    f"SELECT workflow_id, role FROM {{jobs}} {{by_key}} WHERE workflow_id IN [ids] AND slot < {_LOWEST_WAKE}"
)
_CALL_UP = Sql(f"""
    UPDATE {{jobs}} SET phase = :phase, due_at = :due_at, resends = 0, hinted_at = {{now}}
    WHERE {JOB} AND step_seq = :step_seq AND phase IN ('limited', 'timed', 'hinted') AND reason = 'limit'
""")
_LIVE = Sql(f"""
    SELECT slot, role, phase, due_at, reason, progress FROM {{jobs}}
    WHERE workflow_id = :workflow_id AND slot >= {DEADLINE} ORDER BY slot LIMIT :limit
""")


def decode(row: Row) -> Job:
    """A role that only a newer release knows stays a plain string."""
    workflow_id, slot, step_seq, position, role, *rest = codec.loads(row[0])
    label, queue = row[1].decode(errors="replace"), row[2].decode(errors="replace")
    return Job(workflow_id, slot, step_seq, position, _ROLES.get(role, role), label, queue, *rest)


def wake_slot(role: Role = Role.WAKE) -> int:
    return (_LOWEST_WAKE if role in CANCELS else DEADLINE) - 1 - secrets.randbelow(_WAKE_SLOTS)


def put(tx: Transaction, job: Job, phase: Phase, lease: float = 0) -> None:
    """Store a job as it now stands. It must be new, or locked by this transaction."""
    leased, now = phase == "leased", tx.now
    job.token, job.shared = (tx.id, job.shared) if leased else (None, False)
    key = job.workflow_id, job.slot
    row = (
        *(*key, job.step_seq, job.position, str(job.role), job.label.encode(), job.queue.encode()),
        *(job.priority, job.subject, job.due_at, job.reason, job.token, job.attempts, job.retries),
        *(job.reruns, job.bounces, job.overtaken, job.resends, +job.rerouted, +job.shared, +job.alone, phase),
        max(now, job.due_at) if phase == "hinted" else None,
        *((now + round(lease * SECOND), lease_owner.get()) if leased else (None, None)),
    )
    tx.put(_PUT, row, key=key, size=len(job.label) + len(job.queue))
    if leased and not tx.commit_marker:
        tx.commit_marker = key


def schedule(tx: Transaction, job: Job, *, at: int = 0) -> None:
    """Store a job that waits for a worker, and see that one hears of it. `at` may lie in the past."""
    job.due_at, job.resends = at or job.due_at or tx.now, 0
    if job.due_at > tx.now:
        put(tx, job, "timed")
        tx.hints.append(hint_for(tx, job))
        return
    earlier = tx.due_by_queue.get(job.queue, 0)
    tx.due_by_queue[job.queue] = earlier + 1
    put(tx, job, "hinted" if earlier < tx.own_hints else "timed")
    if earlier < tx.own_hints:
        tx.hints.append(hint_for(tx, job))
    elif earlier == tx.own_hints:
        tx.hints.append(BacklogHint(job.queue, tx.now))


def send_own_hint(tx: Transaction, job: Job) -> None:
    put(tx, job, "hinted")
    tx.hints.append(hint_for(tx, job))


def hint_for(tx: Transaction, job: Job) -> Hint:
    delay = max(job.due_at - tx.now, 0) / SECOND
    return Hint(job.workflow_id, job.slot, job.step_seq, job.queue, job.label, delay)


def delete(tx: Transaction, workflow_id: int, slot: int) -> None:
    tx.put(_PUT, None, key=(workflow_id, slot))


def delete_unless_leased(tx: Transaction, workflow_id: int, slot: int) -> None:
    tx.run(_DELETE_UNLEASED, workflow_id=workflow_id, slot=slot)


def lock_tokens(tx: Transaction, keys: Collection[Key]) -> Statement:
    """The fence: a worker writes for a job only if this finds the row (workflow_id, slot, its token)."""
    return tx.run(_LOCK_TOKENS[tx.waits], job_keys=keys)


def tokens(tx: Transaction, keys: Collection[Key]) -> set[Row]:
    """The same rows without a lock, to tell a job that was skipped from one that was lost."""
    return set(tx.rows(_TOKENS, job_keys=keys))


def fence(tx: Transaction, job: Job) -> None:
    found = lock_tokens(tx, [job.key])
    tx.flush()
    if (*job.key, job.token) not in found.rows:
        raise Conflict


def renew(tx: Transaction, leases: Collection[Row], seconds: float) -> set[Key]:
    """Skips a row that is locked, as by its own long boundary: that must not hold up other renewals."""
    tx.waits = False
    found = lock_tokens(tx, [lease[:2] for lease in leases])
    tx.flush()
    if kept := {(workflow_id, slot) for workflow_id, slot, _ in set(found.rows).intersection(leases)}:
        tx.run(_RENEW, job_keys=kept, lease=micros(seconds))
    return kept


def unshare(tx: Transaction, job: Job) -> None:
    tx.run(_UNSHARE, workflow_id=job.workflow_id, slot=job.slot, token=job.token)


def set_progress(tx: Transaction, job: Job, progress: str) -> None:
    tx.run(_SET_PROGRESS, workflow_id=job.workflow_id, slot=job.slot, progress=progress)


def set_failure(tx: Transaction, job: Job, failure: Failure) -> None:
    text = codec.dumps(msgspec.to_builtins(failure))
    tx.run(_SET_FAILURE, workflow_id=job.workflow_id, slot=job.slot, failure=text)


def failure(tx: Transaction, job: Job) -> Failure | None:
    """What a `REPORT` job is about."""
    row = tx.row(_FAILURE, workflow_id=job.workflow_id, slot=job.slot)
    return msgspec.convert(codec.loads(row[0]), Failure) if row else None


def holder_status(tx: Transaction, job: Job) -> str | None:
    """The status of the job's workflow, or None if the lease is gone."""
    row = tx.row(_HOLDER_STATUS, workflow_id=job.workflow_id, slot=job.slot, token=job.token)
    return row[0] if row else None


def call_up(tx: Transaction, job: Job, at: int) -> None:
    """Say when a job that waits for a limit is due."""
    job.due_at = max(at, tx.now)
    which = {"workflow_id": job.workflow_id, "slot": job.slot, "step_seq": job.step_seq}
    tx.run(_CALL_UP, **which, phase="timed" if at > tx.now else "hinted", due_at=job.due_at)
    tx.hints.append(hint_for(tx, job))


def unpark(tx: Transaction, workflow_id: int) -> None:
    for row in tx.rows(_PARKED, workflow_id=workflow_id):
        schedule(tx, decode(row))


def has_wake(tx: Transaction, workflow_id: int) -> bool:
    return bool(tx.rows(_HAS_WAKE, workflow_id=workflow_id))


def read_cancels(tx: Transaction, workflow_ids: Collection[int]) -> Statement:
    """Its rows are (workflow_id, role), for each cancel that has not been carried out."""
    return tx.run(_CANCELS, ids=workflow_ids)


def live(tx: Transaction, workflow_id: int, limit: int = 2**31) -> list[Live]:
    """A workflow's calls and timers."""
    return [Live(*row) for row in tx.rows(_LIVE, workflow_id=workflow_id, limit=limit)]
