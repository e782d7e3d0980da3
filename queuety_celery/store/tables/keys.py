"""Idempotency keys. The primary key decides a race, and nothing here needs a rollback."""

from typing import NamedTuple

from ..db.sql import Sql
from ..db.transaction import Transaction


class Key(NamedTuple):
    name: bytes
    scope: bytes

    @classmethod
    def of_dispatch(cls, key: str, workflow_name: str) -> "Key":
        return cls(key.encode(), b"w" + workflow_name.encode())

    @classmethod
    def of_signal(cls, key: str, workflow_id: int) -> "Key":
        return cls(key.encode(), b"s%d" % workflow_id)


class Use(NamedTuple):
    workflow_id: int
    digest: str


_KEY = "name = :name AND scope = :scope"
_INSERT = Sql("""
    {insert_new} INTO {keys} (name, scope, digest, workflow_id) VALUES (:name, :scope, :digest, :workflow_id)
""")
_FIND = Sql("SELECT workflow_id, digest FROM {keys} WHERE " + _KEY)
_WINNER = Sql(_FIND.text + " {for_share}")
_ASSIGN = Sql("UPDATE {keys} SET workflow_id = :workflow_id WHERE " + _KEY)


def find(tx: Transaction, key: Key) -> Use | None:
    row = tx.row(_FIND, **key._asdict())
    return Use(*row) if row else None


def take(tx: Transaction, key: Key, digest: str, workflow_id: int | None = None) -> Use | None:
    """Take the key, or else return its earlier use."""
    while not tx.count(_INSERT, **key._asdict(), digest=digest, workflow_id=workflow_id):
        # A locking read, because a caller's REPEATABLE READ snapshot may be older than the winner.
        if row := tx.row(_WINNER, **key._asdict()):
            return Use(*row)
    return None


def assign(tx: Transaction, key: Key, workflow_id: int) -> None:
    tx.run(_ASSIGN, **key._asdict(), workflow_id=workflow_id)
