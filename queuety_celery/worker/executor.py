"""From a hint to committed results. Steps, items and the engine's own jobs all go through `run`."""

import logging
import time
from functools import partial

from ..engine import calls
from ..engine.core import Engine
from ..engine.outcomes import HandedBack, ItemsClaimed, JobEvent, Withheld, Woken
from ..engine.steps import kind_of
from ..errors import StepError, WorkerLost
from ..processes import PerProcess
from ..store.db.database import FOR_EVER
from ..store.db.transaction import AnyHint, Transaction
from ..store.tables import jobs
from ..store.tables.jobs import Role
from . import admission
from .attempt import Attempt
from .boundary import Boundary, Change
from .burst import Burst
from .claims import Claimer
from .group_commit import GroupCommit
from .host import Host
from .leases import LeaseKeeper
from .sets import MAX_JOBS, Claim, HandlerTimings, JobSet

log = logging.getLogger("queuety_celery")

_MAX_REPORT_ATTEMPTS = 3  # The app's receivers of a report may kill the process.


class Executor:
    def __init__(self, engine: Engine, host: Host) -> None:
        self.engine = engine
        self.host = host
        self.timings = HandlerTimings(engine.settings.burst_seconds)
        self.skips_backoff = False
        self._database = engine.database
        self._shares = engine.settings.burst_seconds > 0
        self._claimer = Claimer(engine)
        self._boundary = Boundary(engine)
        self._threads = PerProcess(lambda: (LeaseKeeper(engine.database), GroupCommit(self._boundary)))

    def run(self, hint: AnyHint, *, backlog_aware: bool = True) -> int:
        """Run the hinted job or, under a backlog, sets of jobs for `burst_seconds`. Returns how many ran."""
        if not (first_set := self._new_set(hint.queue, takes_any_first=True)):
            # A pool that is stopping may still start what it had prefetched.
            self._claimer.decline(hint)
            return 0
        keeper, group_commit = self._threads.get()
        burst, ran = Burst(self.engine, hint.queue, self._claimer, self._boundary, group_commit), 0
        keeper.add(burst)
        try:
            burst.take(self._claimer.for_hint(hint, first_set, backlog_aware=backlog_aware))
            self._move_windows(burst)
            while burst.unstarted:
                while not self.host.stopping() and (claim := burst.next()):
                    ran += self._run_one(claim, burst, keeper)
                if burst.unstarted:
                    break
                burst.commit(
                    self._next_set(hint.queue, burst), company=self._shares and len(keeper.bursts) > 1
                )
                if not burst.unstarted and (next_set := self._next_set(hint.queue, burst)):
                    burst.take(self._claimer.more(next_set))
                    self._move_windows(burst)
        finally:
            try:
                burst.close()
            finally:
                keeper.bursts.discard(burst)
        return ran

    def time_out(self, workflow_id: int, slot: int, token: int) -> None:
        """Fail the attempt of a process that was killed for outliving its timeout, unless it has itself."""
        if claim := self._claimer.find(workflow_id, slot, token):
            self._attempt(claim).expire()

    def _new_set(self, queue: str, *, takes_any_first: bool = False) -> JobSet | None:
        claim_limit = min(self.host.room(), MAX_JOBS if self._shares else 1)
        return JobSet(self.engine, self.timings, queue, claim_limit, takes_any_first) if claim_limit else None

    def _next_set(self, queue: str, burst: Burst) -> JobSet | None:
        return self._new_set(queue) if time.monotonic() < burst.until else None

    def _move_windows(self, burst: Burst) -> None:
        """The first claim of a fan-out's items makes the next ones due."""
        changes: dict[int, Change] = {}
        for claim in list(burst.unstarted):
            job = claim.job
            if job.role is not Role.ITEM or job.attempts > 1 or job.reason or not claim.ref:
                continue
            if kind_of(claim.snapshot.definition.steps[job.position]).has_window:
                earlier = changes.get(job.workflow_id)
                count = earlier.event.count + 1 if earlier and isinstance(earlier.event, ItemsClaimed) else 1
                event = ItemsClaimed(job, count, claim.ref.name in self.timings.seconds)
                changes[job.workflow_id] = Change(claim, event)
        if not changes:
            return
        if len(burst.unstarted) > 1:  # These are quick, so a workflow that is locked can do without.
            self._boundary.commit_shared(list(changes.values()))
            return
        try:
            self._boundary.commit_apart(list(changes.values()))
        except Exception:  # Handing the item back would only have it claimed again at once.
            log.exception("Workflow %d: its next items were not made due", *changes)

    def _run_one(self, claim: Claim, burst: Burst, keeper: LeaseKeeper) -> bool:
        """Returns whether the job ran, as opposed to being put off."""
        job, event = claim.job, None
        try:
            ran, event = self._execute(claim, burst) if keeper.still_holds(claim) else (False, None)
        except BaseException as error:
            event = HandedBack(job) if self.host.interrupted(error) else None
            raise
        finally:
            burst.finish(claim, event)
            if claim.limit:
                try:
                    burst.commit(None, company=False)
                finally:
                    admission.leave(self._database, claim.limit, claim.job.token)
        return ran

    def _execute(self, claim: Claim, burst: Burst) -> tuple[bool, JobEvent | None]:
        job, workflow = claim.job, claim.snapshot.workflow
        if job.role is Role.REPORT:
            self._report(claim)
        if claim.ref is None:
            return job.role is not Role.REPORT, Woken(job)
        now = self._database.read(Transaction.read_clock, patience=FOR_EVER) if workflow.deadline else 0
        if calls.is_stopped(workflow, job, now, cancel_pending=claim.cancel_pending):
            return False, Withheld(job)
        if job.attempts - job.retries > claim.options.attempts:
            lost = WorkerLost("The last attempt's worker died or froze. Check its log, and its memory.")
            job.attempts -= 1
            return True, self._attempt(claim).failed(lost)
        if not self._read_arguments(claim, burst):
            return False, HandedBack(job)
        if claim.options.limited or job.reason:
            try:
                if not admission.admit(self.engine, claim):
                    return False, None
            except StepError as error:
                return True, self._attempt(claim).failed(error)
        attempt, began = self._attempt(claim), time.perf_counter()
        event = attempt.run(self.host.run)
        self.timings.note(claim.ref.name, time.perf_counter() - began)
        return True, event

    def _attempt(self, claim: Claim) -> Attempt:
        return Attempt(self.engine, self._boundary, claim, self.host.interrupted, self.skips_backoff)

    def _read_arguments(self, claim: Claim, burst: Burst) -> bool:
        """False if the job's step is over."""
        snapshot = claim.snapshot
        if claim.job.role is Role.STEP and snapshot.state_text:
            claim.arguments = [snapshot.state_text]
        elif claim.arguments is None:
            alike = [
                claim,
                *(each for each in list(burst.unstarted) if each.snapshot is snapshot and each.ref),
            ]
            read = partial(calls.arguments, snapshot, [each.job for each in alike])
            for each, arguments in zip(alike, self._database.read(read, patience=FOR_EVER), strict=False):
                each.arguments = arguments
        return claim.arguments is not None

    def _report(self, claim: Claim) -> None:
        failure = self._database.read(partial(jobs.failure, job=claim.job), patience=FOR_EVER)
        if failure and claim.job.attempts <= _MAX_REPORT_ATTEMPTS:
            self.host.report(claim, failure)
