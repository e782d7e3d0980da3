"""What is fixed when a workflow starts, and may be large: its signatures' arguments, and its headers."""

from ..db.sql import Rows, Sql, pack, unpack
from ..db.transaction import Transaction

_ADD = Rows("constants", "workflow_id bound headers")
_BOUND = Sql("SELECT bound FROM {constants} WHERE workflow_id = :workflow_id")
_HEADERS = Sql("SELECT headers FROM {constants} WHERE workflow_id = :workflow_id")


def add(tx: Transaction, workflow_id: int, bound: str | None, headers: str | None) -> None:
    if bound or headers:
        tx.put(
            _ADD, (workflow_id, bound and pack(bound), headers), size=len(bound or "") + len(headers or "")
        )


def bound(tx: Transaction, workflow_id: int) -> str | None:
    row = tx.row(_BOUND, workflow_id=workflow_id)
    return unpack(row[0]) if row and row[0] else None


def headers(tx: Transaction, workflow_id: int) -> str | None:
    row = tx.row(_HEADERS, workflow_id=workflow_id)
    return row[0] if row else None
