"""Keeping workflow ids from being given out twice, when a failover or a restore has lost commits.

The table's counter goes back with the rows. Whoever holds a lost id would then signal, cancel or wait for
a stranger's workflow. So the counter is moved on when it is behind an id that this process has seen, and
when the tables turn up on another server, which even a new process can tell.
"""

import logging
import re
from collections.abc import Sequence
from typing import NamedTuple

from .sql import SECOND, Sql
from .transaction import Statement, Transaction

log = logging.getLogger("queuety_celery")

# Nobody knows how many ids were lost. The allowance grows with the age of the tables, so that a backup
# which is restored a second time also gets past the ids that followed the first.
_LEAST_GAP = 1_000_000
_IDS_PER_SECOND = 1_000

# MySQL caches the counter that information_schema shows, for a day.
_COUNTER = Sql("SHOW CREATE TABLE {workflows}")
_SQLITE_COUNTER = Sql("SELECT seq FROM sqlite_sequence WHERE '`' || name || '`' = '{workflows}'")
_SERVER = Sql("SELECT EXISTS (SELECT 1 FROM {server} WHERE identity <> {server_identity}), {read_only}")
_ADOPT = Sql("UPDATE {server} SET identity = {server_identity} WHERE identity <> {server_identity}")
_AGES = Sql("""
    SELECT {now} - (SELECT created_at FROM {workflows} ORDER BY id DESC LIMIT 1),
           {now} - (SELECT MAX(ran_at) FROM {reconciler})
""")
_PLACEHOLDER = Sql("""
    {insert_new} INTO {workflows} (id, revision, record, state_patch, created_at, name, status, retries)
    VALUES (:id, 0, '', '', 0, '', '', 0)
""")
_DELETE = Sql("DELETE FROM {workflows} WHERE id = :id")


class Look(NamedTuple):
    """Queued reads, whose answers are there after a flush."""

    highest_seen: int
    counter: Statement
    server: Statement

    @property
    def last_id(self) -> int:
        return _last_id(self.counter)

    @property
    def behind(self) -> bool:
        return bool(self.server.rows[0][0]) or self.last_id < self.highest_seen

    @property
    def read_only(self) -> bool:
        return self.server.rows[0][1] not in (0, "OFF")


class WorkflowIds:
    """Read `highest` before the statement that it is compared with: other threads raise it meanwhile."""

    def __init__(self) -> None:
        self.highest = 0

    def saw(self, workflow_id: int) -> None:
        if workflow_id > self.highest:
            self.highest = workflow_id

    def look(self, tx: Transaction) -> Look:
        return Look(self.highest, _read_counter(tx), tx.run(_SERVER))

    def catch_up(self, tx: Transaction, *, restored: bool = False) -> None:
        # Of the processes that find another server, one changes the row. The others wait for its commit.
        highest, adopted, counter = self.highest, tx.run(_ADOPT), _read_counter(tx)
        tx.flush()
        if restored or adopted.count or _last_id(counter) < highest:
            _skip(tx, max(highest, _last_id(counter)))


def withdraw_if_reused(tx: Transaction, new_ids: Sequence[int], highest: int) -> bool:
    """Whether the workflows that were just inserted got old ids, and must be inserted again.

    This covers the second between two looks, in which a proxy may change servers under an open connection.
    """
    if min(new_ids, default=highest + 1) > highest:
        tx.newest_workflow = max(new_ids, default=tx.newest_workflow)
        return False
    for workflow_id in new_ids:
        tx.run(_DELETE, id=workflow_id)
    _skip(tx, highest)
    return True


def _skip(tx: Transaction, highest: int) -> None:
    """An insert moves the counter for good. ALTER TABLE would need a grant, and wait for every caller."""
    age = min((max(age, 0) for age in tx.rows(_AGES)[0] if age is not None), default=0)
    target = highest + _LEAST_GAP + int(age) * _IDS_PER_SECOND // SECOND
    if tx.count(_PLACEHOLDER, id=target):
        tx.run(_DELETE, id=target)
    log.warning(
        "The database has been restored or has failed over, and may have lost workflows. "
        "So that no id is used twice, new ones skip from %d to %d",
        *(highest + 1, target + 1),
    )


def _read_counter(tx: Transaction) -> Statement:
    return tx.run(_SQLITE_COUNTER if tx.dialect.sqlite else _COUNTER)


def _last_id(counter: Statement) -> int:
    match counter.rows:
        case [(int(last),)]:
            return last
        case [(_, str(table))] if found := re.search(r"\bAUTO_INCREMENT=(\d+)", table):
            return int(found[1]) - 1
    return 0
