"""Deleting finished workflows.

A workflow's row goes first, in one short transaction that leaves a note in `purged`. What belonged to it,
which may be a lot, follows a little at a time. An interrupted purge is finished by the next.
"""

from collections.abc import Sequence
from typing import NamedTuple

from ..db.sql import Rows, Sql
from ..db.transaction import Transaction


class Candidate(NamedTuple):
    id: int
    created_at: int
    finished_at: int


_CANDIDATES = Sql("""
    SELECT id, created_at, finished_at FROM {workflows} {by_status} WHERE status = :status AND id > :after
    ORDER BY id LIMIT :limit
""")
_LOCK = Sql("""
    SELECT id, parent_id FROM {workflows}
    WHERE id IN [ids] AND finished_at < :cutoff AND (cleanup IS NULL OR cleanup = 'done') {skip_locked}
""")
_AWAITED = Sql("SELECT DISTINCT target_id FROM {links} WHERE target_id IN [ids]")
# A report, or a parent's cancel or retry, is still to run. A wake job means nothing to a finished workflow.
_INSTRUCTED = Sql("SELECT DISTINCT workflow_id FROM {jobs} WHERE workflow_id IN [ids] AND role <> 'wake'")
# A failed parent counts: after a retry it may wait for its children.
_UNFINISHED = Sql("""
    SELECT id FROM {workflows}
    WHERE id IN [ids] AND (finished_at IS NULL OR status = 'failed' OR cleanup <> 'done')
""")
# A cancel with `cascade` goes from parent to child. A failed one is left out, since it spares its children.
_ON_THE_WAY_DOWN = Sql("""
    SELECT id FROM {workflows} w WHERE id IN [ids] AND parent_id IS NOT NULL AND status <> 'failed'
      AND EXISTS (SELECT 1 FROM {workflows} c WHERE c.parent_id = w.id)
""")
_DELETE = Sql("DELETE FROM {workflows} WHERE id = :id")
_DISPATCH_KEYS = Sql(
    "SELECT name, scope FROM {keys} WHERE workflow_id IN [ids] AND scope >= :dispatch_scopes"
)
_NOTE = Rows("purged", "id")
_NOTED = Sql("SELECT id FROM {purged} ORDER BY id LIMIT :limit")
_FORGET = Sql("DELETE FROM {purged} WHERE id IN [ids]")


class _Remains:
    """A table's rows are read first, then deleted one by one by key, so no open transaction is waited for.

    Given a list of ids, the server may choose to scan the table, and wait at a live workflow's locked row.
    """

    def __init__(self, table: str, *key: str) -> None:
        self.find = Sql(f"SELECT {', '.join(key)} FROM {{{table}}} WHERE workflow_id IN [ids] LIMIT :limit")
        self._delete = Sql(
            f"DELETE FROM {{{table}}} WHERE " + " AND ".join(f"{name} = :{name}" for name in key)
        )
        self._key = key

    def delete(self, tx: Transaction, rows: Sequence[Sequence[object]]) -> None:
        for row in rows:
            tx.run(self._delete, **dict(zip(self._key, row, strict=True)))


_KEYS = _Remains("keys", "name", "scope")
# Jobs first: a signal that commits meanwhile either goes whole, or keeps the wake job that clears it away.
_REMAINS = (
    _Remains("jobs", "workflow_id", "slot"),
    _Remains("links", "workflow_id", "target_id"),
    _Remains("history", "id"),
    _Remains("chunks", "workflow_id", "step_seq", "seq"),
    _Remains("parts", "workflow_id", "slot"),
    _Remains("state_layers", "workflow_id", "start"),
    _Remains("key_lists", "workflow_id", "number"),
    _Remains("constants", "workflow_id"),
    _Remains("joins", "workflow_id"),
    _Remains("signals", "id"),
    _KEYS,
)


def candidates(tx: Transaction, status: str, after: int, limit: int) -> list[Candidate]:
    return [Candidate(*row) for row in tx.rows(_CANDIDATES, status=status, after=after, limit=limit)]


def remove(tx: Transaction, ids: Sequence[int], cutoff: int) -> int:
    """Spares a workflow that another one still needs, or that has work or cleanup left."""
    # Lock, then read the links, as `transition.close` does: a new waiter is seen, or finds it gone.
    parents: dict[int, int | None] = dict(tx.rows(_LOCK, ids=ids, cutoff=cutoff))
    needed = [tx.run(sql, ids=parents) for sql in (_AWAITED, _INSTRUCTED, _ON_THE_WAY_DOWN)]
    unfinished = {row[0] for row in tx.rows(_UNFINISHED, ids={each for each in parents.values() if each})}
    spared = {row[0] for query in needed for row in query.rows}
    doomed = [id_ for id_, parent in parents.items() if id_ not in spared and parent not in unfinished]
    for each in doomed:
        tx.run(_DELETE, id=each)
    _KEYS.delete(tx, tx.rows(_DISPATCH_KEYS, ids=doomed, dispatch_scopes=b"w"))
    for each in doomed:
        tx.put(_NOTE, (each,))
    return len(doomed)


def sweep(tx: Transaction, workflows: int, rows: int) -> bool:
    """Delete up to `rows` rows per table of what purged workflows have left. False once nothing is left."""
    if not (ids := [row[0] for row in tx.rows(_NOTED, limit=workflows)]):
        return False
    if delete_remains(tx, ids, rows):
        tx.run(_FORGET, ids=ids)
    return True


def delete_remains(tx: Transaction, ids: Sequence[int], rows: int = 100) -> bool:
    """For workflows that are gone. Returns whether that was the last of them."""
    found = {remains: tx.run(remains.find, ids=ids, limit=rows) for remains in _REMAINS}
    tx.flush()
    for remains, query in found.items():
        remains.delete(tx, query.rows)
    return all(len(query.rows) < rows for query in found.values())
