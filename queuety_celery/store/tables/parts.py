"""The parts of a workflow's open fan-out: each item's or branch's input and result."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from ..db.sql import Rows, Sql, pack, unpack
from ..db.transaction import Transaction

SHARED = -1  # The slot of the state that all the parts see.
_PAGE = 2_000


class Result(NamedTuple):
    slot: int
    input: str
    succeeded: bool
    place: int  # In the order of ending; -1 for a failure that a retry will run again.
    output: str


_PART = "workflow_id = :workflow_id AND slot = :slot"
_INSERT = Rows("parts", "workflow_id slot input")
_INPUTS = Sql("SELECT slot, input FROM {parts} WHERE workflow_id = :workflow_id AND slot IN [slots]")
_SET_INPUT = Sql("UPDATE {parts} SET input = :input WHERE " + _PART)
_SET_RESULT = Rows("parts", "workflow_id slot input succeeded place output", update="succeeded place output")
_RESULTS = Sql("""
    SELECT slot, input, succeeded, place, output FROM {parts}
    WHERE workflow_id = :workflow_id AND slot > :after AND output IS NOT NULL ORDER BY slot LIMIT :limit
""")
_UNFINISHED = Sql("""
    SELECT slot FROM {parts}
    WHERE workflow_id = :workflow_id AND slot >= 0 AND slot < :below AND succeeded IS NULL ORDER BY slot
""")
_MARK_TO_RETRY = Sql("UPDATE {parts} SET place = -1 WHERE workflow_id = :workflow_id AND succeeded = 0")
_TO_RETRY = Sql(
    "SELECT slot FROM {parts} WHERE workflow_id = :workflow_id AND place = -1 ORDER BY slot LIMIT :limit"
)
_CLEAR = Sql("DELETE FROM {parts} WHERE workflow_id = :workflow_id")


def add(tx: Transaction, workflow_id: int, inputs: Iterable[tuple[int, str]]) -> None:
    for slot, text in inputs:
        tx.put(_INSERT, (workflow_id, slot, pack(text)), size=len(text))


def inputs(tx: Transaction, workflow_id: int, slots: Sequence[int]) -> dict[int, str]:
    return {slot: unpack(text) for slot, text in tx.rows(_INPUTS, workflow_id=workflow_id, slots=slots)}


def set_input(tx: Transaction, workflow_id: int, slot: int, text: str) -> None:
    tx.run(_SET_INPUT, workflow_id=workflow_id, slot=slot, input=pack(text))


def end(
    tx: Transaction, workflow_id: int, slot: int, succeeded: bool, place: int, output: str | None
) -> None:
    """A part that ends with no `output` is left out of `results`."""
    row = workflow_id, slot, "", succeeded, place, output and pack(output)
    tx.put(_SET_RESULT, row, key=(workflow_id, slot), size=len(output or ""))


def reopen(tx: Transaction, workflow_id: int, slot: int) -> None:
    tx.put(_SET_RESULT, (workflow_id, slot, "", None, None, None), key=(workflow_id, slot))


def results(tx: Transaction, workflow_id: int) -> Iterator[Result]:
    after = SHARED
    while True:
        rows = tx.rows(_RESULTS, workflow_id=workflow_id, after=after, limit=_PAGE)
        for slot, text, succeeded, place, output in rows:
            yield Result(after := slot, unpack(text), bool(succeeded), place, unpack(output))
        if len(rows) < _PAGE:
            return


def unfinished(tx: Transaction, workflow_id: int, below: int) -> list[int]:
    return [slot for (slot,) in tx.rows(_UNFINISHED, workflow_id=workflow_id, below=below)]


def mark_to_retry(tx: Transaction, workflow_id: int) -> None:
    """Set the failures so far apart from those to come. Each stays marked until it is reopened."""
    tx.run(_MARK_TO_RETRY, workflow_id=workflow_id)


def to_retry(tx: Transaction, workflow_id: int, limit: int) -> list[int]:
    return [slot for (slot,) in tx.rows(_TO_RETRY, workflow_id=workflow_id, limit=limit)]


def clear(tx: Transaction, workflow_id: int) -> None:
    tx.run(_CLEAR, workflow_id=workflow_id)
