"""Looking across all jobs. A lane is the jobs of one phase, queue and priority, in order of due time.

Every query probes lanes by equality, so none slows down as sleeping workflows pile up. They read
without locks; what they find is then changed by primary key, skipping what is locked.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ..db import sessions
from ..db.sql import SECOND, Sql, micros
from ..db.transaction import Hint, Row, Transaction
from . import workflows
from .jobs import CALL, JOB


class Lane(NamedTuple):
    phase: str
    queue: str
    priority: int
    first_due: int


class Expired(NamedTuple):
    hint: Hint
    token: int


_HINT = "workflow_id, slot, visit, queue, label, due_at"
_LANE = "phase = :phase AND queue = :queue AND priority = :priority AND due_at <= :due_by"

_LANES = Sql("SELECT phase, queue, priority, MIN(due_at) FROM {jobs} GROUP BY phase, queue, priority")
_DUE = Sql(f"SELECT {_HINT} FROM {{jobs}} WHERE {_LANE} ORDER BY due_at LIMIT :limit")
_OVERTAKEN = Sql(f"""
    SELECT {_HINT} FROM {{jobs}}
    WHERE {_LANE} AND hinted_at + :grace * CASE WHEN resends < 2 THEN resends + 1 ELSE 3 END <= :due_by
    ORDER BY due_at LIMIT :limit
""")
_URGENT = Sql(f"""
    SELECT {_HINT} FROM {{jobs}}
    WHERE phase = 'hinted' AND queue = :queue AND priority = :priority AND due_at <= {{now}}
      AND slot >= {CALL}
    ORDER BY due_at LIMIT 1
""")
_EXPIRED = Sql(f"""
    SELECT {_HINT}, token FROM {{jobs}}
    WHERE phase = 'leased' AND lease_until < {{now}} LIMIT :limit
""")
_READ = Sql("SELECT phase, token, lease_until < {now} FROM {jobs} WHERE " + JOB)
_LOCK = Sql(_READ.text + " {skip_locked}")
_LOCK_WAITING = Sql(f"""
    SELECT queue, label FROM {{jobs}}
    WHERE {JOB} AND visit = :visit AND phase IN ('timed', 'hinted') AND due_at <= {{now}} + :delay
    {{skip_locked}}
""")
_MARK_HINTED = Sql(f"""
    UPDATE {{jobs}}
    SET phase = 'hinted', resends = resends + :resent,
        hinted_at = CASE WHEN due_at > {{now}} THEN due_at ELSE {{now}} END
    WHERE {JOB}
""")


def lanes(tx: Transaction) -> list[Lane]:
    return [Lane(phase, queue.decode(), priority, due) for phase, queue, priority, due in tx.rows(_LANES)]


def waiting(tx: Transaction) -> list[Lane]:
    """The lanes whose jobs are due, or are going to be."""
    return [lane for lane in lanes(tx) if lane.phase in ("timed", "hinted")]


def due(tx: Transaction, lane: Lane, due_by: int, limit: int) -> list[Hint]:
    rows = tx.rows(_DUE, **probe(lane), due_by=due_by, limit=limit)
    return [_hint(row)._replace(delay=max(row[5] - tx.now, 0) / SECOND) for row in rows]


def overtaken(tx: Transaction, lane: Lane, marker_sent_at: int, grace: float, limit: int) -> list[Hint]:
    """The unclaimed jobs that were hinted well before a marker which has since arrived."""
    rows = tx.rows(_OVERTAKEN, **probe(lane), due_by=marker_sent_at, grace=micros(grace), limit=limit)
    return [_hint(row) for row in rows]


def most_urgent(tx: Transaction, queue: str, priorities: Iterable[int]) -> Hint | None:
    """The oldest due call of the first of these priorities that has one."""
    probes = [tx.run(_URGENT, queue=queue.encode(), priority=priority) for priority in priorities]
    tx.flush()
    return next((_hint(probe.rows[0]) for probe in probes if probe.rows), None)


def expired(tx: Transaction, limit: int) -> list[Expired]:
    return [Expired(_hint(row), row[6]) for row in tx.rows(_EXPIRED, limit=limit)]


def seize(tx: Transaction, lease: Expired) -> bool:
    """Lock an expired lease's job, and a call's workflow, unless it was renewed or finished since."""
    job = {"workflow_id": lease.hint.workflow_id, "slot": lease.hint.slot}
    still_expired = ("leased", lease.token, 1)
    if tx.row(_READ, **job) != still_expired:
        return False
    # Before the lock, because a worker that froze in its handler's transaction may hold the job's row.
    sessions.kill(tx, lease.token)
    if lease.hint.slot == CALL and not workflows.try_lock(tx, lease.hint.workflow_id):
        return False
    return tx.row(_LOCK, **job) == still_expired


def mark_hinted(tx: Transaction, hints: Sequence[Hint], *, resent: bool) -> list[Hint]:
    """Note that these jobs are being hinted now. Returns those that still need it.

    A stale hint leaves alone a job that has been put off since.
    """
    locks = [
        tx.run(
            _LOCK_WAITING,
            workflow_id=hint.workflow_id,
            slot=hint.slot,
            visit=hint.visit,
            delay=micros(hint.delay),
        )
        for hint in hints
    ]
    tx.flush()
    waiting = [
        hint._replace(queue=queue.decode(), label=label.decode())
        for hint, lock in zip(hints, locks, strict=True)
        for queue, label in lock.rows
    ]
    for hint in waiting:
        tx.run(_MARK_HINTED, workflow_id=hint.workflow_id, slot=hint.slot, resent=int(resent))
    return waiting


def probe(lane: Lane) -> dict[str, object]:
    return {"phase": lane.phase, "queue": lane.queue.encode(), "priority": lane.priority}


def _hint(row: Row) -> Hint:
    return Hint(row[0], row[1], row[2], row[3].decode(), row[4].decode())
