"""One transaction, and the round trips that it takes.

Statements are queued, and sent only when a result is needed or the transaction commits. Rows are
collected by table, so that many workflows' changes take one statement for each.
"""

from __future__ import annotations

import math
import secrets
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ...errors import UnstorableValue
from .faults import Busy, mysql_code
from .sql import Dialect, Rows, Sql

Row = tuple[Any, ...]

_NOW = Sql("SELECT {now}")
PACKET_MARGIN = 65_536
_STATEMENT_ROWS, _STATEMENT_BYTES = 500, 256 * 1024
_SHARED_ROWS, _SHARED_BYTES = 1_500, 2**20


class Hint(NamedTuple):
    """Wakes a worker for one job."""

    workflow_id: int
    slot: int
    step_seq: int
    queue: str = ""
    label: str = ""
    delay: float = 0.0


class BacklogHint(NamedTuple):
    """Wakes a worker for the due jobs of a queue that have no hints of their own."""

    queue: str
    sent_at: int


AnyHint = Hint | BacklogHint


@dataclass(slots=True, eq=False)
class Statement:
    """A queued statement. Its results are there after a flush."""

    text: str
    parameters: Any
    reads: bool = False
    rows: Sequence[Row] = ()
    count: int = 0
    new_id: int = 0


class Transaction:
    """Runs statements one at a time, on any DB-API connection. Ending it is up to its owner."""

    def __init__(self, connection: Any, dialect: Dialect, max_packet: int, own_hints: float = math.inf):
        self.id = secrets.randbits(63)  # Also the token of each lease that it grants.
        self.dialect = dialect
        self.hints: list[AnyHint] = []
        self.own_hints = own_hints  # So many due jobs on each queue get a hint each. The rest share one.
        self.due_by_queue: dict[str, int] = {}
        self.commit_marker: tuple[int, int | None] | None = None  # See `commit_marker.landed`.
        self.newest_workflow = 0  # The highest id that it has given out.
        self.committing = False
        self.waits = True  # If not, a lock that it would have to wait for raises `Busy`.
        self.shared = False  # If so, growing large raises `Busy`.
        self._connection = connection
        self._cursor = connection.cursor()
        self._max_packet = max_packet
        self._queued: list[Statement] = []
        self.after_commit: list[Statement] = []
        self._collected: dict[Rows, dict[Hashable, tuple[Row | None, int]]] = {}
        self._rows = self._bytes = self._now = 0
        self._failure: BaseException | None = None

    def run(self, sql: Sql, **parameters: Any) -> Statement:
        for value in parameters.values():
            if type(value) is str and len(value) > 4_096:
                self._note_write(len(value))
        if self._collected:
            self._queue_collected()
        self._queued.append(statement := Statement(*self.dialect.bind(sql, parameters), sql.reads))
        return statement

    def read_after_commit(self, sql: Sql, **parameters: Any) -> Statement:
        """Queue a read that follows the COMMIT in its round trip. It has no rows if the reply is lost."""
        self.after_commit.append(statement := Statement(*self.dialect.bind(sql, parameters), reads=True))
        return statement

    def put(self, table: Rows, row: Row | None, *, key: Hashable = None, size: int = 0) -> None:
        """Collect a row whose payloads take `size` bytes. A later one with the same `key` replaces it."""
        self._note_write(size)
        self._collected.setdefault(table, {})[key or self._rows] = row, size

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

    def succeeds(self, sql: Sql, *, despite: Collection[int], **parameters: Any) -> bool:
        """Run a statement that writes nothing, and may fail with one of these MySQL codes."""
        self.flush()
        try:
            self.count(sql, **parameters)
        except Exception as error:
            if mysql_code(error) not in despite:
                raise
            self._failure = None
            return False
        return True

    @property
    def now(self) -> int:
        """The database's time, as last read."""
        return self._now or self.read_clock()

    def read_clock(self) -> int:
        """Send what is queued, and read the time after it: so after any wait for its locks."""
        self._now = int(self.rows(_NOW)[0][0])
        return self._now

    def flush(self, *, commit: bool = False) -> None:
        if self._failure:  # Somebody caught it. What was lost with it must not be committed around.
            raise self._failure
        try:
            self._queue_collected()
            statements, self._queued = self._queued, []
            self._send(statements, commit)
        except BaseException as error:
            self._failure = error
            raise

    def _note_write(self, size: int) -> None:
        self._rows += 1
        self._bytes += size
        if size + PACKET_MARGIN > self._max_packet:
            self._failure = too_large(size, self._max_packet)
            raise self._failure
        if self.shared and (self._rows > _SHARED_ROWS or self._bytes > _SHARED_BYTES):
            self._failure = Busy()
            raise self._failure

    def _queue_collected(self) -> None:
        collected, self._collected = self._collected, {}
        most_bytes = min(_STATEMENT_BYTES, self._max_packet // 4)
        for table, entries in collected.items():
            deleted: list[Hashable] = []
            batches: list[list[Row]] = []
            total = 0
            for key, (row, size) in entries.items():
                if row is None:
                    deleted.append(key)
                elif batches and (total := total + size) < most_bytes and len(batches[-1]) < _STATEMENT_ROWS:
                    batches[-1].append(row)
                else:
                    batches.append([row])
                    total = size
            for batch in batches:
                self._queued.append(Statement(*self.dialect.bind_rows(table, batch)))
            for start in range(0, len(deleted), _STATEMENT_ROWS):
                assert table.delete
                self.run(table.delete, job_rows=deleted[start : start + _STATEMENT_ROWS])

    def _send(self, statements: list[Statement], commit: bool) -> None:
        for statement in statements:
            self._cursor.execute(statement.text, statement.parameters)
            self._collect_result(statement)
        if commit:
            self.committing = True
            self._connection.commit()
            self._send(self.after_commit, commit=False)

    def _collect_result(self, statement: Statement) -> None:
        if statement.reads:
            statement.rows = self._cursor.fetchall()
            statement.count = len(statement.rows)
        else:
            statement.count, statement.new_id = self._cursor.rowcount, self._cursor.lastrowid


def too_large(size: int, max_packet: int) -> UnstorableValue:
    """The server answers an oversized packet by hanging up, which would be retried for ever."""
    return UnstorableValue(
        f"A write of {size:,} bytes does not fit the database's max_allowed_packet of {max_packet:,}. "
        "Raise that, or store less."
    )
