"""Rate and concurrency limits, across all workers.

A job that may not start is `limited`: it has no worker, no hint and no timer. Whoever passes or leaves the
limiter calls up the first few in line, and the reconciler does so if nobody else has.
"""

from contextlib import suppress
from dataclasses import replace

from .. import codec
from ..definition.options import Options
from ..errors import StepError, UnstorableValue
from ..store.db.sql import micros
from ..store.db.transaction import Transaction
from ..store.tables import jobs, limits
from ..store.tables.jobs import Job
from ..store.tables.limits import Counters, Kind, Limit, Ticket

_CALLED_AT_MOST = 16


def limit_of(name: str, options: Options, arguments: list[str]) -> Limit:
    value = _value_of(options.limit_by, arguments) if options.limit_by else None
    rate, seconds = options.rate_limit or (None, 0)
    window = micros(seconds + slack(seconds))
    return Limit(codec.digest([name, value])[:32], options.concurrency_limit, rate, window)


def _value_of(key: str, arguments: list[str]) -> codec.Json:
    """Looks in the item, if there is one, and then in the state."""
    for text in reversed(arguments):
        if (value := codec.at_path(codec.loads(codec.flattened_text(text)), key)) is not codec.MISSING:
            return _stable(key, value)
    raise StepError(f"The state has no {key!r} (limit_by). Put it in the payload.")


def _stable(key: str, value: codec.Json) -> codec.Json:
    """Equal values must name one limit, which those of an encrypting type, for one, would not."""
    if isinstance(value, dict | list):
        with suppress(UnstorableValue):  # If this process lacks the type, the handler's attempt says so.
            revived = codec.restore(value)
            if codec.prepare(revived, key) != codec.prepare(revived, key):
                raise StepError(
                    f"The value under {key!r} (limit_by) is encoded differently each time, so it would limit "
                    "nothing. Limit by an id or a hash of it."
                )
    return value


def slack(seconds: float) -> float:
    """A handler starts a moment after it is admitted, and that moment varies. This absorbs it."""
    return min(seconds / 20, 0.1)


class Limiter:
    """One limit, locked until the transaction ends."""

    def __init__(self, tx: Transaction, name: str, limit: Limit | None = None) -> None:
        self._tx = tx
        self._name = name
        stored, (self._starts, self._arrivals) = limits.lock(tx, name)
        self._limit = limit or stored
        self._changed = self._limit != stored
        self._running: set[int] = set()
        for token, lease_until in limits.times(tx, Kind.RUNNING, name).items():
            # After an outage a live worker's place has run out too. It stays until the job is taken from it.
            if lease_until > tx.now or limits.still_leased(tx, name, token):
                self._running.add(token)
            else:  # Its worker is dead.
                limits.remove(tx, Kind.RUNNING, name, token)
        self._called: dict[tuple[int, int], Ticket] = {}
        for ticket in limits.tickets(tx, Kind.CALLED, name):
            if ticket.phase in ("timed", "hinted", "leased"):
                self._called[ticket.workflow_id, ticket.slot] = ticket
            else:  # Cancelled or paused since.
                limits.remove(tx, Kind.CALLED, name, ticket.number)

    def has_called(self, job: Job) -> bool:
        return (job.workflow_id, job.slot) in self._called

    def admit(self, job: Job, lease: float) -> int | None:
        """Let a claimed job start and return the start's number, or put it in line, its attempt unspent."""
        tx, name = self._tx, self._name
        place = self._uncall(job)
        ahead = 0 if place is not None else len(self._called)
        first_in_line = place is not None or not limits.times(tx, Kind.WAITING, name, limit=1)
        free_at = self._free_times(ahead + 1) if first_in_line else []
        admitted = len(free_at) > ahead and free_at[ahead] <= tx.now
        start_number = self._starts
        if admitted:
            self._start(job, lease)
        else:
            self._arrivals += 1
            limits.add(tx, Kind.WAITING, name, self._arrivals if place is None else place, job)
            jobs.put(tx, replace(job, attempts=job.attempts - 1, reason="limit"), "limited")
        # Not for a job that only came back in vain: two with different limits would call each other for ever.
        if self._changed and (admitted or place is None):
            self.call_again()
        self.call_next()
        return start_number if admitted else None

    def step_aside(self, job: Job) -> None:
        self._uncall(job)
        self.call_next()

    def call_again(self) -> None:
        """The times that the called jobs were given came from another limit. Have them ask now."""
        for ticket in self._called.values():
            if self._changed and ticket.phase != "leased":
                jobs.call_up(self._tx, ticket.job, 0)

    def leave(self, token: int) -> None:
        self._running.discard(token)
        limits.remove(self._tx, Kind.RUNNING, self._name, token)
        self.call_next()

    def call_next(self) -> None:
        tx, name = self._tx, self._name
        free_at = self._free_times(_CALLED_AT_MOST)[len(self._called) :]
        while free_at and (line := limits.tickets(tx, Kind.WAITING, name, len(free_at))):
            for ticket in line:
                limits.remove(tx, Kind.WAITING, name, ticket.number)
                if ticket.phase == "limited" and (ticket.workflow_id, ticket.slot) not in self._called:
                    self._called[ticket.workflow_id, ticket.slot] = ticket
                    limits.add(tx, Kind.CALLED, name, ticket.number, ticket.job)
                    jobs.call_up(tx, ticket.job, free_at.pop(0))
        limits.save(tx, self._limit, Counters(self._starts, self._arrivals))

    def tend(self) -> None:
        """The reconciler's check. A limit that has long been unused is forgotten."""
        in_use = self._running or self._called or limits.times(self._tx, Kind.WAITING, self._name, limit=1)
        if in_use or not limits.is_idle(self._tx, self._name):
            self.call_next()
        else:
            limits.forget(self._tx, self._name)

    def _uncall(self, job: Job) -> int | None:
        """The place in line of a job that was called up."""
        if not (ticket := self._called.pop((job.workflow_id, job.slot), None)):
            return None
        limits.remove(self._tx, Kind.CALLED, self._name, ticket.number)
        return ticket.number

    def _free_times(self, count: int) -> list[int]:
        """When each of the next starts may happen, for as many as is known."""
        _, concurrency, rate, window = self._limit
        count = max(min(count, rate or count, concurrency - len(self._running) if concurrency else count), 0)
        if not (rate and count):
            return [0] * count
        first = self._starts - rate
        earlier = limits.times(self._tx, Kind.START, self._name, first, count)
        return [
            earlier[number] + window if number in earlier else 0 for number in range(first, first + count)
        ]

    def _start(self, job: Job, lease: float) -> None:
        job.reason = None
        jobs.put(self._tx, job, "leased", lease)  # Its new token shows that this commit has landed.
        if self._limit.concurrency and job.token:
            self._running.add(job.token)
            limits.add(self._tx, Kind.RUNNING, self._name, job.token, job, lease)
        if rate := self._limit.rate:
            limits.add(self._tx, Kind.START, self._name, self._starts, job)
            limits.remove(self._tx, Kind.START, self._name, self._starts - rate)
            self._starts += 1


def step_aside(tx: Transaction, job: Job) -> None:
    """Give up any place that was kept for a job that may not start."""
    for name in limits.calling(tx, job) if job.reason == "limit" else ():
        Limiter(tx, name).step_aside(job)


def lift(tx: Transaction, job: Job) -> None:
    """The limit that kept this job waiting is no longer in the code. Let the rest of its line go too."""
    for name in limits.calling(tx, job):
        limiter = Limiter(tx, name, Limit(name, None, None, 0))
        limiter.call_again()
        limiter.step_aside(job)


def leave(tx: Transaction, name: str, token: int) -> None:
    Limiter(tx, name).leave(token)
