"""What a database error means for the transaction that met it, and for a caller."""

import re
import sqlite3
from enum import Enum, auto

from sqlalchemy import exc

from ...errors import ConfigurationError, DatabaseUnavailable, QueuetyError


class Fault(Enum):
    CONTENTION = auto()  # Try again on the same connection.
    AWAY = auto()  # Try again on a new one. A COMMIT under way may or may not have landed.
    UNKNOWN = auto()  # Every error that is not listed. Like AWAY, but it may be one statement's alone.
    REFUSED = auto()  # The server will not serve us until somebody changes something.
    PERMANENT = auto()  # The same statement would fail in the same way.

    @property
    def leaves_doubt(self) -> bool:
        return self in (Fault.AWAY, Fault.UNKNOWN)


class Conflict(Exception):
    """The job's lease is gone, so nothing may be written for it."""


class Busy(Exception):
    """A transaction that others depend on would have to wait, or has grown too large."""


class UnusableUrl(ConfigurationError):
    """No connection can be opened with the URL's options, or with the files that they name."""


_DRIVERS = ("pymysql", "MySQLdb", "asyncmy", "mysql.connector")
_MISSING_TABLES = (1054, 1146)  # Also for a moment, while a dump is being restored.
_TLS_REQUIRED = (2061, 3159)
_UNSENT = -1
_BY_CODE = {
    **dict.fromkeys((1020, 1205, 1213, 1412, 3058), Fault.CONTENTION),
    **dict.fromkeys((0, 1040, 1047, 1053, 1152, 1158, 1159, 1160, 1161, 1203, 1226, 1317), Fault.AWAY),
    **dict.fromkeys((1927, 2002, 2003, 2005, 2006, 2013, 2014, 2026, 2045, 2055, 4031), Fault.AWAY),
    **dict.fromkeys((1290, 1792, 1836, 3032), Fault.AWAY),  # Read-only or offline, as in a failover.
    **dict.fromkeys((3100, 3101), Fault.AWAY),  # Group Replication has not taken the commit.
    **dict.fromkeys((9001, 9002), Fault.AWAY),  # ProxySQL has no server to send it to.
    **dict.fromkeys((1021, 1030, 1114, 1180), Fault.AWAY),  # Its disk is full or failing.
    **dict.fromkeys((1044, 1045, 1049, 1129, 1130, 1142, 1143, 1227, 1251, 1698, 2059), Fault.REFUSED),
    1524: Fault.REFUSED,  # MySQL 8.4 gives an unknown user a plugin at random, which may not be loaded.
    **dict.fromkeys((1820, 1862, 3118, 3955, 4151), Fault.REFUSED),  # An expired or locked account.
    **dict.fromkeys(_MISSING_TABLES + _TLS_REQUIRED, Fault.REFUSED),
    **dict.fromkeys((1048, 1062, 1364, 1451, 1452, 3819, 4025), Fault.PERMANENT),  # A constraint.
    **dict.fromkeys((1264, 1265, 1292, 1300, 1366, 1406, 1690), Fault.PERMANENT),  # A value.
    **dict.fromkeys((1118, 1153, 1197, 1301, 2020), Fault.PERMANENT),  # Too large.
    **dict.fromkeys((1064, 1149, 1235, 1267, 1305, _UNSENT), Fault.PERMANENT),  # The statement itself.
}
_BY_SQLITE_CODE = {
    **dict.fromkeys((sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED), Fault.CONTENTION),
    **dict.fromkeys((sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR), Fault.AWAY),
    **dict.fromkeys((sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_READONLY), Fault.REFUSED),
    **dict.fromkeys((sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_CORRUPT), Fault.REFUSED),
    **dict.fromkeys((sqlite3.SQLITE_ERROR, sqlite3.SQLITE_CONSTRAINT), Fault.PERMANENT),
    **dict.fromkeys((sqlite3.SQLITE_TOOBIG, sqlite3.SQLITE_MISMATCH, sqlite3.SQLITE_MISUSE), Fault.PERMANENT),
}
# The drivers give a failed handshake the numbers of a connection that was lost.
_TLS_FAILURE = re.compile(r"certificate[ _]|unknown[ _]ca|SSL is required|verification fail", re.IGNORECASE)


def driver_error(error: BaseException) -> BaseException:
    """SQLAlchemy and Django each wrap it in one of their own."""
    if isinstance(error, exc.DBAPIError):
        return error.orig or error
    return (error.__cause__ or error) if type(error).__module__ == "django.db.utils" else error


def mysql_code(error: BaseException) -> int | None:
    error = driver_error(error)
    if not type(error).__module__.startswith(_DRIVERS):
        return None
    if error.args and isinstance(error.args[0], int):
        return error.args[0]
    # PyMySQL gives no number to a broken conversation, or to a value that it cannot send.
    broken = type(error).__name__ in ("InternalError", "InterfaceError", "OperationalError")
    return 0 if broken else _UNSENT


def classify(error: BaseException) -> Fault | None:
    """None for an error that did not come from the database."""
    if isinstance(error, exc.TimeoutError):  # Every pooled connection is busy.
        return Fault.CONTENTION
    if isinstance(error, UnusableUrl) or _about_tls(error):
        return Fault.REFUSED
    if isinstance(cause := driver_error(error), sqlite3.Error):
        primary_code = getattr(cause, "sqlite_errorcode", sqlite3.SQLITE_MISUSE) & 0xFF
        return _BY_SQLITE_CODE.get(primary_code, Fault.UNKNOWN)
    code = mysql_code(error)
    return None if code is None else _BY_CODE.get(code, Fault.UNKNOWN)


def explain(error: BaseException, address: str) -> QueuetyError:
    """Our own error, for one that `classify` knows."""
    fault, cause, database = classify(error), driver_error(error), f"The database at {address}"
    if isinstance(error, UnusableUrl):
        return ConfigurationError(str(error))
    if mysql_code(error) in _TLS_REQUIRED:
        return ConfigurationError(f"{database} refused us: {cause}. Put ssl-mode=REQUIRED in database_url.")
    if _about_tls(error):
        return ConfigurationError(
            f"{database} did not pass the TLS handshake: {cause}. Check that the server offers TLS, that "
            "ssl_ca in database_url names the file of the CA that signed its certificate, and that the "
            "certificate names this host. ssl-mode=VERIFY_CA leaves the host name unchecked."
        )
    if mysql_code(error) in _MISSING_TABLES or str(cause).startswith("no such "):
        return ConfigurationError(
            f"{database} lacks tables or columns that this release needs: {cause}. "
            "Finish restoring it, or run `queuety migrate`."
        )
    match fault:
        case Fault.REFUSED:
            return ConfigurationError(
                f"{database} refused us: {cause}. Check that it exists, and that "
                "database_url names a user who may create, alter, read and write its tables."
            )
        case Fault.PERMANENT:
            return ConfigurationError(
                f"{database} rejected a statement: {cause}. "
                "Look for a limit on the server, or a change that somebody has made to our tables."
            )
        case Fault.CONTENTION:
            return DatabaseUnavailable(
                f"{database} stayed locked: {cause}. Look for a transaction left open."
            )
        case Fault.UNKNOWN:
            return DatabaseUnavailable(f"{database} answers with an error: {cause}. Check the server's log.")
    return DatabaseUnavailable(
        f"{database} cannot be reached: {cause}. "
        "Check that the server is running and that database_url is right."
    )


def _about_tls(error: BaseException) -> bool:
    return mysql_code(error) in (2003, 2013, 2026) and bool(_TLS_FAILURE.search(str(driver_error(error))))
