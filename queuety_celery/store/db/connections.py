"""The connection pools, and how each session is set up."""

import atexit
import math
import os
import shutil
import tempfile
import threading
import weakref
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from typing import Any

from pymysql.constants import CLIENT
from sqlalchemy import URL, Dialect, Engine, create_engine, event, exc, make_url

from ...errors import ConfigurationError
from ...settings import Settings
from .faults import UnusableUrl
from .tls import Tls

_EXAMPLE = "such as mysql://user:password@host/database or sqlite:///flows.db"
_LOCK_WAIT_SECONDS = 5
_TRANSACTIONS = 10
_sqlite_pools: weakref.WeakSet["Pools"] = weakref.WeakSet()


def parse_url(given: str | None) -> URL:
    if not given:
        raise ConfigurationError(
            "No database_url is set. Pass database_url= to Queuety, or set QUEUETY_DATABASE_URL, or put "
            f"queuety_database_url in Celery's configuration: a URL {_EXAMPLE}. "
            "The queuety command finds your app's settings through -A."
        )
    try:
        url = make_url(given)
    except (exc.ArgumentError, ValueError):
        raise ConfigurationError(f"database_url cannot be parsed. Give a URL {_EXAMPLE}.") from None
    if "@" in (url.host or ""):  # The rest of the password would be shown as the host.
        raise ConfigurationError("The password in database_url has an '@'. Write it as %40.")
    backend, _, driver = url.drivername.partition("+")
    if backend == "sqlite" and driver in ("", "pysqlite"):
        return url.set(database=_scratch_file() if url.database in (None, "", ":memory:") else url.database)
    if backend not in ("mysql", "mariadb") or driver not in ("", "pymysql", "mysqldb"):
        raise ConfigurationError(
            f"database_url names {url.drivername}, but only MySQL and MariaDB (through pymysql or mysqldb) "
            f"and SQLite are supported. Give a URL {_EXAMPLE}."
        )
    if not url.database:
        raise ConfigurationError(f"database_url names no database. Give a URL {_EXAMPLE}.")
    url = url.difference_update_query(["reconnect"])  # Heroku's add-ons print it. We always reconnect.
    return url.set(drivername=f"mysql+{driver or 'pymysql'}").update_query_dict({"charset": "utf8mb4"})


def _scratch_file() -> str:
    """An in-memory database belongs to one connection, and we need several."""
    folder = tempfile.mkdtemp(prefix="queuety-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return os.path.join(folder, "flows.db")


@dataclass(eq=False)
class Pools:
    transactions: Engine
    handlers: Engine  # Runs users' SQL and our DDL: one statement at a time, and no time limit.
    # Lease renewals do not take one of these, so the pool always has a connection left for them. They
    # use an idle one if there is any, because the server may be refusing new ones.
    permits: threading.Semaphore = field(default_factory=lambda: threading.Semaphore(_TRANSACTIONS))

    def close(self) -> None:
        self.transactions.dispose()
        self.handlers.dispose()


def open_pools(url: URL, settings: Settings) -> Pools:
    if url.get_backend_name() == "sqlite":
        _sqlite_pools.add(pools := Pools(_sqlite(url), _sqlite(url)))
        return pools
    try:
        return Pools(
            _pipelining(url, settings), _mysql(url, {}, pool_size=2, max_overflow=-1, pool_pre_ping=True)
        )
    except ImportError as error:
        raise ConfigurationError(
            f"{error}. Install mysqlclient, or use a mysql:// URL for PyMySQL."
        ) from None
    except (TypeError, ValueError) as error:
        raise _bad_option(error) from None


def _mysql(url: URL, timeouts: dict[str, int], **pool: Any) -> Engine:
    defaults = {name: str(value) for name, value in ({"connect_timeout": 5} | timeouts).items()}
    tls, url = Tls.take_from(url.set(query={**defaults, **url.query}))
    # Given text, PyMySQL would send latin1. Other clients, and so the account, have the password in UTF-8.
    login = {"password": url.password.encode()} if url.password and url.get_driver_name() == "pymysql" else {}
    engine = create_engine(
        url, connect_args=login, isolation_level="READ COMMITTED", pool_use_lifo=True, **pool
    )

    @event.listens_for(engine, "do_connect")
    def connect(dialect: Dialect, _: object, arguments: list[Any], options: dict[str, Any]) -> Any:
        try:
            return tls.connect(url.get_driver_name(), partial(dialect.connect, *arguments, **options))
        except (TypeError, ValueError, NotImplementedError) as error:
            raise _bad_option(error) from None

    return engine


def _bad_option(error: Exception) -> UnusableUrl:
    return UnusableUrl(
        f"database_url has an option that the driver cannot use: {error}. Correct it, or leave it out."
    )


def _pipelining(url: URL, settings: Settings) -> Engine:
    flags = int(str(url.query.get("client_flag", 0))) | CLIENT.MULTI_STATEMENTS
    engine = _mysql(
        url.update_query_dict({"client_flag": str(flags)}),
        {"read_timeout": 20, "write_timeout": 20},
        pool_size=_TRANSACTIONS + 1,
        max_overflow=0,
        pool_reset_on_return=None,
    )

    if not hasattr(import_module(f"{engine.dialect.loaded_dbapi.__name__}.cursors").Cursor, "mogrify"):
        raise ConfigurationError(
            "This mysqlclient is too old. Install 2.2 or later, or use a mysql:// URL for PyMySQL."
        )

    @event.listens_for(engine, "connect")
    def set_up(connection: Any, _: object) -> None:
        # A process frozen inside a transaction must not keep its locks for much longer than its lease.
        idle = "idle_transaction_timeout" if "MariaDB" in connection.get_server_info() else "wait_timeout"
        connection.cursor().execute(
            f"SET SESSION {idle} = {max(math.ceil(settings.lease_seconds), 5)}, "
            f"innodb_lock_wait_timeout = {_LOCK_WAIT_SECONDS}, lock_wait_timeout = {_LOCK_WAIT_SECONDS}, "
            "sql_mode = 'STRICT_ALL_TABLES'"
        )

    return engine


def _sqlite(url: URL) -> Engine:
    arguments = {"isolation_level": None, "check_same_thread": False, "timeout": _LOCK_WAIT_SECONDS}
    engine = create_engine(url, connect_args=arguments, max_overflow=-1)
    event.listen(engine, "connect", lambda connection, _: connection.execute("PRAGMA journal_mode = WAL"))
    return engine


def _close_sqlite() -> None:
    """SQLite tracks its file locks per process, so a child must inherit no open connection."""
    for pools in list(_sqlite_pools):
        pools.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_close_sqlite)
