"""The signals that no wait has consumed yet."""

from collections.abc import Iterator
from typing import NamedTuple

from ..db.sql import Sql, pack, unpack
from ..db.transaction import Transaction

_PAGE = 8


class Signal(NamedTuple):
    id: int
    name: str
    data: str


_INSERT = Sql("""
    INSERT INTO {signals} (workflow_id, name, position, sent_at, data)
    VALUES (:workflow_id, :name, :position, :sent_at, :data)
""")
_PENDING = Sql("""
    SELECT id, data FROM {signals}
    WHERE workflow_id = :workflow_id AND name = :name AND id > :after AND sent_at < :before
      AND (position IS NULL OR position = :position)
    ORDER BY id LIMIT :limit
""")
_DELETE = Sql("DELETE FROM {signals} WHERE id = :id")


def add(tx: Transaction, workflow_id: int, name: str, data: str, position: int | None) -> None:
    """A signal with a `position` is for that step alone."""
    tx.run(
        _INSERT,
        workflow_id=workflow_id,
        name=name.encode(),
        position=position,
        sent_at=tx.now,
        data=pack(data),
    )


def pending(
    tx: Transaction, workflow_id: int, name: str, position: int, before: int | None
) -> Iterator[Signal]:
    """Oldest first."""
    which = {"workflow_id": workflow_id, "name": name.encode(), "position": position}
    after = 0
    while True:
        rows = tx.rows(_PENDING, **which, after=after, before=before or 2**62, limit=_PAGE)
        for after, data in rows:
            yield Signal(after, name, unpack(data))
        if len(rows) < _PAGE:
            return


def consume(tx: Transaction, signal: Signal) -> None:
    tx.run(_DELETE, id=signal.id)
