"""A transition: what one transaction does to one workflow, whose row it has locked."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from typing import Any

import msgspec

from .. import codec
from ..codec import Json
from ..definition.model import Definition, HandlerRef, Step
from ..definition.options import RANKS, Options
from ..errors import Failure, GuardrailExceeded
from ..store.db.transaction import Transaction
from ..store.tables import history, jobs, key_lists, links, states, workflows
from ..store.tables.jobs import CALL, Job, Role
from ..store.tables.workflows import Workflow, WorkflowStatus
from . import priorities
from .core import Engine
from .snapshot import Snapshot

_CLEANING_UP = ("draining", "running")


class Transition:
    def __init__(self, engine: Engine, tx: Transaction, before: Snapshot) -> None:
        self.engine = engine
        self.tx = tx
        self.before = old = before.workflow
        self.workflow = msgspec.structs.replace(old, loops=dict(old.loops), groups=dict(old.groups))
        self.definition = before.definition
        self.snapshot = replace(before, workflow=self.workflow)
        # A worker that would go straight on. It leases a new job, instead of its being hinted, or says no.
        self.offer: Callable[[Job, Snapshot], bool] | None = None
        self.refused: Failure | None = None  # Why a step failed although its handler returned.
        self.still_running: frozenset[int] = frozenset()
        self.deleted: set[int] = set()  # The slots whose jobs it has deleted, and so fenced out.
        self._state: dict[str, Json] | None = None
        self._patches: list[str] = []

    @classmethod
    def lock(cls, engine: Engine, tx: Transaction, workflow_id: int, *, strict: bool = True) -> Transition:
        return cls(engine, tx, Snapshot.load(engine, tx, workflow_id, lock=True, strict=strict))

    def save(self) -> bool:
        """Write the workflow, if it has changed. Returns whether those that wait for it must hear of that."""
        new, old, snapshot, patches = self.workflow, self.before, self.snapshot, self._patches
        if new == old and not patches:
            return False
        if patches and snapshot.state_text:
            snapshot.stored_state = states.update(
                self.tx, new.id, snapshot.stored_state, patches, snapshot.state_text
            )
        if new.written or new.since_results or self.definition.prune_state_after:
            shorten = partial(key_lists.shortened, self.tx, new.id)
            new.written, new.payload_keys = new.written and shorten(new.written), shorten(new.payload_keys)
            new.since_results = new.since_results and shorten(new.since_results)
            new.recent_keys = list(map(shorten, new.recent_keys))
        if not new.outcome:
            snapshot.finished_at = None
        elif not snapshot.finished_at or new.failures != old.failures:  # A retry may have failed at once.
            snapshot.finished_at = self.tx.now
        snapshot.revision += 1
        workflows.save(self.tx, new, snapshot.revision, snapshot.finished_at, snapshot.stored_state)
        cleanup_turned = (new.cleanup in _CLEANING_UP) != (old.cleanup in _CLEANING_UP)
        return cleanup_turned or (new.outcome, new.retries) != (old.outcome, old.retries)

    @property
    def ended_for_good(self) -> bool:
        """Whether the workflow has ended in a step that no retry will go on with."""
        outcome, definition = self.workflow.outcome, self.definition
        undone = outcome and definition.compensate_on_failure and definition.has_compensations
        return self.workflow.entered and (outcome is WorkflowStatus.CANCELLED or bool(undone))

    @property
    def is_retry(self) -> bool:
        return self.workflow.retries != self.before.retries

    @property
    def step(self) -> Step:
        return self.definition.steps[self.workflow.position]

    @property
    def state(self) -> dict[str, Json]:
        """In stored form, and parsed only when asked for. Change it through `update_state`."""
        if self._state is None:
            self._state = codec.loads(self.snapshot.read_state(self.tx))
        return self._state

    @property
    def state_limit(self) -> int:
        return min(self.engine.settings.max_state_bytes, self.definition.budget.max_state_bytes or 2**63)

    def check_state_size(self, size: int) -> None:
        """Whatever a step stores is part of a state that passed this check, so it fits a packet too."""
        if size > self.state_limit:
            raise GuardrailExceeded(
                f"The state would take {size:,} bytes, and max_state_bytes allows {self.state_limit:,}. "
                "Keep large data elsewhere, or drop old keys with prune_state_after()."
            )
        self.engine.database.check_fits(size)

    def update_state(self, patch: str) -> None:
        text = codec.patched(self.snapshot.state_text or self.snapshot.read_state(self.tx), patch)
        self.check_state_size(len(text))
        self.snapshot.state_text, self._state = text, None
        self._patches.append(patch)

    def log(
        self, event: history.Event, details: dict[str, Any] | None = None, data: str | None = None
    ) -> None:
        workflow = self.workflow
        history.append(self.tx, workflow.id, event, workflow.position, workflow.step_seq, details, data)

    def delete_job(self, slot: int) -> None:
        self.deleted.add(slot)
        jobs.delete(self.tx, self.workflow.id, slot)

    def call(
        self,
        ref: HandlerRef,
        role: Role,
        slot: int = CALL,
        *,
        place: tuple[int, int] | None = None,
        since: int = 0,
    ) -> None:
        """Add a job that runs a handler. `place` is its step_seq and position, if not the current ones."""
        if slot not in self.still_running:
            options = self.engine.options(ref, self.definition)
            job = new_job(self.workflow, self.definition, role, slot, options, place)
            if not (self.offer and self.offer(job, self.snapshot)):
                jobs.schedule(self.tx, job, at=since)

    def offer_items(self, ref: HandlerRef, slots: range) -> int:
        """Add as many of these items as the worker would go straight on with, and say how many."""
        options = self.engine.options(ref, self.definition)
        for taken, slot in enumerate(slots):
            job = new_job(self.workflow, self.definition, Role.ITEM, slot, options)
            if not (self.offer and self.offer(job, self.snapshot)):
                return taken
        return len(slots)

    def wake(
        self, role: Role = Role.WAKE, slot: int | None = None, *, at: int = 0, subject: int | None = None
    ) -> None:
        """Leave this workflow a job that runs no handler."""
        job = engine_job(self.engine, self.workflow, self.definition, role, slot)
        job.subject = subject
        jobs.schedule(self.tx, job, at=at)

    def report(self, failure: Failure, about: Job | None = None) -> None:
        """Leave a job that shows the host app this final failure, of a job or else of the current step."""
        job = engine_job(self.engine, self.workflow, self.definition, Role.REPORT)
        if about:
            job.label, job.queue = about.label, about.queue
        jobs.schedule(self.tx, job)
        jobs.set_failure(self.tx, job, failure)

    def send_command(self, workflow_id: int, role: Role) -> None:
        """A transition changes one workflow. To affect another, it leaves that one a job."""
        job = engine_job(self.engine, self.workflow, self.definition, role)
        job.workflow_id, job.label = workflow_id, f"{self.definition.name}.{role}"
        jobs.schedule(self.tx, job)


def close(tx: Transaction, transitions: Collection[Transition]) -> None:
    """Write these transitions' workflows, and wake the workflows that wait for them."""
    awaited = {transition.workflow.id: transition for transition in transitions if transition.save()}
    # A waiter records its link and then reads us under a shared lock; we hold our lock and then read
    # the links. So one of the two always sees the other.
    for target_id, waiter_id, queue, priority in links.waiters(tx, awaited) if awaited else ():
        target = awaited[target_id]
        if target.workflow.owned_depth and target.workflow.outcome is not WorkflowStatus.COMPLETED:
            # This may be the end of its parent's step, and so of its siblings.
            priority = max(priority, priorities.ahead_of(target.engine, [target.definition]))
        label = f"{target.definition.name}.waiter"
        jobs.schedule(
            tx, Job(waiter_id, jobs.wake_slot(), 0, 0, Role.WAKE, label, queue, priority, target_id)
        )


def engine_job(
    engine: Engine,
    workflow: Workflow,
    definition: Definition,
    role: Role = Role.WAKE,
    slot: int | None = None,
) -> Job:
    """A job that runs no handler."""
    job = new_job(workflow, definition, role, slot or jobs.wake_slot(role), definition.defaults)
    job.priority = priorities.leading_to(engine, definition, workflow.position)
    if role is Role.DEADLINE:
        job.priority = max(job.priority, priorities.ahead_of(engine, definition.owned_children))
    elif role in jobs.CANCELS:
        job.priority = max(job.priority, priorities.of_cancel(engine, definition))
    return job


def new_job(
    workflow: Workflow,
    definition: Definition,
    role: Role,
    slot: int,
    options: Options,
    place: tuple[int, int] | None = None,
) -> Job:
    step_seq, position = place or (workflow.step_seq, workflow.position)
    of_no_step = role in (Role.ON_CANCEL, Role.ON_FAILURE, Role.DEADLINE)
    label = f"{definition.name}.{role if of_no_step else definition.step_name(position) or 'end'}"
    return Job(
        workflow.id, slot, step_seq, position, role, label, options.queue or "", RANKS[options.priority]
    )
