"""Writing inside a caller's own transaction, which we never commit, roll back or retry."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from sqlalchemy import Connection, exc

from ...errors import InvalidArgument
from ...processes import PerProcess
from .database import Database
from .sql import Dialect, Rows, Sql
from .transaction import Row, Transaction
from .visibility import Watcher

T = TypeVar("T")

_IDENTITY = Sql("SELECT @@autocommit, @@hostname, @@port, DATABASE()")
_SQLITE_IDENTITY = Sql("SELECT 0, file FROM pragma_database_list WHERE name = 'main'")
_BEGIN = Sql("BEGIN")
_SAVEPOINT = Sql("SAVEPOINT queuety_call")
_UNDO = Sql("ROLLBACK TO SAVEPOINT queuety_call")
_RELEASE = Sql("RELEASE SAVEPOINT queuety_call")
_NO_SUCH_SAVEPOINT = 1305


@dataclass(frozen=True)
class Elsewhere:
    """An async connection: `run` calls a function, on its event loop, with the connection inside it."""

    run: Callable[[Callable[[Any], Any]], Any]


class _Lent(NamedTuple):
    driver_connection: Any
    vendor: str
    errors: AbstractContextManager[Any]  # Turns the driver's errors into those that the caller expects.
    autocommits: bool | None  # None: ask the database.


class _HexDialect(Dialect):
    """Writes bytes as literals, because aiomysql cannot bind them beside a recent PyMySQL."""

    def bind(self, sql: Sql, parameters: dict[str, Any]) -> tuple[str, Any]:
        text, bound = super().bind(sql, parameters)
        for name, value in bound.items():
            if isinstance(value, bytes):
                text = text.replace(f"%({name})s", f"X'{value.hex()}'")
        return text, {name: value for name, value in bound.items() if not isinstance(value, bytes)}

    def bind_rows(self, sql: Rows, rows: Sequence[Sequence[Any]]) -> tuple[str, Any]:
        text, values = super().bind_rows(sql, rows)
        places = tuple(f"X'{value.hex()}'" if isinstance(value, bytes) else "%s" for value in values)
        return text % places, tuple(value for value in values if not isinstance(value, bytes))


class Borrower:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._identity: Row = ()
        self._watcher = PerProcess(lambda: Watcher(database))

    def shares_transaction(self, connection: Any) -> bool:
        """Check that it is our database. False if it has no transaction for our writes to be part of."""
        self._database.prepare()
        autocommits, *theirs = _with(connection, self._identify)
        if tuple(theirs) != self._identity:  # Ours is read again, because a failover changes it.
            self._identity = tuple(self._database.read(self._read_identity)[1:])
        if tuple(theirs) != self._identity:
            raise self._another_database()
        return not autocommits

    def transact(self, connection: Any, work: Callable[[Transaction], T]) -> T:
        """`work` must only insert: the caller's snapshot may be old, and its locks are held for long."""

        def joined(lent: _Lent) -> tuple[Transaction, T]:
            tx = self._database.join(lent.driver_connection)
            if not tx.dialect.sqlite:
                tx.dialect = _HexDialect(sqlite=False, prefix=self._database.settings.table_prefix)
                tx.dialect.offset = self._database.dialect.offset
            elif not _in_transaction(lent):  # Or releasing the savepoint would commit.
                tx.run(_BEGIN)
            tx.count(_SAVEPOINT)
            try:
                self._database.check_version(tx)
                result = work(tx)
                tx.count(_RELEASE)
            except BaseException:
                # The caller may catch this and commit. A deadlock has taken the savepoint with it.
                with suppress(Exception):
                    self._database.join(lent.driver_connection).count(_UNDO)
                raise
            return tx, result

        tx, result = _with(connection, joined)
        self._watcher.get().hint_when_visible(tx)
        return result

    def close(self) -> None:
        self._watcher.get().close()

    def _identify(self, lent: _Lent) -> Row:
        if (lent.vendor == "sqlite") != self._database.dialect.sqlite or lent.vendor not in _VENDORS:
            raise self._another_database()
        tx = self._database.join(lent.driver_connection)
        autocommits, *identity = self._read_identity(tx)
        if lent.vendor == "sqlite":
            autocommits = lent.driver_connection.isolation_level is None and not _in_transaction(lent)
        elif autocommits:
            autocommits = not _keeps_savepoints(tx)
        return autocommits if lent.autocommits is None else lent.autocommits, *identity

    def _read_identity(self, tx: Transaction) -> Row:
        return tx.rows(_SQLITE_IDENTITY if tx.dialect.sqlite else _IDENTITY)[0]

    def _another_database(self) -> InvalidArgument:
        return InvalidArgument(
            f"connection= is not connected to the workflows' database, {self._database.address}, so the two "
            "cannot share a transaction. Dispatch on commit instead, with an idempotency key."
        )


_VENDORS = ("mysql", "mariadb", "sqlite")


def is_djangos(connection: object) -> bool:
    return hasattr(connection, "wrap_database_errors")


def _in_transaction(lent: _Lent) -> bool:
    return bool(getattr(lent.driver_connection, "driver_connection", lent.driver_connection).in_transaction)


def _keeps_savepoints(tx: Transaction) -> bool:
    """Whether a BEGIN has suspended autocommit. MySQL has no variable that says so."""
    tx.count(_SAVEPOINT)
    return tx.succeeds(_RELEASE, despite=[_NO_SUCH_SAVEPOINT])


def _with(connection: Any, use: Callable[[_Lent], T]) -> T:
    if isinstance(connection, Elsewhere):
        result: T = connection.run(lambda inner: _with(inner, use))
        return result
    lent = _lend(connection)
    with lent.errors:
        return use(lent)


def _lend(connection: Any) -> _Lent:
    if hasattr(connection, "run_sync"):
        raise InvalidArgument(
            "connection= is asynchronous. Use `await builder.adispatch(...)` or queuety.aio."
        )
    if is_djangos(connection):
        connection.ensure_connection()
        connection.validate_no_broken_transaction()
        errors = connection.wrap_database_errors
        return _Lent(connection.connection, connection.vendor, errors, connection.get_autocommit())
    if hasattr(connection, "get_bind"):  # A Session, or a scoped one.
        connection = connection.connection()
    if not isinstance(connection, Connection):
        raise InvalidArgument(
            "connection= takes a SQLAlchemy Connection or Session, or Django's connection, "
            f"not {type(connection).__name__}."
        )
    if not connection.in_transaction():  # Otherwise its commit() would do nothing.
        connection.begin()
    return _Lent(connection.connection.dbapi_connection, connection.dialect.name, _wrapping(connection), None)


@contextmanager
def _wrapping(connection: Connection) -> Iterator[None]:
    base = connection.dialect.loaded_dbapi.Error
    try:
        yield
    except base as error:
        raise exc.DBAPIError.instance(None, None, error, base, dialect=connection.dialect) from error
