"""Deleting finished workflows.

A workflow's row goes first, in one short transaction that leaves a note in `purged`. What belonged to it,
which may be a lot, follows a little at a time. An interrupted purge is finished by the next.
"""

from collections.abc import Sequence
from typing import NamedTuple

from .sql import Sql
from .transaction import Transaction


class Candidate(NamedTuple):
    id: int
    created_at: int
    finished_at: int


_CANDIDATES = Sql("""
    SELECT id, created_at, finished_at FROM {workflows} WHERE status = :status AND id > :after
    ORDER BY id LIMIT :limit
""")
_LOCK = Sql("""
    SELECT id, parent_id FROM {workflows}
    WHERE id IN [ids] AND finished_at < :cutoff AND (cleanup IS NULL OR cleanup = 'done') {skip_locked}
""")
_AWAITED = Sql("SELECT DISTINCT target_id FROM {links} WHERE target_id IN [ids]")
_UNFINISHED = Sql(
    "SELECT id FROM {workflows} WHERE id IN [ids] AND (finished_at IS NULL OR cleanup <> 'done')"
)
_DELETE = Sql("DELETE FROM {workflows} WHERE id IN [ids]")
_FREE_KEYS = Sql("DELETE FROM {keys} WHERE workflow_id IN [ids] AND scope >= :dispatch_scopes")
_NOTE = Sql("INSERT INTO {purged} (workflow_id) VALUES (:workflow_id)")
_NOTED = Sql("SELECT workflow_id FROM {purged} ORDER BY workflow_id LIMIT :limit")
_FORGET = Sql("DELETE FROM {purged} WHERE workflow_id IN [ids]")
_REMAINS = [
    Sql(f"DELETE FROM {{{table}}} WHERE workflow_id IN [ids] {{at_most}}")
    for table in ("links", "history", "chunks", "parts", "joins", "signals", "keys")
]


def candidates(tx: Transaction, status: str, after: int, limit: int) -> list[Candidate]:
    return [Candidate(*row) for row in tx.rows(_CANDIDATES, status=status, after=after, limit=limit)]


def remove(tx: Transaction, ids: Sequence[int], cutoff: int) -> int:
    """Spares a workflow that is awaited, has an unfinished parent, or has unfinished cleanup."""
    # The lock comes before the look at the links, as in Turn.close: a new waiter is seen, or finds it gone.
    parents: dict[int, int | None] = dict(tx.rows(_LOCK, ids=ids, cutoff=cutoff))
    awaited = tx.run(_AWAITED, ids=parents)
    unfinished = {row[0] for row in tx.rows(_UNFINISHED, ids={each for each in parents.values() if each})}
    spared = {row[0] for row in awaited.rows}
    doomed = [id_ for id_, parent in parents.items() if id_ not in spared and parent not in unfinished]
    tx.run(_DELETE, ids=doomed)
    tx.run(_FREE_KEYS, ids=doomed, dispatch_scopes=b"w")
    tx.insert_many(_NOTE, ({"workflow_id": each} for each in doomed))
    return len(doomed)


def sweep(tx: Transaction, workflows: int, rows: int) -> bool:
    """Delete up to `rows` rows per table of what purged workflows have left. False once nothing is left."""
    if not (ids := [row[0] for row in tx.rows(_NOTED, limit=workflows)]):
        return False
    deletes = [tx.run(sql, ids=ids, limit=rows) for sql in _REMAINS]
    tx.flush()
    if all(delete.count < rows for delete in deletes):
        tx.run(_FORGET, ids=ids)
    return True
