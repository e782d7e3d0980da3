"""The figures that an operator asks the database for."""

from typing import NamedTuple

from ..db.sql import SECOND, Sql
from ..db.transaction import Transaction
from . import due_jobs


class Backlog(NamedTuple):
    queue: str  # Empty for wherever Celery routes the engine's tasks.
    due: int
    oldest_seconds: float


_BACKLOG = Sql("""
    SELECT COUNT(*), {now} - MIN(due_at) FROM {jobs}
    WHERE phase = :phase AND queue = :queue AND priority = :priority AND due_at <= {now}
""")
_LEFT_FOR_OTHERS = Sql("""
    SELECT workflow_id FROM {jobs}
    WHERE phase = :phase AND queue = :queue AND priority = :priority AND due_at <= {now} + :horizon
      AND reason = 'handler' LIMIT 20
""")
# The record is read as text, since a JSON function would fail on a damaged one.
_ONE_OF_EACH_DEFINITION = Sql("""
    SELECT MAX(id) FROM (
        SELECT id, SUBSTR(record, INSTR(record, :field) + LENGTH(:field), 64) hash
        FROM {workflows} {by_status}
        WHERE status IN ('running', 'paused', 'waiting_for_signal', 'waiting_for_workflows') LIMIT 100000
    ) unfinished GROUP BY hash LIMIT 1000
""")
_FAILED_CLEANUPS = Sql(
    "SELECT id FROM {workflows} {by_status} WHERE status IN ('failed', 'cancelled') AND cleanup = 'failed'"
)
_VARIABLES = Sql("""
    SELECT @@version, @@innodb_flush_log_at_trx_commit, @@log_bin, @@sync_binlog, @@max_allowed_packet,
           @@max_connections, @@read_only
""")
_VARIABLE_NAMES = (
    *("version", "innodb_flush_log_at_trx_commit", "log_bin", "sync_binlog"),
    *("max_allowed_packet", "max_connections", "read_only"),
)
_SQLITE_VERSION = Sql("SELECT sqlite_version()")


def backlogs(tx: Transaction) -> list[Backlog]:
    by_queue: dict[str, Backlog] = {}
    for lane in due_jobs.waiting(tx):
        due, age = tx.rows(_BACKLOG, **due_jobs.probe(lane))[0]
        _, so_far, oldest = by_queue.get(lane.queue, (lane.queue, 0, 0.0))
        by_queue[lane.queue] = Backlog(lane.queue, so_far + due, max(oldest, (age or 0) / SECOND))
    return sorted(by_queue.values())


def left_for_other_workers(tx: Transaction, horizon: int) -> set[int]:
    """Some of the workflows whose job the last worker to see it did not know."""
    return {
        row[0]
        for lane in due_jobs.waiting(tx)
        for row in tx.rows(_LEFT_FOR_OTHERS, **due_jobs.probe(lane), horizon=horizon)
    }


def one_of_each_definition(tx: Transaction) -> set[int]:
    """An unfinished workflow of each definition. It looks at only so many, to answer within a second."""
    return {row[0] for row in tx.rows(_ONE_OF_EACH_DEFINITION, field='"definition":"')}


def failed_cleanups(tx: Transaction) -> list[int]:
    return sorted((row[0] for row in tx.rows(_FAILED_CLEANUPS)), reverse=True)


def server_variables(tx: Transaction) -> dict[str, object]:
    if tx.dialect.sqlite:
        return {"version": f"SQLite {tx.rows(_SQLITE_VERSION)[0][0]}"}
    return dict(zip(_VARIABLE_NAMES, tx.rows(_VARIABLES)[0], strict=True))
