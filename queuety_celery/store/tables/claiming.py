"""Claiming jobs, and reading what was claimed together with its workflow."""

import secrets
from typing import NamedTuple

from ... import codec
from ..db.sql import SECOND, Sql, micros, unpack
from ..db.transaction import Hint, Row, Statement, Transaction
from .jobs import CALL, HELD, JOB, Job, Role
from .workflows import Loaded, decode


class Claimed(NamedTuple):
    job: Job
    lateness: float
    loaded: Loaded


# Each column of a result costs the driver more than a number in a JSON array does.
_COLUMNS = """
    JSON_ARRAY(j.position, j.role, j.priority, j.subject, j.attempts, j.passes, j.retries, j.reason,
               {now} - j.due_at, %s), j.label, j.queue
"""
_CLAIM = Sql(f"""
    UPDATE {{jobs}}
    SET phase = 'leased', token = :token, lease_until = {{now}} + :lease, attempts = attempts + 1,
        reason = CASE WHEN reason = 'limit' THEN reason END
    WHERE {JOB} AND visit = :visit AND phase IN ('timed', 'hinted') AND due_at <= {{now}}
""")
_CLAIMED = f"""
    SELECT {_COLUMNS % "w.revision"}, w.record, %s
    FROM {{jobs}} j JOIN {{workflows}} w ON w.id = j.workflow_id WHERE {HELD}
"""
_CLAIMED_CALL, _CLAIMED_ITEM = Sql(_CLAIMED % "w.state"), Sql(_CLAIMED % "NULL")
_ALIKE = f"workflow_id IN [ids] AND slot = {CALL}"
_UNLOCKED = Sql(f"SELECT workflow_id FROM {{jobs}} {{by_key}} WHERE {_ALIKE} {{skip_locked}}")
# Each job gets a token of its own, which can be told from the one given.
_CLAIM_ALIKE = Sql(f"""
    UPDATE {{jobs}} {{by_key}}
    SET phase = 'leased', token = :token - workflow_id, lease_until = {{now}} + :lease, attempts = 1
    WHERE {_ALIKE} AND visit = :visit AND position = :position AND role = 'step' AND queue = :queue
      AND phase = 'hinted' AND due_at <= {{now}} AND attempts = 0 AND reason IS NULL
      AND EXISTS (SELECT 1 FROM {{workflows}} w WHERE w.id = workflow_id AND INSTR(w.record, :definition))
""")
_UNCLAIM = Sql(
    "UPDATE {jobs} SET phase = 'hinted', token = NULL, lease_until = NULL, attempts = 0 WHERE " + HELD
)
_CLAIMED_ALIKE = Sql(f"""
    SELECT {_COLUMNS % "w.revision"}, w.record, CASE WHEN LENGTH(w.state) < 65536 THEN w.state END, w.id
    FROM {{jobs}} j {{by_key}} JOIN {{workflows}} w ON w.id = j.workflow_id
    WHERE {_ALIKE} AND token = :token - workflow_id ORDER BY workflow_id
""")
_DUE_WAKE = Sql(f"SELECT {_COLUMNS % 0} FROM {{jobs}} j WHERE {JOB} AND visit = :visit AND due_at <= {{now}}")


def new_token() -> int:
    return secrets.randbits(63)


def claim(tx: Transaction, hint: Hint, token: int, lease: float) -> Statement:
    """Lease a due job, and read it with its workflow. Safe to repeat with the same token."""
    job = {"workflow_id": hint.workflow_id, "slot": hint.slot, "visit": hint.visit, "token": token}
    tx.run(_CLAIM, **job, lease=micros(lease))
    return tx.run(_CLAIMED_CALL if hint.slot == CALL else _CLAIMED_ITEM, **job)


def lock_unlocked(tx: Transaction, ids: list[int]) -> list[int]:
    """Those of these workflows whose job nobody has locked. Waiting for one would hold up all the others."""
    return [row[0] for row in tx.rows(_UNLOCKED, ids=ids)]


def claim_alike(
    tx: Transaction, like: Job, definition: str, ids: list[int], token: int, lease: float
) -> Statement:
    """`claim` for those of these workflows whose first attempt at that step of that definition is due.

    Safe to repeat with the same token. A large state is left unread.
    """
    tx.run(
        _CLAIM_ALIKE,
        ids=ids,
        definition=f'"definition":"{definition}"',
        visit=like.visit,
        position=like.position,
        queue=like.queue.encode(),
        token=token,
        lease=micros(lease),
    )
    return tx.run(_CLAIMED_ALIKE, ids=ids, token=token)


def unclaim(tx: Transaction, job: Job) -> None:
    """Undo `claim_alike`. It needs no lock on the workflow: the next claim sees a pause or a cancel."""
    tx.run(_UNCLAIM, workflow_id=job.workflow_id, slot=job.slot, token=job.token)


def claimed_alike(like: Job, token: int, row: Row) -> Claimed:
    return claimed(Hint(row[-1], CALL, like.visit), token - row[-1], row)


def claimed(hint: Hint, token: int, row: Row) -> Claimed:
    job, lateness, revision = _job(hint, row, token)
    loaded = Loaded(decode(hint.workflow_id, row[3]), revision, row[4] and unpack(row[4]))
    return Claimed(job, lateness / SECOND, loaded)


def leased(tx: Transaction, hint: Hint, token: int) -> Claimed | None:
    row = tx.row(_CLAIMED_ITEM, workflow_id=hint.workflow_id, slot=hint.slot, token=token)
    return claimed(hint, token, row) if row else None


def due_wake(tx: Transaction, hint: Hint) -> Job | None:
    row = tx.row(_DUE_WAKE, workflow_id=hint.workflow_id, slot=hint.slot, visit=hint.visit)
    return _job(hint, row, None)[0] if row else None


def _job(hint: Hint, row: Row, token: int | None) -> tuple[Job, int, int]:
    """The job, its lateness, and its workflow's revision."""
    position, role, priority, subject, attempts, passes, retries, reason, lateness, revision = codec.loads(
        row[0]
    )
    job = Job(*hint[:3], position, Role(role), row[1].decode(), row[2].decode(), priority, subject, attempts)
    job.passes, job.retries, job.token, job.was_held = passes, retries, token, reason == "limit"
    return job, lateness, revision
