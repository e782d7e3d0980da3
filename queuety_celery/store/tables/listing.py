"""Finding workflows by status, name, key or parent, newest first."""

from collections.abc import Collection, Iterable
from functools import cache

from ...errors import ConfigurationError
from ..db.sql import Sql
from ..db.transaction import Transaction
from .workflows import Listed, Workflow, WorkflowStatus, decode

_CONDITIONS = {
    "status": "status = :status",
    "name": "name = :name",
    "parent": "parent_id = :parent",
    "before": "id < :before",
    "key": "id IN (SELECT k.workflow_id FROM {keys} k WHERE k.name = :key AND k.scope >= :dispatch_scopes)",
}
_INDEXES = {frozenset({"status"}): "{by_status}", frozenset({"status", "name"}): "{by_name}"}
_COUNT = Sql("SELECT COUNT(*) FROM {workflows} WHERE status = :status")
_COUNT_NAMED = Sql(_COUNT.text + " AND name = :name")
_ROWS = Sql(
    "SELECT id, record, status, created_at, finished_at FROM {workflows} WHERE id IN [ids] ORDER BY id DESC"
)


@cache
def _ids(*filters: str) -> Sql:
    where = " AND ".join(_CONDITIONS[name] for name in filters) or "1 = 1"
    index = _INDEXES.get(frozenset(filters) - {"before"}, "")
    return Sql(f"SELECT id FROM {{workflows}} {index} WHERE {where} ORDER BY id DESC LIMIT :limit")


def find(
    tx: Transaction,
    *,
    status: WorkflowStatus | None,
    name: str | None,
    key: str | None,
    parent: int | None,
    before: int | None,
    limit: int,
) -> list[Listed]:
    given = {"name": name and name.encode(), "key": key and key.encode(), "parent": parent, "before": before}
    filters: dict[str, object] = {column: value for column, value in given.items() if value is not None}
    # The index by name is ordered within each status, so a name alone is one short probe per status.
    statuses = [status] if status else list(WorkflowStatus) if name else []
    probes = [filters | {"status": each.value} for each in statuses] or [filters]
    queries = [tx.run(_ids(*probe), limit=limit, dispatch_scopes=b"w", **probe) for probe in probes]
    tx.flush()
    # Ids first: rows with payloads are never sorted.
    ids = sorted({row[0] for query in queries for row in query.rows}, reverse=True)[:limit]
    return by_id(tx, ids)


def by_id(tx: Transaction, ids: Collection[int]) -> list[Listed]:
    listed = []
    for workflow_id, record, status, created_at, finished_at in tx.rows(_ROWS, ids=ids):
        try:
            workflow = decode(workflow_id, record)
        except ConfigurationError:  # It is listed as one whose definition cannot be found.
            outcome = WorkflowStatus(status) if finished_at else None
            workflow = Workflow(id=workflow_id, uid="", definition="", outcome=outcome)
        listed.append(Listed(workflow, created_at, finished_at, None))
    return listed


def count(tx: Transaction, statuses: Iterable[WorkflowStatus], name: str | None) -> dict[WorkflowStatus, int]:
    sql = _COUNT_NAMED if name else _COUNT
    queries = {status: tx.run(sql, status=status.value, name=name and name.encode()) for status in statuses}
    tx.flush()
    return {status: query.rows[0][0] for status, query in queries.items()}
