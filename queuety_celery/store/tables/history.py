"""The history: what happened to each workflow, in order. Earlier states are folded from it."""

from collections.abc import Iterator
from enum import StrEnum
from typing import Any, NamedTuple

from ... import codec
from ..db.sql import Rows, Sql, pack, unpack
from ..db.transaction import Row, Transaction


class Event(StrEnum):
    STARTED = "started"
    STEP_COMPLETED = "step_completed"
    ITEM_COMPLETED = "item_completed"
    ATTEMPT_FAILED = "attempt_failed"
    POSTPONED = "postponed"
    LEASE_LOST = "lease_lost"
    WAITING = "waiting"
    SIGNAL = "signal"
    PAUSED = "paused"
    RESUMED = "resumed"
    RETRIED = "retried"
    FAILED = "failed"
    CANCELLED = "cancelled"
    COMPENSATED = "compensated"
    HOOK_COMPLETED = "hook_completed"
    CLEANUP_FAILED = "cleanup_failed"


class Entry(NamedTuple):
    id: int
    at: int
    event: Event
    position: int | None
    step_seq: int | None
    details: dict[str, Any]
    data: str | None


_APPEND = Rows("history", "workflow_id transaction_id happened_at event position step_seq details data")
_SIZES = Sql("""
    SELECT id, LENGTH(data) FROM {history}
    WHERE workflow_id = :workflow_id AND id > :after
      AND (:everything OR event IN ('started', 'step_completed'))
    ORDER BY id LIMIT :limit
""")
_SIZES_BACKWARDS = Sql("""
    SELECT id, LENGTH(data) FROM {history} WHERE workflow_id = :workflow_id AND (:after = 0 OR id < :after)
    ORDER BY id DESC LIMIT :limit
""")
_WITH_RESULTS = Sql("""
    SELECT DISTINCT position FROM {history}
    WHERE workflow_id = :workflow_id AND event IN ('step_completed', 'item_completed')
""")
_COUNTS = Sql("""
    SELECT position, event, COUNT(*) FROM {history}
    WHERE workflow_id = :workflow_id AND event IN ('step_completed', 'compensated') GROUP BY position, event
""")
_ENTRIES = Sql("""
    SELECT id, happened_at, event, position, step_seq, details, data FROM {history}
    WHERE id IN [ids] ORDER BY id
""")
_FIRST_MENTION = Sql("""
    SELECT position, id FROM {history}
    WHERE workflow_id = :workflow_id AND event IN ('waiting', 'signal') AND INSTR(details, :mention)
    ORDER BY id LIMIT 1
""")
_FIRST_AFTER_WAITING = Sql("""
    SELECT id, happened_at, event, position, step_seq, details, NULL FROM {history}
    WHERE workflow_id = :workflow_id AND id >= :since AND position = :position
      AND event IN ('signal', 'step_completed', 'failed', 'cancelled')
    ORDER BY id LIMIT 1
""")
_PAGE_BYTES = 16 * 2**20


def append(
    tx: Transaction,
    workflow_id: int,
    event: Event,
    position: int | None = None,
    step_seq: int | None = None,
    details: dict[str, Any] | None = None,
    data: str | None = None,
) -> None:
    tx.commit_marker = tx.commit_marker or (workflow_id, None)
    text = codec.dumps(details) if details else None
    row = workflow_id, tx.id, tx.now, str(event), position, step_seq, text, data and pack(data)
    tx.put(_APPEND, row, size=len(text or "") + len(data or ""))


def page(
    tx: Transaction,
    workflow_id: int,
    after: int,
    limit: int,
    *,
    everything: bool = True,
    newest_first: bool = False,
) -> list[Entry]:
    """The next entries: at least one if there is any, and fewer than `limit` if they are large."""
    ids, size = [], 0
    for entry_id, length in tx.rows(
        _SIZES_BACKWARDS if newest_first else _SIZES,
        workflow_id=workflow_id,
        after=after,
        limit=limit,
        everything=everything,
    ):
        ids.append(entry_id)
        if (size := size + (length or 0)) > _PAGE_BYTES:
            break
    entries = [_entry(row) for row in tx.rows(_ENTRIES, ids=ids)] if ids else []
    return entries[::-1] if newest_first else entries


def _entry(row: Row) -> Entry:
    id_, at, event, position, step_seq, details, data = row
    return Entry(
        id_, at, Event(event), position, step_seq, codec.loads(details or "{}"), data and unpack(data)
    )


def scan(tx: Transaction, workflow_id: int, after: int = 0, *, everything: bool = True) -> Iterator[Entry]:
    """Every entry, or only those that changed the state."""
    while entries := page(tx, workflow_id, after, 500, everything=everything):
        yield from entries
        after = entries[-1].id


def counts_by_step(tx: Transaction, workflow_id: int) -> dict[tuple[int, Event], int]:
    """How often each position was completed, and compensated."""
    rows = tx.rows(_COUNTS, workflow_id=workflow_id)
    return {(position, Event(event)): count for position, event, count in rows}


def positions_with_results(tx: Transaction, workflow_id: int) -> list[int]:
    """Of the steps that were completed, or of which a part was."""
    return [position for (position,) in tx.rows(_WITH_RESULTS, workflow_id=workflow_id)]


def first_mention(tx: Transaction, workflow_id: int, question: str) -> Row | None:
    """The position and the id of the entry in which a question first appears."""
    return tx.row(_FIRST_MENTION, workflow_id=workflow_id, mention=f'"question":{codec.dumps(question)}')


def first_after_waiting(tx: Transaction, workflow_id: int, position: int, since: int) -> Entry | None:
    """The first entry, from the id `since` on, that answers or ends a wait there, without its data."""
    row = tx.row(_FIRST_AFTER_WAITING, workflow_id=workflow_id, position=position, since=since)
    return _entry(row) if row else None
