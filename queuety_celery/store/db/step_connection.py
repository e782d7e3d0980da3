"""The transaction behind `current_step().connection`, which the step's boundary joins."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn, TypeVar

from sqlalchemy import Connection, event
from sqlalchemy.engine import ExceptionContext

from ...errors import StepError
from ..tables.jobs import Job
from . import commit_marker, sessions
from .database import FOR_EVER, Database
from .faults import Fault, classify, explain
from .sql import Sql
from .transaction import Transaction

T = TypeVar("T")

_BEGIN_WRITING = Sql("BEGIN IMMEDIATE")
_SAVEPOINT = Sql("SAVEPOINT queuety_step")
_RELEASE = Sql("RELEASE SAVEPOINT queuety_step")


class WritesLost(Exception):
    """A database fault took the handler's writes with it, so the handler must run again."""


class StepConnection(Connection):
    faulted = False

    def commit(self) -> NoReturn:
        raise StepError(
            "current_step().connection cannot be committed or rolled back: its writes commit with the "
            "step's result. Return to commit, raise to roll back, or use begin_nested()."
        )

    rollback = commit

    def note(self, error: BaseException) -> None:
        """Among a handler's own statements, an error that we do not know is the handler's."""
        self.faulted |= classify(error) in (Fault.CONTENTION, Fault.AWAY)

    def close(self) -> None:
        """The step closes it. So `with current_step().connection as connection:` loses nothing."""


def _note_fault(context: ExceptionContext) -> None:
    if isinstance(context.connection, StepConnection):
        context.connection.note(context.original_exception)


class StepTransaction:
    def __init__(self, database: Database, job: Job) -> None:
        self._database = database
        self._job = job
        database.persist(self._open, FOR_EVER)

    def _open(self) -> None:
        engine = self._database.pools.get().handlers
        if not event.contains(engine, "handle_error", _note_fault):
            event.listen(engine, "handle_error", _note_fault)
        self.connection = StepConnection(engine)
        try:
            self.connection.begin()
            self.driver_connection: Any = self.connection.connection.dbapi_connection
            tx = self._database.join(self.driver_connection)
            if tx.dialect.sqlite:
                tx.run(_BEGIN_WRITING)
            # A handler may swallow a deadlock, which rolled everything back. This savepoint goes with it.
            tx.run(_SAVEPOINT)
            sessions.mark(tx, self._job, marked=True)
            tx.flush()
        except BaseException:
            self.discard()
            raise
        event.listen(self.connection, "commit", StepConnection.commit)

    @property
    def faulted(self) -> bool:
        return self.connection.faulted

    def commit(self, boundary: Callable[[Transaction], T]) -> T:
        """Commit the handler's writes together with `boundary`, or neither. Then send the hints."""
        tx = self._join()
        try:
            result = boundary(tx)
            tx.flush(commit=True)
        except Exception as error:
            self.discard()
            if not (fault := classify(error)):
                raise
            if fault is Fault.PERMANENT:
                raise StepError(str(explain(error, self._database.address))) from error
            in_doubt = tx.committing and fault.leaves_doubt
            landed = partial(commit_marker.landed, earlier=tx)
            if not (in_doubt and self._database.transact(landed, patience=FOR_EVER)):
                raise WritesLost(str(error)) from error
        else:
            with suppress(Exception):  # It has committed. If this fails, `discard` drops the connection.
                sessions.mark(tx, self._job, marked=False)
                Connection.close(self.connection)
            self.discard()
        self._database.send_hints(tx.hints)
        return result

    def _join(self) -> Transaction:
        try:
            tx = self._database.join(self.driver_connection)
            tx.count(_RELEASE)
        except Exception as error:
            self.discard()
            if self.faulted or classify(error) not in (None, Fault.PERMANENT):
                raise WritesLost(str(error)) from error
            raise StepError(
                "The transaction of current_step().connection ended inside the handler, so its writes were "
                "not tied to the step. Do not run DDL, COMMIT or ROLLBACK on it."
            ) from error
        return tx

    def discard(self) -> None:
        """Roll back by hanging up, which works in whatever state the handler left the connection."""
        if not self.connection.closed:
            self.connection.invalidate()
            Connection.close(self.connection)
