"""The step boundary: one transaction that records what became of leased jobs, of one workflow or of many.

It locks the workflows by ascending id and then their jobs, drops each change whose lease is gone, applies
the others, and leases the successors that their workers would go straight on with.
"""

import logging
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from ..definition.model import UnreadableDefinition
from ..engine import calls, control
from ..engine.cancels import PendingCancels
from ..engine.core import Engine
from ..engine.outcomes import JobEvent, Returned
from ..engine.snapshot import Snapshot
from ..engine.transition import Transition, close
from ..errors import StepError
from ..store.db.database import FOR_EVER
from ..store.db.faults import Busy, Conflict
from ..store.db.step_connection import StepTransaction
from ..store.db.transaction import AnyHint, Transaction
from ..store.tables import jobs, purging, workflows
from ..store.tables.jobs import CALL, Role
from .sets import Claim, JobSet

log = logging.getLogger("queuety_celery")


@dataclass(slots=True, eq=False)
class Change:
    """What became of one claim."""

    claim: Claim
    event: JobEvent
    next_set: JobSet | None = None  # Where its successors go, if its worker would go straight on.
    needs_own_commit: bool = False
    done: bool = False  # Committed, or dropped because the lease was lost.
    lost: bool = False
    hints: Sequence[AnyHint] = ()  # All that its transaction sent.


@dataclass(slots=True)
class _Applied:
    """What one try at the transaction did. It counts only once that has committed."""

    hints: list[AnyHint]
    recorded: list[Change] = field(default_factory=list)
    lost: list[Change] = field(default_factory=list)
    transitions: dict[int, Transition] = field(default_factory=dict)
    filled: dict[JobSet, JobSet] = field(default_factory=dict)


class Boundary:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def commit_shared(self, changes: list[Change]) -> None:
        """Commit together all that can be without waiting. The others are left not `done`."""
        try:
            self._commit(changes, waits=False, shared=True)
        except Exception:  # One workflow has a bad row, needs a lock or writes a lot. Find it by halves.
            groups = _by_workflow(changes)
            if len(groups) == 1:
                for change in changes:
                    change.needs_own_commit = True
                return
            for half in (groups[: len(groups) // 2], groups[len(groups) // 2 :]):
                self.commit_shared([change for group in half for change in group])

    def commit_apart(self, changes: list[Change]) -> None:
        """Commit each workflow's changes by themselves, however long its locks or the database take."""
        groups, errors, pause = _by_workflow(changes), [], 0.001
        for change in changes if len(groups) > 1 else ():
            change.next_set = None  # A successor would have to wait for the other workflows' locks.
        while len(groups) > 1:  # Waiting for one workflow's lock would hold up the rest.
            for group in list(groups):
                try:
                    self._commit(group, waits=False, shared=False)
                except Busy:
                    pass
                except Exception as error:
                    errors.append(error)
                    groups.remove(group)
            groups = _by_workflow(change for group in groups for change in group if not change.done)
            if len(groups) > 1:
                time.sleep(pause := min(2 * pause, 0.1))
        if groups:
            self._commit(groups[0], waits=True, shared=False)
        if errors:
            raise errors[0]

    def commit_with_writes(self, change: Change, writes: StepTransaction) -> None:
        """Commit in the transaction in which the handler wrote, unless its step refuses the result."""

        def apply(tx: Transaction) -> _Applied:
            applied = self._apply([change], False, tx)
            if applied.lost:
                raise Conflict
            if refused := applied.transitions[change.claim.job.workflow_id].refused:
                raise StepError(refused.message)
            return applied

        try:
            _conclude(writes.commit(apply))
        except Conflict:
            _conclude(_Applied([], lost=[change]))

    def _commit(self, changes: list[Change], *, waits: bool, shared: bool) -> None:
        work = partial(self._apply, changes, shared)
        _conclude(self._engine.database.transact(work, patience=FOR_EVER, waits=waits))

    def _apply(self, changes: list[Change], shared: bool, tx: Transaction) -> _Applied:
        applied = _Applied(tx.hints)
        revisions, cancelled = self._lock(tx, changes, applied)
        # What follows from a set is a backlog already, and shares one hint.
        own_hints, tx.own_hints, tx.shared = tx.own_hints, 0, shared
        for change in applied.recorded:
            tx.own_hints += 0 if change.claim.job.shared else own_hints
        for group in _by_workflow(applied.recorded):
            snapshot, workflow_id = group[0].claim.snapshot, group[0].claim.job.workflow_id
            if snapshot.revision != revisions[workflow_id]:
                strict = not isinstance(snapshot.definition, UnreadableDefinition)
                snapshot = Snapshot.load(self._engine, tx, workflow_id, strict=strict)
            transition = applied.transitions[workflow_id] = Transition(self._engine, tx, snapshot)
            if workflow_id in cancelled:  # First, so that a result is compensated and leads to nothing new.
                control.apply_command(transition, Role.CANCEL)
            for change, event in _merge_items(group) if group[1:] else [(group[0], group[0].event)]:
                # Only after the last change, since a later one could end the step and delete the successor.
                if change is group[-1] and (next_set := change.next_set) and not next_set.claims:
                    filling = applied.filled.get(next_set) or applied.filled.setdefault(
                        next_set, next_set.emptied()
                    )
                    if not transition.workflow.paused:
                        transition.offer = partial(filling.add_successor, tx, change.claim)
                if event.job.slot not in transition.deleted:
                    calls.apply(transition, event)
        close(tx, applied.transitions.values())
        return applied

    def _lock(
        self, tx: Transaction, changes: list[Change], applied: _Applied
    ) -> tuple[dict[int, int], set[int]]:
        """Sort out the changes whose leases hold and those whose leases are lost.

        Returns each workflow's revision, and the ids of those that a pending cancel covers.
        """
        keys = {}
        for change in changes:
            keys[change] = change.claim.job.workflow_id, change.claim.job.slot
        locked = workflows.lock_revisions(tx, dict(keys.values()))
        fence = jobs.lock_tokens(tx, keys.values())
        cancels = PendingCancels(tx, [change.claim.snapshot.workflow for change in changes])
        tx.read_clock()
        revisions: dict[int, int] = dict(locked.rows)
        tokens, missed = set(fence.rows), list[Change]()
        for change, key in keys.items():
            holds = key[0] in revisions and (*key, change.claim.job.token) in tokens
            (applied.recorded if holds else missed).append(change)
        skipped = jobs.tokens(tx, [keys[change] for change in missed]) if missed and not tx.waits else ()
        for change in missed:
            if (*keys[change], change.claim.job.token) not in skipped:
                applied.lost.append(change)
            if tx.waits and keys[change][0] not in revisions:  # Its workflow has been purged.
                purging.delete_remains(tx, keys[change][:1])
        return revisions, cancels.covered()


def _conclude(applied: _Applied) -> None:
    for next_set, filled in applied.filled.items():
        next_set.claims = filled.claims
    for change in applied.recorded:
        change.done, change.hints = True, applied.hints
        if isinstance(event := change.event, Returned):
            job = event.job
            message = "Workflow %d, %r: attempt %d succeeded in %.3f s"
            log.info(message, job.workflow_id, job.label, job.attempts, event.seconds)
    for change in applied.lost:
        change.done = change.lost = True
        if (job := change.claim.job).slot >= CALL:
            log.warning(
                "Workflow %d, %r: the lease was lost; nothing was committed", job.workflow_id, job.label
            )


def _by_workflow(changes: Iterable[Change]) -> list[list[Change]]:
    groups: dict[int, list[Change]] = {}
    for change in changes:
        groups.setdefault(change.claim.job.workflow_id, []).append(change)
    return list(groups.values())


def _merge_items(group: list[Change]) -> list[tuple[Change, JobEvent]]:
    """Make one event of each run of items that one set returned, so that they are tallied at once."""
    merged: list[tuple[Change, JobEvent]] = []
    for change in group:
        event, last = change.event, merged[-1][1] if merged else None
        if (
            isinstance(event, Returned)
            and isinstance(last, Returned)
            and event.job.role is last.job.role is Role.ITEM
            and event.job.token == last.job.token
        ):
            event = replace(event, earlier=[*last.earlier, last])
            del merged[-1]
        merged.append((change, event))
    return merged
