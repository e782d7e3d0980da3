"""The only place that commits, retries after a fault, and sends the hints."""

import logging
import math
import random
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

from sqlalchemy import Connection, exc
from sqlalchemy.pool import PoolProxiedConnection

from ...errors import ConfigurationError, DatabaseUnavailable
from ...processes import PerProcess
from ...settings import Settings
from ..schema import versioning
from . import commit_marker
from .connections import open_pools, parse_url
from .faults import Busy, Fault, classify, driver_error, explain
from .pipelining import PipelinedReads, PipelinedTransaction
from .sql import Dialect, micros
from .transaction import PACKET_MARGIN, AnyHint, Transaction, too_large
from .workflow_ids import WorkflowIds

T = TypeVar("T")
log = logging.getLogger("queuety_celery")

FOR_EVER = math.inf
_PATIENCE = 3.0
_POOL_WAIT_SECONDS = 30
_OWN_HINTS = 8
_SHARED_TRIES = 8  # About half a second of an unknown error. Then each workflow is tried by itself.
_WARNING_SECONDS = 10
# Alembic keeps its context in module globals, so one thread at a time may use it.
_schema_lock = PerProcess(threading.Lock)


class Database:
    def __init__(self, settings: Settings, send_hints: Callable[[Sequence[AnyHint]], None]) -> None:
        self.settings = settings
        self.send_hints = send_hints
        self.url = parse_url(settings.database_url)
        self.dialect = Dialect(sqlite=self.url.get_backend_name() == "sqlite", prefix=settings.table_prefix)
        self.pools = PerProcess(lambda: open_pools(self.url, settings))
        self.max_packet = 0  # Known once connected.
        self.own_hints = _OWN_HINTS if settings.burst_seconds else math.inf
        self.late = micros(settings.burst_seconds)  # A job that has waited longer shows a backlog.
        self.ids = WorkflowIds()
        self._checked_at = self._warned_at = -math.inf

    def transact(
        self,
        work: Callable[[Transaction], T],
        *,
        patience: float = _PATIENCE,
        waits: bool = True,
        renewal: bool = False,
    ) -> T:
        """Run `work` in a transaction that commits exactly once, then send its hints.

        `work` is called again after a fault, until the database has been away for `patience` seconds.
        Unless it `waits`, contention raises `Busy`, and so does an unknown error that keeps coming back.
        """
        in_doubt: list[tuple[Transaction, T]] = []
        stale: dict[AnyHint, None] = {}  # Hints of tries that may have landed. One too many does no harm.
        unknown_faults = 0

        def attempt(tx: Transaction) -> tuple[Transaction, T]:
            nonlocal unknown_faults
            if in_doubt and commit_marker.landed(tx, in_doubt[0][0]):
                tx.flush(commit=True)
                return in_doubt[0]
            in_doubt.clear()
            if unknown_faults >= _SHARED_TRIES and not waits:  # It may be only one workflow's.
                raise Busy
            tx.waits = waits
            try:
                result = work(tx)
                tx.flush(commit=True)
            except Exception as error:
                fault = classify(error)
                unknown_faults += fault is Fault.UNKNOWN
                if tx.committing and ((fault and fault.leaves_doubt) or tx.after_commit):
                    if tx.commit_marker:
                        in_doubt.append((tx, result))
                    else:  # It is safe to repeat, and nothing shows whether it landed.
                        stale.update(dict.fromkeys(tx.hints))
                elif fault is Fault.CONTENTION and not waits:
                    raise Busy from error
                raise
            return tx, result

        hints: list[AnyHint] = []
        try:
            committed, result = self.persist(partial(self._borrow, attempt, True, renewal), patience)
            self.ids.saw(committed.newest_workflow)
            hints += committed.hints
        except (DatabaseUnavailable, ConfigurationError) as error:
            if in_doubt:
                doubt = "The change may have been committed: check, or repeat it with its idempotency key."
                raise type(error)(f"{error} {doubt}") from error.__cause__
            raise
        finally:
            if hints := [*hints, *stale]:
                self.send_hints(hints)
        return result

    def read(self, work: Callable[[Transaction], T], *, patience: float = _PATIENCE) -> T:
        return self.persist(partial(self._borrow, work, False, False), patience)

    def join(self, connection: Any) -> Transaction:
        """Our statements inside the open transaction of somebody else's DB-API connection."""
        self.prepare()
        return Transaction(connection, self.dialect, self.max_packet, self.own_hints)

    def prepare(self) -> None:
        if not self.max_packet:
            self.persist(self._prepare, _PATIENCE)

    def check_fits(self, size: int) -> None:
        """Refuse a value before any of it is written. A write that fails ends its whole transaction."""
        if size + PACKET_MARGIN > self.max_packet:
            raise too_large(size, self.max_packet)

    def migrate(self, *, after_restore: bool = False) -> None:
        self.persist(lambda: self._prepare(versioning.migrate), _PATIENCE)
        if after_restore:
            self.transact(partial(self.ids.catch_up, restored=True))

    def close(self) -> None:
        self.pools.get().close()

    def _prepare(self, tables: Callable[[Connection, str], None] = versioning.ensure) -> None:
        # This pool has time-outs, so a server that accepts and never answers cannot hang us.
        self.pools.get().transactions.raw_connection().close()
        with _schema_lock.get(), self.pools.get().handlers.connect() as connection:
            max_packet = versioning.check_server(connection)
            tables(connection, self.settings.table_prefix)
        self.pools.get().handlers.dispose()
        self.max_packet = max_packet

    def _borrow(self, work: Callable[[Transaction], T], writes: bool, renewal: bool) -> T:
        if not self.max_packet:
            self._prepare()
        pools, sqlite, pooled = self.pools.get(), self.dialect.sqlite, None
        if not (renewal or pools.permits.acquire(timeout=_POOL_WAIT_SECONDS)):
            raise exc.TimeoutError("Every pooled connection is busy.")
        try:
            pooled = pools.transactions.raw_connection()
            connection: Any = pooled.dbapi_connection
            self._check_tables(pooled, writes)
            result = work(self._begin(connection, writes))
            if sqlite and not writes:
                connection.rollback()
            return result
        except BaseException as error:
            if pooled is None:
                raise
            fault = classify(error)
            # Anything else may have struck in mid-conversation (a signal, a time limit).
            orderly = fault is Fault.CONTENTION or type(error).__module__.startswith("queuety_celery")
            if not ((orderly or sqlite) and _rolled_back(connection)):
                pooled.invalidate()
            if fault is Fault.AWAY:  # Its idle siblings are likely dead too.
                pools.transactions.dispose()
            raise
        finally:
            if pooled is not None:
                pooled.close()
            if not renewal:
                pools.permits.release()

    def _begin(self, connection: Any, writes: bool) -> Transaction:
        if sqlite := self.dialect.sqlite:
            connection.execute("BEGIN IMMEDIATE" if writes else "BEGIN")
        kind = Transaction if sqlite else PipelinedTransaction if writes else PipelinedReads
        return kind(connection, self.dialect, self.max_packet, self.own_hints)

    def _check_tables(self, pooled: PoolProxiedConnection, writes: bool) -> None:
        """Notice a migration, a failover or a restore: on each new connection, and within a second."""
        if pooled.info.get("checked") and 0 <= time.monotonic() - self._checked_at < versioning.CHECK_SECONDS:
            return
        connection: Any = pooled.dbapi_connection
        look = self.ids.look(tx := self._begin(connection, writes=False))
        versioning.check_compatible(tx)
        if self.dialect.sqlite:
            connection.rollback()
        self.ids.saw(look.last_id)
        if look.behind:
            self._checked_at = -math.inf
            # A reader that may not write leaves it to the first who does.
            if look.read_only and not writes:
                return
            try:
                self.ids.catch_up(tx := self._begin(connection, writes=True))
                tx.flush(commit=True)
            except Exception as error:
                if writes or classify(error) is not Fault.REFUSED:
                    raise
                connection.rollback()
                return
        pooled.info["checked"], self._checked_at = True, time.monotonic()

    def persist(self, attempt: Callable[[], T], patience: float) -> T:
        first_fault, pause = None, 0.0
        while True:
            try:
                return attempt()
            except Exception as error:
                if (fault := classify(error)) is None:
                    raise
                first_fault = first_fault or time.monotonic()
                # A frozen process keeps its locks for as long as a lease.
                limit = patience + (self.settings.lease_seconds if fault is Fault.CONTENTION else 0)
                hopeless = fault is Fault.PERMANENT or (fault is Fault.REFUSED and patience != FOR_EVER)
                if hopeless or time.monotonic() - first_fault > limit or (_silent(error) and limit < 20):
                    raise explain(error, self.address) from error
                if pause > 0.1 and time.monotonic() - self._warned_at > _WARNING_SECONDS:
                    self._warned_at = time.monotonic()
                    log.warning("Waiting for the database at %s: %s", self.address, driver_error(error))
            time.sleep(pause * random.uniform(0.5, 1))
            pause = min(pause * 2 or 0.005, 0.25)

    @property
    def address(self) -> str:
        # The query can hold a password too.
        return self.url.set(query={}).render_as_string(hide_password=True)


def _rolled_back(connection: Any) -> bool:
    try:
        connection.rollback()
    except Exception:
        return False
    return True


def _silent(error: BaseException) -> bool:
    """Whether a time-out has already used up more than a caller's patience."""
    return isinstance(driver_error(error).__context__, TimeoutError)
