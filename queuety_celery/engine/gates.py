"""Rate and concurrency limits, across all workers.

A job that may not start is `held`: it has no worker, no hint and no timer. Whoever passes or leaves the
gate calls up the first few in line, and the reconciler does so if nobody else has.
"""

from dataclasses import replace

from .. import codec
from ..definition.options import Options
from ..errors import StepError
from ..store import jobs, limits
from ..store.jobs import Job
from ..store.limits import Counters, Kind, Limit
from ..store.sql import micros
from ..store.transaction import Transaction
from . import calls
from .turn import Turn

_CALLED_AT_MOST = 16


def limit_of(name: str, options: Options, arguments: list[str]) -> Limit:
    """`limit_by` is looked for in the item, if there is one, and then in the state."""
    value = None
    if key := options.limit_by:
        found = (codec.at_path(codec.loads(text), key) for text in reversed(arguments))
        if (
            value := next((each for each in found if each is not codec.MISSING), codec.MISSING)
        ) is codec.MISSING:
            raise StepError(f"The state has no {key!r} (limit_by). Put it in the payload.")
    rate, seconds = options.rate_limit or (None, 0)
    # A handler starts a moment after it is admitted, and that moment varies. The slack absorbs it.
    window = micros(seconds + min(seconds / 20, 0.1))
    return Limit(codec.digest([name, value])[:32], options.concurrency_limit, rate, window)


class Gate:
    def __init__(self, tx: Transaction, name: str, limit: Limit | None = None) -> None:
        self._tx = tx
        self._name = name
        stored, (self._starts, self._arrivals) = limits.lock(tx, name)
        self._limit = limit or stored
        self._running = set()
        for token, lease_until in limits.times(tx, Kind.RUNNING, name).items():
            if lease_until > tx.now:
                self._running.add(token)
            else:  # Its worker is dead.
                limits.remove(tx, Kind.RUNNING, name, token)
        self._called = {}
        for ticket in limits.tickets(tx, Kind.CALLED, name):
            if ticket.phase in ("timed", "hinted", "leased"):
                self._called[ticket.workflow_id, ticket.slot] = ticket.number
            else:  # Cancelled or paused since.
                limits.remove(tx, Kind.CALLED, name, ticket.number)

    def admit(self, turn: Turn, job: Job) -> bool:
        """Let a claimed job start, or hold it, with its attempt unspent."""
        tx, name = self._tx, self._name
        if (place := self._called.pop((job.workflow_id, job.slot), None)) is not None:
            limits.remove(tx, Kind.CALLED, name, place)
        ahead = 0 if place is not None else len(self._called)
        first_in_line = place is not None or not limits.times(tx, Kind.HELD, name, limit=1)
        free_at = self._free_times(ahead + 1)
        admitted = job.token in self._running  # Our own earlier try, whose COMMIT got no reply.
        if not admitted and first_in_line and len(free_at) > ahead and free_at[ahead] <= tx.now:
            self._start(job, turn.engine.settings.lease_seconds)
            admitted = True
        elif not admitted:
            self._arrivals += 1
            limits.add(tx, Kind.HELD, name, self._arrivals if place is None else place, job)
            jobs.release(tx, replace(job, attempts=job.attempts - 1), reason="limit", phase="held")
        self.call_next()
        return admitted

    def leave(self, token: int) -> None:
        self._running.discard(token)
        limits.remove(self._tx, Kind.RUNNING, self._name, token)
        self.call_next()

    def call_next(self) -> None:
        tx, name = self._tx, self._name
        free_at = self._free_times(_CALLED_AT_MOST)[len(self._called) :]
        while free_at and (line := limits.tickets(tx, Kind.HELD, name, len(free_at))):
            for ticket in line:
                limits.remove(tx, Kind.HELD, name, ticket.number)
                if ticket.phase == "held" and (ticket.workflow_id, ticket.slot) not in self._called:
                    self._called[ticket.workflow_id, ticket.slot] = ticket.number
                    limits.add(tx, Kind.CALLED, name, ticket.number, ticket.job)
                    jobs.call_up(tx, ticket.job, free_at.pop(0))
        limits.save(tx, self._limit, Counters(self._starts, self._arrivals))

    def tend(self) -> None:
        """The reconciler's visit. A limit that has long been unused is forgotten."""
        in_use = self._running or self._called or limits.times(self._tx, Kind.HELD, self._name, limit=1)
        if in_use or not limits.is_idle(self._tx, self._name):
            self.call_next()
        else:
            limits.forget(self._tx, self._name)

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
        if self._limit.concurrency and job.token:
            self._running.add(job.token)
            limits.add(self._tx, Kind.RUNNING, self._name, job.token, job, lease)
        if rate := self._limit.rate:
            limits.add(self._tx, Kind.START, self._name, self._starts, job)
            limits.remove(self._tx, Kind.START, self._name, self._starts - rate)
            self._starts += 1


def admit(turn: Turn, job: Job, limit: Limit) -> bool:
    if not calls.may_start(turn.snapshot, job, lambda: turn.tx.now):
        calls.withhold(turn, job)
        return False
    gate = Gate(turn.tx, limit.name, limit)
    jobs.fence(turn.tx, job)
    return gate.admit(turn, job)


def leave(tx: Transaction, name: str, token: int) -> None:
    Gate(tx, name).leave(token)
