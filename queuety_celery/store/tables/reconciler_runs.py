"""The record of the reconciler's last pass, which also elects who makes the next."""

from typing import NamedTuple

from ..db.sql import SECOND, Sql
from ..db.transaction import Transaction


class LastPass(NamedTuple):
    at: int
    by_beat: bool
    age: float


_LAST = Sql("SELECT ran_at, by_beat, {now} - ran_at FROM {reconciler} WHERE id = 1")
_FIRST = Sql("{insert_new} INTO {reconciler} (id, ran_at, by_beat) VALUES (1, {now}, :by_beat)")
_NEXT = Sql("UPDATE {reconciler} SET ran_at = {now}, by_beat = :by_beat WHERE id = 1 AND ran_at = :last")


def last(tx: Transaction) -> LastPass | None:
    row = tx.row(_LAST)
    return LastPass(row[0], bool(row[1]), row[2] / SECOND) if row else None


def begin(tx: Transaction, after: LastPass | None, *, by_beat: bool) -> bool:
    """Record a pass, unless somebody else has since `after`."""
    return bool(
        tx.count(_NEXT, last=after.at, by_beat=by_beat) if after else tx.count(_FIRST, by_beat=by_beat)
    )
