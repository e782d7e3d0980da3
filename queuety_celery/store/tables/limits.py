"""Rate and concurrency limits: a row to lock for each, and its tickets.

Lock order: a workflow's row, then a limit's row, then jobs.
"""

from enum import StrEnum
from typing import Any, NamedTuple

from ..db.faults import Busy
from ..db.sql import Sql, micros
from ..db.transaction import Transaction
from .jobs import Job, Role


class Limit(NamedTuple):
    name: str  # A digest of the handler's name and the value of `limit_by`.
    concurrency: int | None
    rate: int | None  # Starts in any one window.
    window: int


class Counters(NamedTuple):
    starts: int
    arrivals: int


class Kind(StrEnum):
    START = "start"  # Numbered by start; `at` is when. The latest `rate` of them are kept.
    RUNNING = "running"  # Numbered by its attempt's token; `at` is when its lease runs out.
    WAITING = "waiting"  # Numbered by arrival.
    CALLED = "called"  # It was waiting, and its job is due again.


class Ticket(NamedTuple):
    number: int
    workflow_id: int
    slot: int
    step_seq: int
    phase: str | None  # Of its job, if that still exists.
    queue: str
    label: str

    @property
    def job(self) -> Job:
        return Job(self.workflow_id, self.slot, self.step_seq, 0, Role.STEP, self.label, self.queue, 0)


_TICKET = "kind = :kind AND name = :name AND number = :number"
_FOR_JOB = "workflow_id = :workflow_id AND slot = :slot AND step_seq = :step_seq"
_ENSURE = Sql("{insert_new} INTO {limits} (name, span, starts, arrivals, idle_at) VALUES (:name, 0, 0, 0, 0)")
_LOCK = Sql("SELECT concurrency, rate, span, starts, arrivals FROM {limits} WHERE name = :name {for_update}")
_EXISTS = Sql("SELECT 1 FROM {limits} WHERE name = :name")
_TRY_LOCK = Sql(_EXISTS.text + " {skip_locked}")
_SAVE = Sql("""
    UPDATE {limits}
    SET concurrency = :concurrency, rate = :rate, span = :window, starts = :starts, arrivals = :arrivals,
        idle_at = {now} + :window + :margin
    WHERE name = :name
""")
_ADD = Sql("""
    INSERT INTO {tickets} (kind, name, number, at, workflow_id, slot, step_seq)
    VALUES (:kind, :name, :number, {now} + :ahead, :workflow_id, :slot, :step_seq)
""")
_REMOVE = Sql("DELETE FROM {tickets} WHERE " + _TICKET)
_RENEW = Sql("UPDATE {tickets} SET at = {now} + :ahead WHERE " + _TICKET)
_TIMES = Sql("""
    SELECT number, at FROM {tickets}
    WHERE kind = :kind AND name = :name AND number >= :first ORDER BY number LIMIT :limit
""")
_WITH_JOBS = Sql("""
    SELECT t.number, t.workflow_id, t.slot, t.step_seq, j.phase, j.queue, j.label FROM {tickets} t
    LEFT JOIN {jobs} j ON j.workflow_id = t.workflow_id AND j.slot = t.slot AND j.step_seq = t.step_seq
    WHERE t.kind = :kind AND t.name = :name ORDER BY t.number LIMIT :limit
""")
_CALLING = Sql("SELECT name FROM {tickets} WHERE kind = 'called' AND " + _FOR_JOB)
_STILL_LEASED = Sql(f"""
    SELECT 1 FROM {{tickets}} t
    JOIN {{jobs}} j ON j.workflow_id = t.workflow_id AND j.slot = t.slot AND j.token = t.number
    WHERE {_TICKET}
""")
_WITH_WAITERS = Sql("SELECT name FROM {tickets} WHERE kind = 'waiting' GROUP BY kind, name")
_IDLE = Sql("SELECT name FROM {limits} WHERE idle_at < {now} LIMIT :limit")
_IS_IDLE = Sql("SELECT 1 FROM {limits} WHERE name = :name AND idle_at < {now}")
_FORGET = Sql("DELETE FROM {limits} WHERE name = :name")
_FORGET_TICKETS = Sql("DELETE FROM {tickets} WHERE kind = :kind AND name = :name")
_IDLE_MARGIN = 3_600


def lock(tx: Transaction, name: str) -> tuple[Limit, Counters]:
    if not tx.waits:
        raise Busy
    while not (row := tx.row(_LOCK, name=name)):
        tx.run(_ENSURE, name=name)
    tx.read_clock()
    return Limit(name, *row[:3]), Counters(*row[3:])


def is_locked_by_another(tx: Transaction, name: str) -> bool:
    return not tx.row(_TRY_LOCK, name=name) and bool(tx.row(_EXISTS, name=name))


def save(tx: Transaction, limit: Limit, counters: Counters) -> None:
    tx.run(_SAVE, **limit._asdict(), **counters._asdict(), margin=micros(_IDLE_MARGIN))


def add(tx: Transaction, kind: Kind, name: str, number: int, job: Job, ahead: float = 0) -> None:
    tx.run(_ADD, kind=kind.value, name=name, number=number, ahead=micros(ahead), **_which(job))


def remove(tx: Transaction, kind: Kind, name: str, number: int) -> None:
    tx.run(_REMOVE, kind=kind.value, name=name, number=number)


def renew(tx: Transaction, kind: Kind, name: str, number: int | None, ahead: float) -> None:
    tx.run(_RENEW, kind=kind.value, name=name, number=number, ahead=micros(ahead))


def still_leased(tx: Transaction, name: str, token: int) -> bool:
    return bool(tx.rows(_STILL_LEASED, kind=Kind.RUNNING.value, name=name, number=token))


def calling(tx: Transaction, job: Job) -> list[str]:
    """The limits that have called this job up."""
    return [row[0] for row in tx.rows(_CALLING, **_which(job))]


def times(tx: Transaction, kind: Kind, name: str, first: int = 0, limit: int = 2**31) -> dict[int, int]:
    return dict(tx.rows(_TIMES, kind=kind.value, name=name, first=first, limit=limit))


def tickets(tx: Transaction, kind: Kind, name: str, limit: int = 2**31) -> list[Ticket]:
    rows = tx.rows(_WITH_JOBS, kind=kind.value, name=name, limit=limit)
    return [Ticket._make([*row[:5], (row[5] or b"").decode(), (row[6] or b"").decode()]) for row in rows]


def with_waiters(tx: Transaction) -> list[str]:
    return [row[0] for row in tx.rows(_WITH_WAITERS)]


def idle(tx: Transaction, limit: int) -> list[str]:
    return [row[0] for row in tx.rows(_IDLE, limit=limit)]


def is_idle(tx: Transaction, name: str) -> bool:
    return bool(tx.rows(_IS_IDLE, name=name))


def forget(tx: Transaction, name: str) -> None:
    tx.run(_FORGET, name=name)
    for kind in Kind:
        tx.run(_FORGET_TICKETS, kind=kind.value, name=name)


def _which(job: Job) -> dict[str, Any]:
    return {"workflow_id": job.workflow_id, "slot": job.slot, "step_seq": job.step_seq}
