"""Statements: written once, rendered once per database, and run on a plain DB-API cursor."""

import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from datetime import UTC, datetime, timedelta
from itertools import chain
from typing import Any

from ..schema.metadata import NAMES

SECOND = 1_000_000
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)

_MYSQL = {
    # UTC_TIMESTAMP ignores the session's time zone, which on a caller's connection is not ours to set.
    "now": "(TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6)) + :clock)",
    "for_update": "FOR UPDATE",
    "for_share": "LOCK IN SHARE MODE",
    "skip_locked": "FOR UPDATE SKIP LOCKED",
    "insert_new": "INSERT IGNORE",
    # Left to choose, the server may scan a small table, and wait at rows that others have locked.
    "by_key": "FORCE INDEX (PRIMARY)",
    # A DELETE scans in spite of FORCE INDEX, unless a join leads it from key to key.
    "delete_jobs_in": "DELETE `{prefix}jobs` FROM",
    "joined_by_key": "k STRAIGHT_JOIN `{prefix}jobs` FORCE INDEX (PRIMARY) ON workflow_id = w AND slot = s",
    "by_lane": "FORCE INDEX (`{prefix}jobs_by_lane`)",
    # Left to choose, MariaDB ignores a bound on the id, and walks to it from one end of the status.
    "by_status": "FORCE INDEX (`{prefix}workflows_by_status`)",
    "by_name": "FORCE INDEX (`{prefix}workflows_by_name`)",
    "signals_by_name": "FORCE INDEX (`{prefix}signals_by_name`)",
    "signals_by_unlocked": "FORCE INDEX (`{prefix}signals_by_unlocked`)",
    "or_update": "ON DUPLICATE KEY UPDATE",
    "read_only": "@@read_only",
    # MariaDB has no server_uuid, and skips that comment.
    "server_identity": "CONCAT(@@server_id /*!80000 , ' ', @@server_uuid */)",
}
# SQLite has one writer at a time, so it needs no row locks, and its clock is this machine's.
_SQLITE = dict.fromkeys(_MYSQL, "") | {
    "now": ":clock",
    "insert_new": "INSERT OR IGNORE",
    "delete_jobs_in": "DELETE FROM `{prefix}jobs` WHERE (workflow_id, slot) IN (SELECT w, s FROM",
    "joined_by_key": ")",
    "or_update": "ON CONFLICT DO UPDATE SET",
    "read_only": "0",
    "server_identity": "''",
}


class Sql:
    """A statement with `{table}` and `{clause}` names, `:parameters`, and `[lists]` of integers.

    `[job_keys]` is a condition that matches a list of jobs, each given as (workflow_id, slot), and
    `[job_rows]` is such a list as a table.
    """

    def __init__(self, text: str) -> None:
        self.text = " ".join(text.split())
        self.reads = self.text.startswith(("SELECT", "SHOW"))
        self.lists: list[str] = list(dict.fromkeys(re.findall(r"\[(\w+)]", self.text)))


class Rows(Sql):
    """One INSERT for all the rows that a transaction puts into a table.

    With `update`, a row that exists gets the new values of those columns. `first` is an assignment that
    precedes theirs, and `delete` removes the rows that were put as None.
    """

    def __init__(
        self, table: str, columns: str, *, update: str = "", first: str = "", delete: Sql | None = None
    ) -> None:
        changes = [*filter(None, [first]), *(f"{name} = NEW({name})" for name in update.split())]
        upsert = f"{{or_update}} {', '.join(changes)}" if changes else ""
        super().__init__(f"INSERT INTO {{{table}}} ({', '.join(columns.split())}) VALUES <rows> {upsert}")
        self.delete = delete


class Dialect:
    def __init__(self, *, sqlite: bool, prefix: str) -> None:
        self.sqlite = sqlite
        self.offset = 0  # How far a test has moved the clock.
        clauses = {name: text.format(prefix=prefix) for name, text in (_SQLITE if sqlite else _MYSQL).items()}
        self._names = clauses | {name: f"`{prefix}{name}`" for name in (*NAMES, "version")}
        self._rendered: dict[Sql, str] = {}

    def bind(self, sql: Sql, parameters: dict[str, Any]) -> tuple[str, Any]:
        text = self._rendered.get(sql) or self._render(sql)
        for name in sql.lists:
            values = parameters.pop(name)
            text = text.replace(f"[{name}]", f"({_LISTS.get(name, _integers)(values) or 'NULL'})")
        parameters["clock"] = self.offset + (time.time_ns() // 1000 if self.sqlite else 0)
        return text, parameters

    def bind_rows(self, sql: Rows, rows: Sequence[Sequence[Any]]) -> tuple[str, Any]:
        row = f"({','.join(['?' if self.sqlite else '%s'] * len(rows[0]))})"
        text = self._rendered.get(sql) or self._render(sql)
        return text.replace("<rows>", ",".join([row] * len(rows))), tuple(chain.from_iterable(rows))

    def _render(self, sql: Sql) -> str:
        text = sql.text.format_map(self._names)
        text = re.sub(r"NEW\((\w+)\)", r"excluded.\1" if self.sqlite else r"VALUES(\1)", text)
        self._rendered[sql] = text = text if self.sqlite else re.sub(r":(\w+)", r"%(\1)s", text)
        return text


def _integers(values: Iterable[int]) -> str:
    return ",".join(map("{:d}".format, values))


def _table(job_keys: Iterable[tuple[int, int]]) -> str:
    return " UNION ALL ".join(f"SELECT {workflow_id:d} w, {slot:d} s" for workflow_id, slot in job_keys)


def _matching(job_keys: Iterable[tuple[int, int]]) -> str:
    """MariaDB does not use the primary key for a list of pairs in an UPDATE."""
    groups: defaultdict[str, list[str]] = defaultdict(list)
    for workflow_id, slot in job_keys:
        if slot == -1:  # The usual slot, which many workflows have in common.
            groups["slot = -1 AND workflow_id"].append(f"{workflow_id:d}")
        else:
            groups[f"workflow_id = {workflow_id:d} AND slot"].append(f"{slot:d}")
    return " OR ".join(map("{} IN ({})".format, groups, map(",".join, groups.values())))


_LISTS: dict[str, Callable[[Any], str]] = {"job_keys": _matching, "job_rows": _table}


def micros(seconds: float) -> int:
    return round(seconds * SECOND)


def timestamp(when: datetime) -> int:
    return (when - _EPOCH) // timedelta(microseconds=1)


def moment(timestamp: int) -> datetime:
    return _EPOCH + timedelta(microseconds=timestamp)


# Escaping can double a payload, and twice the default max_state_bytes is past MariaDB's default packet.
# JSON holds no control characters, so in a large payload three stand in for those that a driver escapes.
def pack(text: str) -> str:
    if len(text) < 16_384:
        return text
    return text.replace('"', "\x01").replace("\\", "\x02").replace("'", "\x03")


def unpack(text: str) -> str:
    return text.replace("\x01", '"').replace("\x02", "\\").replace("\x03", "'")
