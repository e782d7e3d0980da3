"""Finding lost hints. Late is not lost; but a queue keeps its order, so a hint that a marker overtook is."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from ...store.db.database import Database
from ...store.db.sql import micros
from ...store.db.transaction import Transaction
from ...store.tables import due_jobs, markers
from ...store.tables.jobs import Job
from .phase import Phase

log = logging.getLogger("queuety_celery")

SendMarker = Callable[[str, int, bool], None]  # The queue, the time, and whether only if the queue is empty.

_BATCH = 500


class LostHints:
    def __init__(self, database: Database, send_marker: SendMarker) -> None:
        self._database = database
        self._period = database.settings.reconcile_seconds
        self._grace = self._period / 2
        self._send_marker = send_marker

    def send_markers(self, phase: Phase) -> None:
        """Down each queue whose hints are overdue.

        While a marker is under way, another helps only if that one was lost too. So the next is sent if the
        queue is empty, and otherwise after a wait that doubles: a queue that nobody consumes for a day
        holds 14 of them.
        """
        now, lanes, under_way = self._database.read(
            lambda tx: (tx.now, due_jobs.lanes(tx), markers.under_way(tx))
        )
        late = now - micros(self._grace)
        overdue = {lane.queue for lane in lanes if lane.phase == "hinted" and lane.first_due <= late}
        for queue in sorted(overdue | under_way.keys()):
            with phase.isolating(f"the queue {queue!r}"):
                if queue not in overdue:
                    phase.transact(partial(markers.end_series, queue=queue, begun_by=now))
                    continue
                if due := self._is_due(under_way.get(queue), now):
                    phase.transact(partial(markers.add, queue=queue, at=now))
                self._send_marker(queue, now, not due)

    def marker_arrived(self, queue: str, sent_at: int) -> int:
        """Re-send the hints that it overtook, and return how many."""

        def lock_lost(tx: Transaction) -> list[Job]:
            lost: list[Job] = []
            found = [lane for lane in due_jobs.lanes(tx) if lane.phase == "hinted" and lane.queue == queue]
            for lane in sorted(found, key=lambda lane: -lane.priority):
                lost += due_jobs.lock_overtaken(tx, lane, sent_at, self._grace, _BATCH - len(lost))
            # A straggler of an earlier series leaves this one alone, or each would breed several more.
            markers.end_series(tx, queue, begun_by=sent_at)
            return [replace(job, resends=job.resends + 1) for job in lost]

        resent = Phase("re-sending lost hints", self._database).hint(lock_lost)
        for job in resent:
            log.info("Workflow %d, %r: re-sending a lost hint", job.workflow_id, job.label)
        if len(resent) == _BATCH:  # There may be more. They follow as soon as the workers are through these.
            self._send_marker(queue, sent_at, False)
        return len(resent)

    def _is_due(self, series: markers.Series | None, now: int) -> bool:
        return not series or now - series.last_at >= series.last_at - series.first_at + micros(
            2 * self._period
        )
