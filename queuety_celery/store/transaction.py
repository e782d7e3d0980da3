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

from ..errors import UnstorableValue
from .faults import Conflict, mysql_code
from .sql import Dialect, Sql

Row = tuple[Any, ...]

_NOW = Sql("SELECT {now}")
_MAX_BATCH = 512 * 1024
# Overflows if the statement before it matched no row. The server then drops the rest of the batch,
# and with it the COMMIT.
_GUARD = ";SET @queuety_guard = 9223372036854775807 + (ROW_COUNT() < 1)"
_OUT_OF_RANGE = 1690


class Hint(NamedTuple):
    """What wakes a worker for one job. Only the first three fields identify it."""

    workflow_id: int
    slot: int
    visit: int
    queue: str = ""
    label: str = ""
    delay: float = 0.0


@dataclass(slots=True, eq=False)
class Statement:
    """A queued statement. Its results are there once the transaction has flushed or committed."""

    sql: Sql
    parameters: dict[str, Any]
    guarded: bool = False
    sent: bool = False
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

    def expect(self, sql: Sql, **parameters: Any) -> Statement:
        """Queue a statement that must match a row. If it matches none, `Conflict` ends the transaction."""
        self._queued.append(statement := Statement(sql, parameters, guarded=True))
        return statement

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
        if listed := [self._checked(row) for row in rows]:
            self._cursor.executemany(self.dialect.render(sql), listed)

    @cached_property
    def now(self) -> int:
        """The database's time, read after whatever is queued: so after any wait for its locks."""
        return int(self.rows(_NOW)[0][0])

    def flush(self) -> None:
        for statement in self._take_queued():
            self._cursor.execute(*self.dialect.bind(statement.sql, statement.parameters))
            self._collect(statement)

    def commit(self) -> None:
        self.flush()
        self.committing = True
        self._connection.commit()

    def _take_queued(self) -> list[Statement]:
        queued, self._queued = self._queued, []
        for statement in queued:
            statement.sent = True
            self._checked(statement.parameters)
        return queued

    def _checked(self, parameters: dict[str, Any]) -> dict[str, Any]:
        self.check_fits(sum([len(value) for value in parameters.values() if type(value) is str]))
        return parameters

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
        if statement.guarded and not statement.count:
            raise Conflict


class BatchedTransaction(Transaction):
    """Sends what is queued as one packet. The connection must allow multiple statements."""

    def flush(self) -> None:
        self._send(self._take_queued())

    def commit(self) -> None:
        # A guarded read is judged here, not by the server, so it cannot travel with the COMMIT.
        if any(statement.guarded and statement.sql.reads for statement in self._queued):
            self.flush()
        self._send(self._take_queued(), commit=True)

    def _send(self, statements: list[Statement], *, commit: bool = False) -> None:
        batch: list[Statement] = []
        texts: list[str] = []
        size = 0
        for statement in statements:
            text = self._cursor.mogrify(*self.dialect.bind(statement.sql, statement.parameters))
            if batch and size + len(text) > _MAX_BATCH:
                self._round_trip(batch, texts)
                batch, texts, size = [], [], 0
            batch.append(statement)
            texts.append(text + _GUARD if statement.guarded and not statement.sql.reads else text)
            size += len(text)
        if commit:
            self.committing = True
            texts.append("COMMIT")
        if texts:
            self._round_trip(batch, texts)

    def _round_trip(self, batch: list[Statement], texts: list[str]) -> None:
        try:
            self._cursor.execute(";".join(texts))
            for statement in batch:
                self._collect(statement)
                if statement.guarded and not statement.sql.reads:
                    self._cursor.nextset()
                self._cursor.nextset()
        except Conflict:
            self._drain()
            raise
        except Exception as error:
            if mysql_code(error) == _OUT_OF_RANGE:
                raise Conflict from None
            raise

    def _drain(self) -> None:
        """Read what is left of a batch after a conflict. That includes the error of its guard."""
        try:
            while self._cursor.nextset():
                pass
        except Exception as error:
            if mysql_code(error) != _OUT_OF_RANGE:
                raise


class BatchedReads(BatchedTransaction):
    """Ends its transaction within each round trip, so that no closing one is needed."""

    def flush(self) -> None:
        if self._queued:
            self._send(self._take_queued(), commit=True)

    commit = flush
