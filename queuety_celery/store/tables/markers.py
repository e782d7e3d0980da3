"""For each queue, the series of markers that have been sent down it, none of which has arrived."""

from typing import NamedTuple

from ..db.sql import Sql
from ..db.transaction import Transaction


class Series(NamedTuple):
    first_at: int
    last_at: int


_ALL = Sql("SELECT queue, first_at, last_at FROM {markers}")
_ADD = Sql("""
    INSERT INTO {markers} (queue, first_at, last_at) VALUES (:queue, :at, :at) {or_update} last_at = :at
""")
_END = Sql("DELETE FROM {markers} WHERE queue = :queue AND first_at <= :at")


def under_way(tx: Transaction) -> dict[str, Series]:
    return {queue.decode(): Series(*times) for queue, *times in tx.rows(_ALL)}


def add(tx: Transaction, queue: str, at: int) -> None:
    tx.run(_ADD, queue=queue.encode(), at=at)


def end_series(tx: Transaction, queue: str, begun_by: int) -> None:
    tx.run(_END, queue=queue.encode(), at=begun_by)
