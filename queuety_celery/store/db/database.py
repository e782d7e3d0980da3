"""The only place that commits, retries after a fault, and sends the hints."""

import logging
import math
import random
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from sqlalchemy import Connection

from ...errors import ConfigurationError, DatabaseUnavailable
from ...processes import PerProcess
from ...settings import Settings
from ..schema import versioning
from ..tables import history
from .connections import open_pools, parse_url
from .faults import Conflict, Fault, classify, driver_error
from .pipelining import BatchedReads, BatchedTransaction
from .sql import Dialect
from .transaction import Hint, Transaction

T = TypeVar("T")
log = logging.getLogger("queuety_celery")

FOR_EVER = math.inf
_PATIENCE = 3.0
# Alembic keeps its context in module globals, so one thread at a time may use it.
_schema_lock = PerProcess(threading.Lock)


class Database:
    def __init__(self, settings: Settings, send_hints: Callable[[Sequence[Hint]], None]) -> None:
        self.settings = settings
        self.send_hints = send_hints
        self.url = parse_url(settings.database_url)
        self.dialect = Dialect(sqlite=self.url.get_backend_name() == "sqlite", prefix=settings.table_prefix)
        self.pools = PerProcess(lambda: open_pools(self.url, settings))
        self._max_packet = 0

    def transact(
        self, work: Callable[[Transaction], T], *, patience: float = _PATIENCE, pool: str = "transactions"
    ) -> T:
        """Run `work` in a transaction that commits exactly once, then send its hints.

        `work` is called again after a fault, until the database has been away for `patience` seconds.
        """
        in_doubt: list[tuple[Transaction, T]] = []
        # If no history can show whether a commit landed, its hints go out anyway: stale ones do no harm.
        hints: list[Hint] = []

        def attempt(tx: Transaction) -> tuple[Transaction, T]:
            for earlier, result in in_doubt:
                if history.shows(tx, earlier):
                    tx.commit()
                    return earlier, result
            result = work(tx)
            try:
                tx.commit()
            except Exception as error:
                if tx.committing and classify(error) is Fault.AWAY:
                    if tx.witness:
                        in_doubt.append((tx, result))
                    else:
                        hints.extend(tx.hints)
                raise
            return tx, result

        try:
            committed, result = self.persist(lambda: self._borrow(pool, attempt, writes=True), patience)
            hints += committed.hints
        except DatabaseUnavailable as error:
            if in_doubt:
                doubt = "The change may have been committed: check, or repeat it with its idempotency key."
                raise DatabaseUnavailable(f"{error} {doubt}") from error.__cause__
            raise
        finally:
            if hints:
                self.send_hints(hints)
        return result

    def read(self, work: Callable[[Transaction], T], *, patience: float = _PATIENCE) -> T:
        return self.persist(lambda: self._borrow("transactions", work, writes=False), patience)

    def join(self, connection: Any) -> Transaction:
        """Our statements inside the open transaction of somebody else's DB-API connection."""
        self.prepare()
        return Transaction(connection, self.dialect, self._max_packet)

    def prepare(self) -> None:
        if not self._max_packet:
            self.persist(self._prepare, _PATIENCE)

    def migrate(self) -> None:
        self.persist(lambda: self._prepare(versioning.migrate), _PATIENCE)

    def close(self) -> None:
        self.pools.get().close()

    def _prepare(self, tables: Callable[[Connection, str], None] = versioning.ensure) -> None:
        # This pool has time-outs, so a server that accepts and never answers cannot hang us.
        self.pools.get().transactions.take().close()
        with _schema_lock.get(), self.pools.get().handlers.connect() as connection:
            max_packet = versioning.check_server(connection)
            self.dialect.mariadb = getattr(connection.dialect, "is_mariadb", False)
            tables(connection, self.settings.table_prefix)
        self.pools.get().handlers.dispose()
        self._max_packet = max_packet

    def _borrow(self, pool: str, work: Callable[[Transaction], T], *, writes: bool) -> T:
        if not self._max_packet:
            self._prepare()
        lender = getattr(self.pools.get(), pool)
        pooled = lender.take()
        connection = pooled.dbapi_connection
        try:
            kind = Transaction if self.dialect.sqlite else BatchedTransaction if writes else BatchedReads
            if self.dialect.sqlite:
                connection.execute("BEGIN IMMEDIATE" if writes else "BEGIN")
            result = work(kind(connection, self.dialect, self._max_packet))
            if self.dialect.sqlite and not writes:
                connection.rollback()
            return result
        except BaseException as error:
            fault = classify(error)
            # Anything else may have struck in mid-conversation (a signal, a time limit).
            orderly = fault is Fault.CONTENTION or type(error).__module__.startswith("queuety_celery")
            if not ((orderly or self.dialect.sqlite) and _rolled_back(connection)):
                pooled.invalidate()
            if fault is Fault.AWAY:  # Its idle siblings are likely dead too.
                lender.dispose()
            raise
        finally:
            lender.give_back(pooled)

    def persist(self, attempt: Callable[[], T], patience: float) -> T:
        first_fault, pause = None, 0.0
        while True:
            try:
                return attempt()
            except Conflict:
                raise
            except Exception as error:
                if (fault := classify(error)) is None:
                    raise
                first_fault = first_fault or time.monotonic()
                # A frozen process keeps its locks for as long as a lease.
                limit = patience + (self.settings.lease_seconds if fault is Fault.CONTENTION else 0)
                hopeless = fault is Fault.REFUSED and patience != FOR_EVER
                if hopeless or time.monotonic() - first_fault > limit or (_silent(error) and limit < 20):
                    raise self._explain(error, fault) from error
                if 0.1 < pause < 0.2:
                    log.warning("Waiting for the database at %s: %s", self.address, driver_error(error))
            time.sleep(pause * random.uniform(0.5, 1))
            pause = min(pause * 2 or 0.005, 0.25)

    @property
    def address(self) -> str:
        # The query can hold a password too.
        return self.url.set(query={}).render_as_string(hide_password=True)

    def _explain(self, error: BaseException, fault: Fault) -> Exception:
        cause = driver_error(error)
        if fault is Fault.REFUSED:
            return ConfigurationError(
                f"The database at {self.address} refused us: {cause}. Check that it exists, and that "
                "database_url names a user who may create, read and write its tables."
            )
        if fault is Fault.CONTENTION:
            return DatabaseUnavailable(
                f"The database at {self.address} stayed locked: {cause}. Look for a transaction left open."
            )
        return DatabaseUnavailable(
            f"The database at {self.address} cannot be reached: {cause}. "
            "Check that the server is running and that database_url is right."
        )


def _rolled_back(connection: Any) -> bool:
    try:
        connection.rollback()
    except Exception:
        return False
    return True


def _silent(error: BaseException) -> bool:
    """Whether a time-out has already used up more than a caller's patience."""
    return isinstance(driver_error(error).__context__, TimeoutError)
