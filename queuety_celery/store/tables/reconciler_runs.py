"""The record of the reconciler's last pass, which also elects who makes the next."""

from collections.abc import Mapping
from typing import NamedTuple

from ... import codec
from ..db.sql import SECOND, Sql
from ..db.transaction import Transaction


class LastPass(NamedTuple):
    """The last one to begin."""

    at: int
    by_beat: bool
    age: float
    ended_age: float | None  # Since any pass last ended.
    unended: int  # How many have begun since then.


class FailingPhase(NamedTuple):
    phase: str
    passes: int  # In a row.
    error: str


_LAST = Sql(
    "SELECT ran_at, by_beat, {now} - ran_at, {now} - ended_at, unended FROM {reconciler} WHERE id = 1"
)
_FIRST = Sql("{insert_new} INTO {reconciler} (id, ran_at, by_beat, unended) VALUES (1, {now}, :by_beat, 1)")
_NEXT = Sql("""
    UPDATE {reconciler} SET ran_at = {now}, by_beat = :by_beat, unended = unended + 1
    WHERE id = 1 AND ran_at = :last
""")
_END = Sql("UPDATE {reconciler} SET ended_at = {now}, unended = 0, failures = :failures WHERE id = 1")
_FAILURES = Sql("SELECT failures FROM {reconciler} WHERE id = 1 AND failures IS NOT NULL")


def last(tx: Transaction) -> LastPass | None:
    if not (row := tx.row(_LAST)):
        return None
    at, by_beat, age, ended_age, unended = row
    return LastPass(
        at, bool(by_beat), age / SECOND, None if ended_age is None else ended_age / SECOND, unended
    )


def begin(tx: Transaction, after: LastPass | None, *, by_beat: bool) -> bool:
    """Record that a pass begins, unless another has since `after`."""
    return bool(
        tx.count(_NEXT, last=after.at, by_beat=by_beat) if after else tx.count(_FIRST, by_beat=by_beat)
    )


def end(tx: Transaction, errors: Mapping[str, str]) -> None:
    """Record that a pass has ended, with an error for each phase that met one."""
    before = {each.phase: each.passes for each in failing_phases(tx)} if errors else {}
    failures = [[phase, before.get(phase, 0) + 1, error] for phase, error in errors.items()]
    tx.run(_END, failures=codec.dumps(failures) if failures else None)


def failing_phases(tx: Transaction) -> list[FailingPhase]:
    row = tx.row(_FAILURES)
    return [FailingPhase(*each) for each in codec.loads(row[0])] if row else []
