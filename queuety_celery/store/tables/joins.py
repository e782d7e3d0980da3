"""The tally of a workflow's open fan-out or wait. It changes often, so it sits apart from any payload."""

from dataclasses import dataclass

from ..db.sql import Sql
from ..db.transaction import Transaction


@dataclass
class Tally:
    total: int
    started: int = 0  # Parts below this index have been given a job or a child.
    claimed: int = 0
    succeeded: int = 0
    failed: int = 0
    size: int = 0  # The least that the state will take once the outcome is in it.
    opened_at: int = 0
    to_retry: int = 0  # Of the failed: those that a retry will run again, when there is room.

    @property
    def ended(self) -> int:
        return self.succeeded + self.failed

    @property
    def under_way(self) -> int:
        return self.started - self.ended


_INSERT = Sql("""
    INSERT INTO {joins} (workflow_id, total, started, claimed, succeeded, failed, size, opened_at, to_retry)
    VALUES (:workflow_id, :total, :started, :claimed, :succeeded, :failed, :size, :opened_at, :to_retry)
""")
_LOAD = Sql("""
    SELECT total, started, claimed, succeeded, failed, size, opened_at, to_retry FROM {joins}
    WHERE workflow_id = :workflow_id
""")
_SAVE = Sql("""
    UPDATE {joins}
    SET started = :started, claimed = :claimed, succeeded = :succeeded, failed = :failed, size = :size,
        opened_at = :opened_at, to_retry = :to_retry
    WHERE workflow_id = :workflow_id
""")
_DELETE = Sql("DELETE FROM {joins} WHERE workflow_id = :workflow_id")


def add(tx: Transaction, workflow_id: int, tally: Tally) -> None:
    tx.run(_INSERT, workflow_id=workflow_id, **vars(tally))


def load(tx: Transaction, workflow_id: int) -> Tally | None:
    row = tx.row(_LOAD, workflow_id=workflow_id)
    return Tally(*row) if row else None


def save(tx: Transaction, workflow_id: int, tally: Tally) -> None:
    tx.run(_SAVE, workflow_id=workflow_id, **vars(tally))


def clear(tx: Transaction, workflow_id: int) -> None:
    tx.run(_DELETE, workflow_id=workflow_id)
