"""Looking across all jobs. A lane is the jobs of one phase, queue and priority, in order of due time.

Every query probes lanes by equality, so none slows down as sleeping workflows pile up.
"""

from typing import NamedTuple

from ... import codec
from ...definition.options import TOP_RANK
from ..db.sql import Sql, micros
from ..db.transaction import Hint, Statement, Transaction
from .jobs import COLUMNS, JOB, Job, decode


class Lane(NamedTuple):
    phase: str
    queue: str
    priority: int
    first_due: int


_LANE = "phase = :phase AND queue = :queue AND priority = :priority AND due_at <= :due_by"
_WAITING = [(phase, priority) for phase in ("timed", "hinted") for priority in range(TOP_RANK + 1)]
_FIRST_DUE = "(SELECT MIN(due_at) FROM {{jobs}} WHERE phase = '{}' AND queue = :queue AND priority = {})"

_LANES = Sql("SELECT phase, queue, priority, MIN(due_at) FROM {jobs} GROUP BY phase, queue, priority")
_QUEUE_LANES = Sql(f"SELECT JSON_ARRAY({', '.join(_FIRST_DUE.format(*lane) for lane in _WAITING)})")
_OLDEST = "(SELECT MIN(due_at) FROM {{jobs}} WHERE phase = '{}' AND queue = :queue AND priority = :priority)"
_OLDEST_WAITING = Sql(f"""
    SELECT {_OLDEST.format("timed")}, {_OLDEST.format("hinted")}, (
        SELECT shared FROM {{jobs}} {{by_lane}}
        WHERE phase = 'leased' AND queue = :queue AND priority = :priority ORDER BY due_at LIMIT 1
    )
""")
_DUE = Sql(f"""
    SELECT {COLUMNS} FROM {{jobs}} {{by_lane}} WHERE {_LANE} AND due_at > :after ORDER BY due_at LIMIT :limit
""")
_LOCK_DUE = Sql(_DUE.text + " {skip_locked}")
_LOCK_HINTED = Sql(f"""
    SELECT {COLUMNS} FROM {{jobs}}
    WHERE {JOB} AND step_seq = :step_seq AND queue = :queue AND phase IN ('timed', 'hinted') {{for_update}}
""")
_IS_OVERTAKEN = f"""
    {_LANE} AND hinted_at + :grace * CASE WHEN resends < 2 THEN resends + 1 ELSE 3 END <= :due_by
"""
_OVERTAKEN = Sql(f"SELECT workflow_id, slot FROM {{jobs}} WHERE {_IS_OVERTAKEN} ORDER BY due_at LIMIT :limit")
_LOCK_OVERTAKEN = Sql(
    f"SELECT {COLUMNS} FROM {{jobs}} {{by_key}} WHERE [job_keys] AND {_IS_OVERTAKEN} {{skip_locked}}"
)
_IS_ABANDONED = "phase = 'leased' AND (lease_until < {now} AND :owner IS NULL OR lease_owner = :owner)"
_ABANDONED = Sql(f"SELECT {COLUMNS} FROM {{jobs}} WHERE {_IS_ABANDONED} LIMIT :limit")
_LEASED = Sql(f"SELECT {COLUMNS} FROM {{jobs}} WHERE {JOB} AND token = :token")
_STILL_ABANDONED = Sql(f"{_LEASED.text} AND {_IS_ABANDONED}")
_LOCK_ABANDONED = Sql(_STILL_ABANDONED.text + " {skip_locked}")


def lanes(tx: Transaction) -> list[Lane]:
    return [Lane(phase, queue.decode(errors="replace"), *rest) for phase, queue, *rest in tx.rows(_LANES)]


def waiting(tx: Transaction) -> list[Lane]:
    """The lanes whose jobs are due, or are going to be."""
    return [lane for lane in lanes(tx) if lane.phase in ("timed", "hinted")]


def due_lanes(tx: Transaction, queue: str) -> list[Lane]:
    """The lanes of a queue that have a due job: the highest priority first, and then the oldest."""
    found = tx.run(_QUEUE_LANES, queue=queue.encode())
    now = tx.read_clock()
    due = [
        Lane(phase, queue, priority, first_due)
        for (phase, priority), first_due in zip(_WAITING, codec.loads(found.rows[0][0]), strict=True)
        if first_due is not None and first_due <= now
    ]
    return sorted(due, key=urgency)


def urgency(lane: Lane) -> tuple[int, int]:
    return -lane.priority, lane.first_due


def due(tx: Transaction, lane: Lane, limit: int) -> list[Job]:
    return [decode(row) for row in tx.rows(_DUE, **probe(lane), after=0, due_by=tx.now, limit=limit)]


def lock_due(tx: Transaction, lane: Lane, limit: int, *, within: int = 0) -> list[Job]:
    """Lock the first due jobs that nobody else has locked; or those that fall due `within` that time."""
    after = tx.now if within else 0
    rows = tx.rows(_LOCK_DUE, **probe(lane), after=after, due_by=tx.now + within, limit=limit)
    return [decode(row) for row in rows]


def lock_hinted(tx: Transaction, hint: Hint) -> Statement:
    """This waits for the lock, whose holder may leave the job unclaimed and with no other hint."""
    which = {"workflow_id": hint.workflow_id, "slot": hint.slot, "step_seq": hint.step_seq}
    return tx.run(_LOCK_HINTED, **which, queue=hint.queue.encode())


def oldest_after_commit(tx: Transaction, queue: str, priority: int) -> Statement:
    """One row: when the first `timed` and `hinted` jobs fall due, and if the first leased is in a set."""
    return tx.read_after_commit(_OLDEST_WAITING, queue=queue.encode(), priority=priority)


def lock_overtaken(tx: Transaction, lane: Lane, marker_sent_at: int, grace: float, limit: int) -> list[Job]:
    """The unclaimed jobs that were hinted well before a marker which has since arrived."""
    which = probe(lane) | {"due_by": marker_sent_at, "grace": micros(grace)}
    keys = tx.rows(_OVERTAKEN, **which, limit=limit)  # Without locks, since this may scan a long lane.
    rows = tx.rows(_LOCK_OVERTAKEN, **which, job_keys=keys) if keys else ()
    return sorted(map(decode, rows), key=lambda job: job.due_at)


def abandoned(tx: Transaction, dead_owner: int | None, limit: int) -> list[Job]:
    """The jobs that a dead process has leased or, given None, those whose leases have run out."""
    return [decode(row) for row in tx.rows(_ABANDONED, owner=dead_owner, limit=limit)]


def still_abandoned(tx: Transaction, job: Job, dead_owner: int | None, *, lock: bool) -> bool:
    which = {"workflow_id": job.workflow_id, "slot": job.slot, "token": job.token}
    return bool(tx.rows(_LOCK_ABANDONED if lock else _STILL_ABANDONED, **which, owner=dead_owner))


def leased(tx: Transaction, workflow_id: int, slot: int, token: int) -> Job | None:
    row = tx.row(_LEASED, workflow_id=workflow_id, slot=slot, token=token)
    return decode(row) if row else None


def probe(lane: Lane) -> dict[str, object]:
    return {"phase": lane.phase, "queue": lane.queue.encode(), "priority": lane.priority}
