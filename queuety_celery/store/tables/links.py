"""Who is waiting for whom. A link lasts as long as the step that waits."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ..db.sql import Rows, Sql
from ..db.transaction import Statement, Transaction


class Link(NamedTuple):
    target_id: int
    slot: int
    seen: str | None = None  # The target's outcome, as the waiter's tally has counted it.
    retries: int = 0  # A failure from before this retry of the target is old news.


_INSERT = Rows("links", "workflow_id target_id slot seen retries queue priority")
_ALL = Sql("SELECT target_id, slot, seen, retries FROM {links} WHERE workflow_id = :workflow_id")
_ONE = Sql(_ALL.text + " AND target_id = :target_id")
_AT = Sql(_ALL.text + " AND slot IN [slots]")
_UPDATE = Sql("""
    UPDATE {links} SET seen = :seen, retries = :retries
    WHERE workflow_id = :workflow_id AND target_id = :target_id
""")
_CLEAR = Sql("DELETE FROM {links} WHERE workflow_id = :workflow_id")
_DELETE = Sql(_CLEAR.text + " AND target_id = :target_id")
_ANY_OPEN = Sql("SELECT 1 FROM {links} WHERE workflow_id = :workflow_id AND seen IS NULL LIMIT 1")
_WAITERS = Sql("SELECT target_id, workflow_id, queue, priority FROM {links} WHERE target_id IN [ids]")


def add(tx: Transaction, workflow_id: int, links: Iterable[Link], queue: str, priority: int) -> None:
    for link in links:
        tx.put(_INSERT, (workflow_id, *link, queue.encode(), priority), size=len(queue))


def of(tx: Transaction, workflow_id: int) -> list[Link]:
    return sorted((Link(*row) for row in tx.rows(_ALL, workflow_id=workflow_id)), key=lambda link: link.slot)


def find(tx: Transaction, workflow_id: int, target_id: int) -> Link | None:
    row = tx.row(_ONE, workflow_id=workflow_id, target_id=target_id)
    return Link(*row) if row else None


def at(tx: Transaction, workflow_id: int, slots: list[int]) -> list[Link]:
    return [Link(*row) for row in tx.rows(_AT, workflow_id=workflow_id, slots=slots)]


def any_open(tx: Transaction, workflow_id: int) -> bool:
    return bool(tx.rows(_ANY_OPEN, workflow_id=workflow_id))


def update(tx: Transaction, workflow_id: int, link: Link) -> None:
    tx.run(_UPDATE, workflow_id=workflow_id, **link._asdict())


def delete(tx: Transaction, workflow_id: int, target_id: int) -> None:
    tx.run(_DELETE, workflow_id=workflow_id, target_id=target_id)


def clear(tx: Transaction, workflow_id: int) -> None:
    tx.run(_CLEAR, workflow_id=workflow_id)


def read_to(tx: Transaction, target_ids: Iterable[int]) -> Statement:
    """Each of its rows begins with a link's target and its waiter."""
    return tx.run(_WAITERS, ids=target_ids)


def waiters(tx: Transaction, target_ids: Iterable[int]) -> Iterator[tuple[int, int, str, int]]:
    """Each link to these workflows: its target, and the waiter's id, queue and priority."""
    for target_id, waiter_id, queue, priority in tx.rows(_WAITERS, ids=target_ids):
        yield target_id, waiter_id, queue.decode(), priority
