"""What a database error means for the transaction that met it."""

import sqlite3
from enum import Enum, auto

from sqlalchemy import exc


class Fault(Enum):
    CONTENTION = auto()  # Try again on the same connection.
    AWAY = auto()  # Try again on a new one. A COMMIT under way may or may not have landed.
    REFUSED = auto()  # The server will not let us in until somebody changes something.


class Conflict(Exception):
    """The job's lease is gone, so nothing may be written for it."""


class Busy(Exception):
    """A transaction that others depend on would have to wait for a lock, or has grown too large."""


_BY_CODE = {
    **dict.fromkeys((1020, 1205, 1213, 3058), Fault.CONTENTION),
    **dict.fromkeys((0, 1040, 1047, 1053, 1152, 1158, 1159, 1160, 1161, 1203, 1226, 1317), Fault.AWAY),
    **dict.fromkeys((1927, 2002, 2003, 2005, 2006, 2013, 2014, 2026, 2045, 2055, 4031), Fault.AWAY),
    **dict.fromkeys((1290, 1792, 1836), Fault.AWAY),  # Read-only: a failover has moved the primary.
    **dict.fromkeys((1021, 1030, 1114, 1180), Fault.AWAY),  # Its disk is full or failing.
    **dict.fromkeys((1044, 1045, 1049, 1130, 1142, 1698), Fault.REFUSED),
    1524: Fault.REFUSED,  # MySQL 8.4 gives an unknown user a plugin at random, which may not be loaded.
    **dict.fromkeys((1820, 1862, 3118, 4151), Fault.REFUSED),  # An expired password, or a locked account.
}
_BY_SQLITE_CODE = {
    sqlite3.SQLITE_BUSY: Fault.CONTENTION,
    sqlite3.SQLITE_LOCKED: Fault.CONTENTION,
    sqlite3.SQLITE_FULL: Fault.AWAY,
    sqlite3.SQLITE_IOERR: Fault.AWAY,
    sqlite3.SQLITE_CANTOPEN: Fault.REFUSED,
    sqlite3.SQLITE_NOTADB: Fault.REFUSED,
    sqlite3.SQLITE_READONLY: Fault.REFUSED,
}


def driver_error(error: BaseException) -> BaseException:
    return error.orig if isinstance(error, exc.DBAPIError) and error.orig else error


def mysql_code(error: BaseException) -> int | None:
    error = driver_error(error)
    if not type(error).__module__.startswith(("pymysql", "MySQLdb")):
        return None
    # PyMySQL reports a broken conversation with a message and no number.
    if error.args and isinstance(error.args[0], int):
        return error.args[0]
    return 0 if type(error).__name__ in ("InternalError", "InterfaceError", "OperationalError") else None


def classify(error: BaseException) -> Fault | None:
    if isinstance(error, exc.TimeoutError):  # Every pooled connection is busy.
        return Fault.CONTENTION
    if isinstance(cause := driver_error(error), sqlite3.Error):
        return _BY_SQLITE_CODE.get(getattr(cause, "sqlite_errorcode", 0) & 0xFF)
    code = mysql_code(error)
    return None if code is None else _BY_CODE.get(code)
