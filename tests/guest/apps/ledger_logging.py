import logging

from tests.support import ledger


class LedgerHandler(logging.Handler):
    """Writes each structlog event to the ledger, under the event's name."""

    def emit(self, record):
        ledger.note(record.msg["event"], fields={name: str(value) for name, value in record.msg.items()})
