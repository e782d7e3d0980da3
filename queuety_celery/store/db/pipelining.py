"""Sending a transaction's statements to MySQL together, in one round trip."""

from .transaction import Statement, Transaction

_PACKET_BYTES = 512 * 1024


class PipelinedTransaction(Transaction):
    """The connection must allow multiple statements. After one fails, the server drops the rest."""

    ends_each_trip = False

    def _send(self, statements: list[Statement], commit: bool) -> None:
        if commit or (statements and self.ends_each_trip):
            statements.append(Statement("COMMIT", None))
        if commit and self.after_commit:
            statements += *self.after_commit, Statement("COMMIT", None)
        texts: list[str] = []
        first = size = 0
        most = min(_PACKET_BYTES, self._max_packet // 2)
        self.committing = commit
        for statement in statements:
            text = self._cursor.mogrify(statement.text, statement.parameters)
            if texts and size + len(text) > most:
                self._round_trip(texts, statements[first : first + len(texts)])
                texts, first, size = [], first + len(texts), 0
            texts.append(text)
            size += len(text)
        if texts:
            self._round_trip(texts, statements[first:])

    def _round_trip(self, texts: list[str], statements: list[Statement]) -> None:
        self._cursor.execute(";".join(texts))
        for statement in statements:
            self._collect_result(statement)
            self._cursor.nextset()


class PipelinedReads(PipelinedTransaction):
    """Ends its transaction within each round trip, so that no closing one is needed."""

    ends_each_trip = True
