"""Writing inside a caller's own transaction, which we never commit, roll back or retry."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from sqlalchemy import Connection, exc

from ...errors import DatabaseUnavailable, InvalidArgument, QueuetyError
from ...processes import PerProcess
from ..schema import versioning
from .database import Database
from .faults import Fault, classify, driver_error, explain
from .sql import Dialect, Rows, Sql
from .step_connection import StepConnection
from .transaction import Row, Transaction
from .visibility import Watcher

T = TypeVar("T")

_IDENTITY = Sql("SELECT @@autocommit, @@hostname, @@port, DATABASE(), @@version")
_SNAPSHOT_ISOLATION = Sql("SHOW VARIABLES WHERE variable_name = 'innodb_snapshot_isolation'")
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


class _CallersDialect(Dialect):
    """For a caller's MySQL session, whose driver and settings are not ours to choose.

    It writes bytes as literals, because aiomysql cannot bind them beside a recent PyMySQL.
    """

    def __init__(self, ours: Database, *, snapshot_isolation: bool) -> None:
        super().__init__(sqlite=False, prefix=ours.settings.table_prefix)
        self.offset = ours.dialect.offset
        self._snapshot_isolation = snapshot_isolation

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

    def _render(self, sql: Sql) -> str:
        """Under MariaDB's snapshot isolation, a key newer than the snapshot would roll the caller back."""
        text = super()._render(sql)
        if self._snapshot_isolation and sql not in (_SAVEPOINT, _UNDO):
            text = self._rendered[sql] = f"SET STATEMENT innodb_snapshot_isolation = OFF FOR {text}"
        return text


class Borrower:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._identity: Row = ()
        self._has_snapshot_isolation = False
        self._watcher = PerProcess(lambda: Watcher(database))

    def shares_transaction(self, connection: Any) -> bool:
        """Check that it is our database. False if it has no transaction for our writes to be part of."""
        self._database.prepare()
        autocommits, *theirs = self._with(connection, self._identify)
        if tuple(theirs) != self._identity:  # Ours is read again, because a failover changes it.
            self._database.read(self._identify_ours)
        if tuple(theirs) != self._identity:
            raise self._another_database()
        return not autocommits

    def transact(self, connection: Any, work: Callable[[Transaction], T]) -> T:
        """`work` must only insert: the caller's snapshot may be old, and its locks are held for long."""
        database = self._database

        def joined(lent: _Lent) -> tuple[Transaction, T]:
            tx = database.join(lent.driver_connection)
            if not tx.dialect.sqlite:
                tx.dialect = _CallersDialect(database, snapshot_isolation=self._has_snapshot_isolation)
            elif not _in_transaction(lent):  # Or releasing the savepoint would commit.
                tx.run(_BEGIN)
            tx.count(_SAVEPOINT)
            try:
                if tx.dialect.sqlite:  # On MySQL, each call has first read on a connection of ours.
                    versioning.check_compatible(tx)
                result = work(tx)
                if tx.dialect.sqlite:  # MySQL needs no round trip for it: the next savepoint replaces it.
                    tx.run(_RELEASE)
                tx.flush()
            except BaseException:
                # The caller may catch this and commit. A deadlock has taken the savepoint with it.
                with suppress(Exception):
                    database.join(lent.driver_connection).count(_UNDO)
                raise
            return tx, result

        tx, result = self._with(connection, joined)
        if not tx.dialect.sqlite:  # SQLite takes an id back if the caller rolls back.
            database.ids.saw(tx.newest_workflow)
        self._watcher.get().hint_when_visible(tx)
        return result

    def close(self) -> None:
        self._watcher.get().close()

    def _with(self, connection: Any, use: Callable[[_Lent], T]) -> T:
        if isinstance(connection, Elsewhere):
            result: T = connection.run(lambda inner: self._with(inner, use))
            return result
        try:
            lent = _lend(connection)
            with lent.errors:
                return use(lent)
        except Exception as error:
            if not (fault := classify(error)) or isinstance(error, QueuetyError):
                raise
            cause, ours = driver_error(error), explain(error, self._database.address)
            if fault not in (Fault.REFUSED, Fault.PERMANENT):
                ours = DatabaseUnavailable(
                    f"The transaction of connection= met a fault at {self._database.address}: {cause}. "
                    "Roll it back, and repeat all of it."
                )
            raise _as_both(ours, error) from cause

    def _identify_ours(self, tx: Transaction) -> None:
        self._has_snapshot_isolation = not tx.dialect.sqlite and bool(tx.rows(_SNAPSHOT_ISOLATION))
        self._identity = tuple(self._read_identity(tx)[1:])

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


def _as_both(ours: QueuetyError, theirs: Exception) -> Exception:
    """Our error, which the caller's own loop for deadlocks also takes for SQLAlchemy's or Django's."""
    members = {"__str__": lambda _: str(ours), "__reduce__": lambda _: ours.__reduce__()}
    kind = type(type(ours).__name__, (type(ours), type(theirs)), members | {"__module__": ours.__module__})
    both: Exception = Exception.__new__(kind, *theirs.args)
    vars(both).update(vars(theirs))
    return both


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
        if isinstance(connection, StepConnection):
            connection.note(error)
        if connection.dialect.is_disconnect(error, None, None):  # Or its rollback would fail in turn.
            connection.invalidate(error)
        raise exc.DBAPIError.instance(None, None, error, base, dialect=connection.dialect) from error
