"""Sending a transaction's statements to MySQL together, so that a step boundary is one round trip."""

from .faults import Conflict, mysql_code
from .transaction import Statement, Transaction

_MAX_BATCH = 512 * 1024
# Overflows if the condition holds. The server then drops the rest of the batch, and with it the COMMIT.
_GUARD = "SET @queuety_guard = 9223372036854775807 + ({})"
_OUT_OF_RANGE = 1690


class BatchedTransaction(Transaction):
    """Sends what is queued as one packet. The connection must allow multiple statements."""

    def flush(self) -> None:
        self._send(self._take_queued())

    def commit(self) -> None:
        self._send(self._take_queued(), commit=True)

    def _send(self, statements: list[Statement], *, commit: bool = False) -> None:
        texts: list[str] = []
        results: list[Statement | None] = []  # One for each text; None where nothing is to be collected.
        failures: list[str] = []  # The conditions of the guard that comes next.
        size, previous = 0, None

        def guard() -> None:
            if failures:
                texts.append(_GUARD.format(" OR ".join(failures)))
                results.append(None)
                failures.clear()

        for statement in statements:
            sql, expected = statement.sql, statement.expected
            more = sql.more_values if sql is previous and size + statement.size < _MAX_BATCH else None
            text = self.dialect.inline(more or sql, statement.parameters)
            if expected is not None and sql.reads:
                failures.append(f"{'NOT ' if expected else ''}EXISTS ({text})")
                previous = None
                continue
            guard()
            if more:
                texts[-1] += f",{text}"
            else:
                if texts and size + len(text) > _MAX_BATCH:
                    self._round_trip(texts, results)
                    del texts[:], results[:]
                    size = 0
                texts.append(text)
                results.append(statement)
            if expected is not None:
                failures.append(f"ROW_COUNT() <> {expected}")
            size, previous = size + len(text), sql
        guard()
        if commit:
            self.committing = True
            texts.append("COMMIT")
            if self.dialect.mariadb and texts[2:]:
                # The server answers each statement in a packet of its own, and a block's writes in one.
                texts = [f"BEGIN NOT ATOMIC {';'.join(texts)};END"]
                results = [statement for statement in results if statement and statement.sql.reads]
        if texts:
            self._round_trip(texts, results)

    def _round_trip(self, texts: list[str], results: list[Statement | None]) -> None:
        try:
            self._cursor.execute(";".join(texts))
            for statement in results:
                if statement:
                    self._collect(statement)
                self._cursor.nextset()
        except Exception as error:
            if mysql_code(error) == _OUT_OF_RANGE:
                raise Conflict from None
            raise


class BatchedReads(BatchedTransaction):
    """Ends its transaction within each round trip, so that no closing one is needed."""

    def flush(self) -> None:
        if self._queued:
            self._send(self._take_queued(), commit=True)

    commit = flush
