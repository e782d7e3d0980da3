"""What one message has in hand: jobs that have not started, and results that are not committed.

Without a backlog that is one job. Under one it is set after set, for `burst_seconds`. If a set turns out
slow, a watchdog thread commits what has finished and hands back what has not started.
"""

import logging
import threading
import time
from collections import deque
from collections.abc import Sequence
from functools import partial

from ..engine.core import Engine
from ..engine.outcomes import HandedBack, JobEvent, Raised
from ..store.db.database import FOR_EVER
from ..store.db.transaction import AnyHint, BacklogHint
from ..store.tables import jobs
from .boundary import Boundary, Change
from .claims import Claimed, Claimer
from .group_commit import GroupCommit
from .sets import Claim, JobSet

log = logging.getLogger("queuety_celery")


class Burst:
    def __init__(
        self, engine: Engine, queue: str, claimer: Claimer, boundary: Boundary, group_commit: GroupCommit
    ) -> None:
        self.leased: set[Claim] = set()
        self.unstarted: deque[Claim] = deque()
        self.until = 0.0  # It takes no further set after this.
        self._database = engine.database
        self._queue = queue
        self._claimer = claimer
        self._boundary = boundary
        self._group_commit = group_commit
        self._seconds = engine.settings.burst_seconds
        self._patience = min(self._seconds, engine.settings.lease_seconds / 4)
        self._finished: list[Change] = []
        self._in_backlog = False  # Jobs with no hints of their own may be relying on this worker.
        self._set_began = 0.0
        self._lock = threading.Lock()  # Between the executor and the watchdog.
        self._executing: Claim | None = None
        self._watched = False
        self._watchdogs: list[tuple[threading.Thread, threading.Event]] = []

    def take(self, claimed: Claimed) -> None:
        self._in_backlog = claimed.backlog
        if claimed.backlog and not self.until:
            self.until = time.monotonic() + self._seconds
        self._hold(claimed.claims)

    def next(self) -> Claim | None:
        # The watchdog cannot run while a handler holds the GIL, or the process is frozen.
        if self.unstarted and self._finished and time.monotonic() > self._set_began + self._patience:
            self._break_up()
        with self._lock:
            claim = self._executing = self.unstarted.popleft() if self.unstarted else None
            if claim and not self._watched and (self.unstarted or self._finished or self._in_backlog):
                self._start_watchdog()
        return claim

    def finish(self, claim: Claim, event: JobEvent | None) -> None:
        """Keep a job's outcome for the next commit. None means that there is nothing to commit."""
        with self._lock:
            self._executing = None
            if event is None:
                self.leased.discard(claim)
            else:
                self._finished.append(Change(claim, event))
            if isinstance(event, Raised) and event.retry_in is None:  # It may be the end of their step.
                self._hand_back([each for each in self.unstarted if each.snapshot is claim.snapshot])

    def commit(self, next_set: JobSet | None, *, company: bool) -> None:
        """Commit what has finished. `company`: other threads of this process may be about to commit too."""
        with self._lock:
            changes, self._finished = self._finished, []
        workflow_ids, sharing = set(), []
        for change in changes:
            change.next_set = next_set
            workflow_ids.add(change.claim.job.workflow_id)
            if not change.needs_own_commit:
                sharing.append(change)
        try:
            if sharing and (company or len(workflow_ids) > 1):
                self._group_commit.commit(sharing)
            # With successors in hand, a workflow that was locked joins their commit instead of delaying them.
            if not (next_set and next_set.claims):
                self._boundary.commit_apart(self._settle(changes))
        except Exception:
            changes = [change for change in changes if change.done]  # The others are left to their leases.
            raise
        finally:
            left = self._settle(changes)
            with self._lock:
                self._finished[:0] = left
            if next_set:
                self._hold(next_set.claims)

    def close(self) -> None:
        for thread, stop in self._watchdogs:
            stop.set()
            thread.join()
        if self.unstarted or self._finished or self._in_backlog:
            self._break_up()

    def _hold(self, claims: list[Claim]) -> None:
        with self._lock:
            self._set_began = time.monotonic()
            self.leased.update(claims)
            self.unstarted += claims

    def _settle(self, changes: list[Change]) -> list[Change]:
        """Let go of the changes that are done, and return the others."""
        left: list[Change] = []
        hints: Sequence[AnyHint] = ()
        for change in changes:
            if not change.done:
                left.append(change)
                continue
            self.leased.discard(change.claim)
            if self._in_backlog and change.hints is not hints:
                hints = change.hints
                backlogs = (each.queue for each in hints if isinstance(each, BacklogHint))
                self._in_backlog = self._queue not in backlogs
        return left

    def _hand_back(self, claims: list[Claim]) -> None:
        for claim in claims:
            self.unstarted.remove(claim)
            self._finished.append(Change(claim, HandedBack(claim.job)))

    def _break_up(self) -> None:
        with self._lock:
            self.until = -1.0
            self._hand_back(list(self.unstarted))
        try:
            self.commit(None, company=False)
        finally:
            if self._in_backlog:
                self._in_backlog = False
                self._claimer.leave_backlog(self._queue)

    def _start_watchdog(self) -> None:
        stop, self._watched = threading.Event(), True
        thread = threading.Thread(target=self._watch, args=[stop], name="queuety-burst", daemon=True)
        self._watchdogs.append((thread, stop))
        thread.start()

    def _watch(self, stop: threading.Event) -> None:
        while (left := self._set_began + self._patience - time.monotonic()) > 0:
            if stop.wait(left):
                return
        with self._lock:  # If it is a commit that is slow, the next set gets a watchdog of its own.
            self._watched, slow = False, self._executing
        try:
            self._break_up()
            if slow and slow.job.shared:  # It is now the only job in hand, so a death would be its own.
                self._database.transact(partial(jobs.unshare, job=slow.job), patience=FOR_EVER)
        except Exception:
            log.exception("The results of a slow set could not all be committed")
