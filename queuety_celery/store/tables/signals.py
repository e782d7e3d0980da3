"""The signals that no wait has consumed yet.

Signals are stored under their workflow's lock, so they commit in the order of their ids, and a wait need
remember only the last id that it has passed over. The exception is one stored in a caller's transaction,
which may commit behind that id. Its row is `unlocked` until a wait has seen it.
"""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from ..db.sql import Sql, pack, unpack
from ..db.transaction import Row, Transaction

ANY_STEP = -1  # As a position.
_FIRST_PAGE, _LARGEST_PAGE = 4, 2_000
_INLINE_BYTES = 4_096  # Larger data is left out of a page, and read in batches.
_BATCH_BYTES = 16 * 2**20


class Address(NamedTuple):
    """Which question an answer is for. An early one has no id: it is for the first to open at `position`."""

    question: str | None = None
    position: int | None = None


class Signal(NamedTuple):
    id: int
    name: str
    data: str
    sent_at: int
    address: Address
    unlocked: bool


_INSERT = Sql("""
    INSERT INTO {signals} (workflow_id, name, question, position, unlocked, sent_at, data)
    VALUES (:workflow_id, :name, :question, :position, :unlocked, :sent_at, :data)
""")
_SELECT = f"""
    SELECT id, LENGTH(data), CASE WHEN LENGTH(data) <= {_INLINE_BYTES} THEN data END,
        sent_at, question, position, unlocked
    FROM {{signals}}
"""
_PAGE = "workflow_id = :workflow_id AND name = :name AND id > :after ORDER BY id LIMIT :limit"
_AHEAD = Sql(_SELECT + "{signals_by_name} WHERE " + _PAGE)
_BEHIND = Sql(_SELECT + "{signals_by_unlocked} WHERE unlocked = 1 AND id <= :passed AND " + _PAGE)
_DATA = Sql("SELECT id, data FROM {signals} WHERE id IN [ids]")
_MARK_SEEN = Sql("UPDATE {signals} {by_key} SET unlocked = 0 WHERE id IN [ids]")
_DELETE = Sql("DELETE FROM {signals} WHERE id = :id")


def add(tx: Transaction, workflow_id: int, name: str, data: str, address: Address, *, locked: bool) -> None:
    tx.run(
        _INSERT,
        workflow_id=workflow_id,
        name=name.encode(),
        **address._asdict(),
        unlocked=int(not locked),
        sent_at=tx.now,
        data=pack(data),
    )


def unseen(tx: Transaction, workflow_id: int, name: str, passed: int) -> Iterator[Signal]:
    """Those that a wait has yet to see, if it has come as far as the id `passed`. Oldest first."""
    which = {"workflow_id": workflow_id, "name": name.encode(), "passed": passed}
    for sql, after in [(_BEHIND, 0), (_AHEAD, passed)] if passed else [(_AHEAD, 0)]:
        limit = _FIRST_PAGE  # The first one is usually the one that is wanted.
        while rows := tx.rows(sql, **which, after=after, limit=limit):
            for batch in _batches(rows):
                yield from _read(tx, name, batch)
            if len(rows) < limit:
                break
            after, limit = rows[-1][0], min(8 * limit, _LARGEST_PAGE)


def _batches(rows: Sequence[Row]) -> Iterator[Sequence[Row]]:
    """A page in parts whose data is not too much to hold at once."""
    start = size = 0
    for end, row in enumerate(rows, 1):
        if (size := size + row[1]) > _BATCH_BYTES or end == len(rows):
            yield rows[start:end]
            start, size = end, 0


def _read(tx: Transaction, name: str, rows: Sequence[Row]) -> Iterator[Signal]:
    missing = [id_ for id_, _, inline, *_ in rows if inline is None]
    large: dict[int, str] = dict(tx.rows(_DATA, ids=missing)) if missing else {}
    for id_, _, inline, sent_at, question, position, unlocked in rows:
        if data := inline or large.get(id_):  # A reader with no lock may find that it has been consumed.
            yield Signal(id_, name, unpack(data), sent_at, Address(question, position), bool(unlocked))


def mark_seen(tx: Transaction, ids: Collection[int]) -> None:
    if ids:
        tx.run(_MARK_SEEN, ids=ids)


def consume(tx: Transaction, signal: Signal) -> None:
    tx.run(_DELETE, id=signal.id)
