"""One transaction, and the round trips that it takes.

Statements are queued, and sent only when a result is needed or the transaction commits. On our own
MySQL connections all that is queued travels together, so a whole step boundary is one round trip.
"""

from __future__ import annotations

import secrets
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from ...errors import UnstorableValue
from .faults import Conflict
from .sql import Dialect, Sql

Row = tuple[Any, ...]

_NOW = Sql("SELECT {now}")


class Hint(NamedTuple):
    """What wakes a worker for one job. Only the first three fields identify it."""

    workflow_id: int
    slot: int
    visit: int
    queue: str = ""
    label: str = ""
    delay: float = 0.0
    dispatched: bool = False  # It is for the first job of a workflow that a caller has just dispatched.
    together: bool = False  # It shares a message with those that it is sent with, however few.


@dataclass(slots=True, eq=False)
class Statement:
    """A queued statement. Its results are there after a flush; its rows also after a commit."""

    sql: Sql
    parameters: dict[str, Any]
    expected: int | None = None
    sent: bool = False
    size: int = 0
    rows: Sequence[Row] = ()
    count: int = 0
    new_id: int = 0


class Transaction:
    """Runs statements one at a time, on any DB-API connection. Ending it is up to its owner."""

    def __init__(self, connection: Any, dialect: Dialect, max_packet: int) -> None:
        self.id = secrets.randbits(63)
        self.hints: list[Hint] = []
        self.witness: int | None = None  # A workflow whose history shows whether this has committed.
        self.committing = False
        self.dialect = dialect
        self._connection = connection
        self._cursor = connection.cursor()
        self._max_packet = max_packet
        self._queued: list[Statement] = []

    def run(self, sql: Sql, **parameters: Any) -> Statement:
        self._queued.append(statement := Statement(sql, parameters))
        return statement

    def expect(self, sql: Sql, count: int = 1, /, **parameters: Any) -> Statement:
        """Queue a statement that must match `count` rows, or else `Conflict` ends the transaction.

        For a SELECT that is 0 or 1, and its rows are not kept.
        """
        self._queued.append(statement := Statement(sql, parameters, count))
        return statement

    def withdraw(self, unsent: Statement) -> None:
        self._queued.remove(unsent)

    def supersede(self, earlier: Statement) -> None:
        """Put the statement queued last in the place of an unsent one that it makes needless."""
        self._queued[self._queued.index(earlier)] = self._queued[-1]
        del self._queued[-1]

    def rows(self, sql: Sql, **parameters: Any) -> Sequence[Row]:
        statement = self.run(sql, **parameters)
        self.flush()
        return statement.rows

    def row(self, sql: Sql, **parameters: Any) -> Row | None:
        rows = self.rows(sql, **parameters)
        return rows[0] if rows else None

    def count(self, sql: Sql, **parameters: Any) -> int:
        statement = self.run(sql, **parameters)
        self.flush()
        return statement.count

    def insert_many(self, sql: Sql, rows: Iterable[dict[str, Any]]) -> None:
        """The driver joins the rows into statements of a safe size."""
        self.flush()
        if listed := list(rows):
            for row in listed:
                self._measure(row)
            self._cursor.executemany(self.dialect.render(sql), listed)

    @cached_property
    def now(self) -> int:
        """The database's time, read after whatever is queued: so after any wait for its locks."""
        return int(self.rows(_NOW)[0][0])

    def flush(self) -> None:
        for statement in self._take_queued():
            self._cursor.execute(*self.dialect.bind(statement.sql, statement.parameters))
            self._collect(statement)
            if statement.expected not in (None, statement.count):
                raise Conflict

    def commit(self) -> None:
        self.flush()
        self.committing = True
        self._connection.commit()

    def _take_queued(self) -> list[Statement]:
        queued, self._queued = self._queued, []
        for statement in queued:
            statement.sent = True
            statement.size = self._measure(statement.parameters)
        return queued

    def _measure(self, parameters: dict[str, Any]) -> int:
        self.check_fits(size := sum([len(value) for value in parameters.values() if type(value) is str]))
        return size

    def check_fits(self, size: int) -> None:
        # The server answers an oversized packet by hanging up, which would be retried for ever.
        if size + 65_536 > self._max_packet:
            raise UnstorableValue(
                f"A write of {size:,} bytes does not fit the database's max_allowed_packet of "
                f"{self._max_packet:,}. Raise that, or store less."
            )

    def _collect(self, statement: Statement) -> None:
        if statement.sql.reads:
            statement.rows = self._cursor.fetchall()
            statement.count = len(statement.rows)
        else:
            statement.count, statement.new_id = self._cursor.rowcount, self._cursor.lastrowid
