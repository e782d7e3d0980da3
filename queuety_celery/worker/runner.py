"""From hints to jobs: which to take up, in what order, and for how long to go straight on."""

import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial

from ..engine import calls, limiter
from ..engine.core import Engine
from ..engine.transition import Snapshot, Transition
from ..errors import Failure, WorkflowNotFound
from ..processes import PerProcess
from ..store.db.database import FOR_EVER
from ..store.db.transaction import Hint, Transaction
from ..store.tables import purging
from ..store.tables.jobs import CALL, Job, Role
from . import commits
from .batch import Batch
from .burst import Burst, Paces
from .claims import Claim, Claims
from .execution import Execution
from .host import Host
from .leases import Lease, LeaseKeeper
from .lineup import Lineup


@dataclass
class Report:
    """What one hint led to."""

    ran: list[tuple[int, str]] = field(default_factory=list)
    failure: tuple[int, Failure] | None = None  # With its workflow's id.

    def note(self, job: Job, failure: Failure | None) -> None:
        self.ran.append((job.workflow_id, job.label))
        if failure:
            self.failure = job.workflow_id, failure


class Runner:
    def __init__(self, engine: Engine, host: Host) -> None:
        self.engine = engine
        self.host = host
        self.commit = partial(commits.commit, engine)
        self.paces = Paces(engine.settings.burst_seconds)
        self.skips_backoff = False
        self._database = engine.database
        self._burst_seconds = engine.settings.burst_seconds
        self._claims = Claims(engine)
        self._keeper = PerProcess(lambda: LeaseKeeper(engine.database))

    def run(self, hints: Sequence[Hint], *, backlog_aware: bool = True) -> Report:
        """Run each hinted job that is still there, due and unclaimed.

        Many hints in one message are a backlog. They are run as one burst, and what is left is sent on.
        """
        report, burst = Report(), self._burst() if len(hints) > 1 else None
        with closing(Lineup(self.engine, self._claims, hints)) as lineup:
            while hint := lineup.next_hint():
                if hint.slot < CALL:
                    self._wake(hint, report)
                elif claim := self._claims.hinted(hint):
                    if burst:
                        self._run_with_its_like(claim, burst, lineup, report)
                    elif backlog_aware and claim.lateness > self._burst_seconds:
                        self._run_in_burst(claim, self._burst(), lineup, report)
                    else:
                        self._take_up(claim, None, report)
                if burst and not burst.room:
                    break
        return report

    def decline(self, hints: Sequence[Hint]) -> None:
        """Leave the hinted jobs to another worker."""
        Lineup(self.engine, self._claims, hints).close()

    def _run_with_its_like(self, first: Claim, burst: Burst, lineup: Lineup, report: Report) -> None:
        """Run a job, and then the others of its message that are for the same step, claimed together."""
        self._run_in_burst(first, burst, lineup, report)
        ref = calls.handler_of(first.snapshot.definition, first.job)
        options = self.engine.options(ref, first.snapshot.definition)
        while first.job.role is Role.STEP and lineup.claim_ahead(first, burst.foresight(ref, options)):
            while not self.host.stopping() and (claim := lineup.next_claim()):
                self._run_in_burst(claim, burst, lineup, report)

    def _run_in_burst(self, claim: Claim, burst: Burst, lineup: Lineup, report: Report) -> None:
        if urgent := self._claims.more_urgent_than(claim.job):
            commits.pass_on(self.engine, claim.job, claim.snapshot)
            claim = urgent
        if not self.paces.is_quick(calls.handler_of(claim.snapshot.definition, claim.job)):
            lineup.disperse()
        with burst.spent_on(claim.job):
            self._take_up(claim, burst, report)

    def _take_up(self, claim: Claim, burst: Burst | None, report: Report) -> None:
        keeper = self._keeper.get()
        lease = keeper.hold(claim.job)
        try:
            transition = self._execute(lease, claim.snapshot, burst, report, hinted=True)
            while transition and transition.taken:
                lease.job, *lease.others = transition.taken
                if lease.others:
                    transition = Batch(self, transition).run(burst, report)
                else:
                    transition = self._execute(lease, transition.snapshot, burst, report, hinted=False)
        finally:
            keeper.drop(lease)
            if lease.limit and (token := lease.job.token):
                self._database.transact(
                    partial(limiter.leave, name=lease.limit, token=token), patience=FOR_EVER
                )

    def _execute(
        self, lease: Lease, snapshot: Snapshot, burst: Burst | None, report: Report, *, hinted: bool
    ) -> Transition | None:
        execution = Execution(self, lease, snapshot)
        transition = execution.run(burst, hinted=hinted)
        if execution.ran or execution.failure:
            report.note(lease.job, execution.failure)
        return transition

    def _wake(self, hint: Hint, report: Report) -> None:
        def wake(tx: Transaction) -> Job | None:
            try:
                transition = Transition.lock(self.engine, tx, hint.workflow_id)
            except WorkflowNotFound:  # A caller's transaction has committed a signal after the purge.
                purging.delete_remains(tx, [hint.workflow_id])
                return None
            job = calls.wake(transition, hint)
            transition.close()
            return job

        if job := self._database.transact(wake, patience=FOR_EVER):
            report.note(job, None)

    def _burst(self) -> Burst:
        return Burst(time.monotonic() + self._burst_seconds, self.paces, self.host.stopping)
