"""Statements: written once, rendered once per database, and run on a plain DB-API cursor."""

import re
import time
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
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
    "by_key": "FORCE INDEX (PRIMARY)",
    # Left to choose, MariaDB ignores a bound on the id, and walks to it from one end of the status.
    "by_status": "FORCE INDEX (`{prefix}workflows_by_status`)",
    "by_name": "FORCE INDEX (`{prefix}workflows_by_name`)",
}
# SQLite has one writer at a time, so it needs no row locks, and its clock is this machine's.
_SQLITE = dict.fromkeys(_MYSQL, "") | {"now": ":clock", "insert_new": "INSERT OR IGNORE"}


class Sql:
    """A statement with `{table}` and `{clause}` names, `:parameters`, and `[lists]` of integers."""

    def __init__(self, text: str, *, merges: bool = False) -> None:
        """`merges`: an INSERT whose results nobody reads, so that several in a row can be one."""
        self.text = " ".join(text.split())
        self.more_values = Sql(self.text.partition(" VALUES ")[2]) if merges else None
        self.reads = self.text.startswith("SELECT")
        self.lists: list[str] = re.findall(r"\[(\w+)]", self.text)


class Dialect:
    def __init__(self, *, sqlite: bool, prefix: str) -> None:
        self.sqlite = sqlite
        self.mariadb = False  # Known once connected.
        self.offset = 0  # How far a test has moved the clock.
        clauses = {name: text.format(prefix=prefix) for name, text in (_SQLITE if sqlite else _MYSQL).items()}
        self._names = clauses | {name: f"`{prefix}{name}`" for name in NAMES}
        self._rendered: dict[Sql, str] = {}

    def render(self, sql: Sql) -> str:
        if (text := self._rendered.get(sql)) is None:
            text = sql.text.format_map(self._names)
            self._rendered[sql] = text = text if self.sqlite else re.sub(r":(\w+)", r"%(\1)s", text)
        return text

    def bind(self, sql: Sql, parameters: dict[str, Any]) -> tuple[str, Mapping[str, Any]]:
        text = self.render(sql)
        for name in sql.lists:
            numbers = ",".join(f"{number:d}" for number in parameters.pop(name))
            text = text.replace(f"[{name}]", f"({numbers or 'NULL'})")
        parameters["clock"] = self.offset + (time.time_ns() // 1000 if self.sqlite else 0)
        return text, parameters

    def inline(self, sql: Sql, parameters: dict[str, Any]) -> str:
        """The statement with its values in it, for a MySQL session of our own."""
        text, bound = self.bind(sql, parameters)
        return text % {
            name: value if type(value) is int else _literal(value) for name, value in bound.items()
        }


def _literal(value: str | bytes | bool | None) -> str:
    """PyMySQL's own escaping goes character by character, and was a tenth of a step's Python.

    A string is our JSON or one of our words, and so ASCII; users' names come as bytes. With both characters
    doubled, no sql_mode lets it end early.
    """
    if isinstance(value, str):
        return "'" + value.replace("\\", "\\\\").replace("'", "''") + "'"
    if isinstance(value, bytes):
        return f"X'{value.hex()}'"
    return "NULL" if value is None else f"{value:d}"


def micros(seconds: float) -> int:
    return round(seconds * SECOND)


def timestamp(when: datetime) -> int:
    return (when - _EPOCH) // timedelta(microseconds=1)


def moment(timestamp: int) -> datetime:
    return _EPOCH + timedelta(microseconds=timestamp)


# Escaping can double a payload, past the server's packet limit. JSON text holds no control characters,
# so in a large payload three of them stand in for the characters that a driver would escape.
def pack(text: str) -> str:
    if len(text) < 16_384:
        return text
    return text.replace('"', "\x01").replace("\\", "\x02").replace("'", "\x03")


def unpack(text: str) -> str:
    return text.replace("\x01", '"').replace("\x02", "\\").replace("\x03", "'")
