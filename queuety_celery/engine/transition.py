"""A transition: what one transaction does to one workflow."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Protocol

from .. import codec
from ..codec import Json
from ..definition import checks
from ..definition.model import Definition, HandlerRef, Step
from ..definition.options import RANKS, Options
from ..errors import Failure, GuardrailExceeded, InvalidArgument, WorkflowNotFound
from ..store.db.transaction import Statement, Transaction
from ..store.tables import history, jobs, links, workflows
from ..store.tables.jobs import CALL, Job, Role
from ..store.tables.workflows import Loaded, Workflow, WorkflowStatus
from .core import Engine


@dataclass(slots=True)
class Snapshot:
    """A workflow at one revision. A transition changes it in place, so a transition that fails must discard it."""

    workflow: Workflow
    revision: int
    definition: Definition
    state_text: str | None = None
    state: dict[str, Json] | None = None

    @classmethod
    def of(cls, engine: Engine, tx: Transaction, loaded: Loaded) -> Snapshot:
        return cls(loaded.workflow, loaded.revision, engine.definitions.of(tx, loaded.workflow), loaded.state)

    @classmethod
    def load(cls, engine: Engine, tx: Transaction, workflow_id: int, *, lock: bool = False) -> Snapshot:
        if not (loaded := workflows.load(tx, workflow_id, lock=lock)):
            raise not_found(workflow_id)
        return cls.of(engine, tx, loaded)

    def position_of(self, step: str | int) -> int:
        """Of a step that a caller has given by its name or its position."""
        names = [each.name for each in self.definition.steps]
        if step not in (range(len(names)) if type(step) is int else names):
            raise InvalidArgument(
                f"Workflow {self.workflow.id} has no step {step!r:.80}. "
                f"Its steps are {checks.listing(names)}."
            )
        return names.index(step) if isinstance(step, str) else step


class Taker(Protocol):
    """A worker that may go straight on with the next job, instead of hinting it."""

    token: int | None

    def appetite(self, ref: HandlerRef, options: Options) -> int: ...


class Transition:
    def __init__(self, engine: Engine, tx: Transaction, snapshot: Snapshot) -> None:
        self.engine = engine
        self.tx = tx
        self.snapshot = snapshot
        self.workflow = snapshot.workflow
        self.definition = snapshot.definition
        self.taker: Taker | None = None
        self.taken: list[Job] = []
        self.refused: Failure | None = None  # Why a step failed although its handler returned.
        self.still_running: frozenset[int] = frozenset()
        self._record = workflows.encode(self.workflow)
        self._standing = self._how_it_stands()
        self._listed = self._how_it_is_listed()
        self._state_changed = False
        self._lock: Statement | None = None
        self._finished: tuple[Job, Statement] | None = None

    @classmethod
    def lock(cls, engine: Engine, tx: Transaction, workflow_id: int) -> Transition:
        return cls(engine, tx, Snapshot.load(engine, tx, workflow_id, lock=True))

    @classmethod
    def resume(cls, engine: Engine, tx: Transaction, snapshot: Snapshot) -> Transition:
        """Go on from a snapshot without reading it again. If it is stale, `Conflict` ends the transition."""
        transition = cls(engine, tx, snapshot)
        transition._lock = workflows.lock_at(tx, snapshot.workflow.id, snapshot.revision)
        return transition

    def close(self) -> Transition:
        if (record := workflows.encode(self.workflow)) != self._record or self._state_changed:
            self._save(record)
        if self._how_it_stands() != self._standing:
            self._wake_waiters()
        return self

    def _save(self, record: dict[str, Any]) -> None:
        workflows.save(
            self.tx,
            self.workflow,
            record,
            self.snapshot.revision,
            self.snapshot.state_text if self._state_changed else None,
            same_standing=self._how_it_is_listed() == self._listed,
            just_failed=self.workflow.failures != self._record.get("failures", 0),  # Also after a retry.
        )
        self.snapshot.revision += 1
        if self._lock and not self._lock.sent:  # The save takes the same lock and makes the same check.
            self.tx.supersede(self._lock)

    def _wake_waiters(self) -> None:
        # A waiter records its link and then reads us under a shared lock; we hold our lock and then read
        # the links. So one of the two always sees the other.
        if self._lock and not self._lock.sent and not self.workflow.parent_id:
            # Most have no waiter. Betting on that saves a round trip; if wrong, the transition is made afresh.
            return links.expect_no_waiters(self.tx, self.workflow.id)
        label = f"{self.definition.name}.waiter"
        for waiter_id, queue, priority in links.waiters(self.tx, self.workflow.id):
            jobs.add(
                self.tx,
                Job(waiter_id, jobs.wake_slot(), 0, 0, Role.WAKE, label, queue, priority, self.workflow.id),
            )
        return None

    def _how_it_stands(self) -> tuple[object, ...]:
        return self.workflow.outcome, self.workflow.retries, self.workflow.cleanup in ("draining", "running")

    def _how_it_is_listed(self) -> tuple[object, ...]:
        return self.workflow.status, self.workflow.cleanup, self.workflow.retries

    @property
    def ended_for_good(self) -> bool:
        """Whether the workflow has ended in a step that no retry will go on with."""
        outcome, definition = self.workflow.outcome, self.definition
        undone = outcome and definition.compensate_on_failure and definition.has_compensations
        return self.workflow.entered and (outcome is WorkflowStatus.CANCELLED or bool(undone))

    @property
    def step(self) -> Step:
        return self.definition.steps[self.workflow.position]

    @property
    def state(self) -> dict[str, Json]:
        """In stored form, and read only when asked for. Change it through `set_state` or `update_state`."""
        if self.snapshot.state is None:
            self.snapshot.state = codec.loads(self._state_text)
        return self.snapshot.state

    @property
    def _state_text(self) -> str:
        self.snapshot.state_text = self.snapshot.state_text or workflows.state(self.tx, self.workflow.id)
        return self.snapshot.state_text

    @property
    def state_limit(self) -> int:
        return min(self.engine.settings.max_state_bytes, self.definition.budget.max_state_bytes or 2**63)

    def fitted(self, state: dict[str, Json]) -> str:
        return self._within_limit(codec.dumps(state))

    def _within_limit(self, text: str) -> str:
        if len(text) > self.state_limit:
            raise GuardrailExceeded(
                f"The state would take {len(text):,} bytes, and max_state_bytes allows {self.state_limit:,}. "
                "Keep large data elsewhere, or drop old keys with prune_state_after()."
            )
        return text

    def set_state(self, state: dict[str, Json]) -> None:
        self.snapshot.state_text = self.fitted(state)
        self.snapshot.state = state
        self._state_changed = True

    def update_state(self, output: str) -> None:
        self.snapshot.state_text = self._within_limit(codec.merged(self._state_text, output))
        self.snapshot.state = None
        self._state_changed = True

    def log(
        self, event: history.Event, details: dict[str, Any] | None = None, data: str | None = None
    ) -> None:
        history.append(
            self.tx, self.workflow.id, event, self.workflow.position, self.workflow.visit, details, data
        )

    def finish(self, job: Job, *others: Job) -> None:
        """Remove a job. Unless its lease is still held, `Conflict` ends the transition."""
        self._finished = job, jobs.finish(self.tx, job, *others)
        if not self._lock:  # Read afresh, the workflow may have moved on. Find out before acting on the job.
            self.tx.flush()

    def call(
        self,
        ref: HandlerRef,
        role: Role,
        slot: int = CALL,
        *,
        place: tuple[int, int] | None = None,
        since: int | None = None,
    ) -> None:
        """Add a job that runs a handler. `place` is its visit and position, if not the current ones."""
        if slot in self.still_running:
            return
        options = self.engine.options(ref, self.definition)
        job = new_job(self.workflow, self.definition, role, slot, options, place)
        if self._appetite(ref, options):
            self._lease(job)
        lease = self.engine.settings.lease_seconds
        if self._finished and not self._finished[1].sent and self._finished[0].slot == slot:
            (finished, delete), self._finished = self._finished, None
            if jobs.differs_only_in_place(finished, job):
                # The workflow's row has the place, and its revision is the fence: see calls.take_back.
                self.tx.withdraw(delete)
            else:
                jobs.succeed(self.tx, finished, job, lease)
                self.tx.supersede(delete)
        else:
            jobs.add(self.tx, job, since=since, lease=lease)

    def take(self, ref: HandlerRef, slots: range) -> int:
        """Add as many of these items as the worker wants to go straight on with, and say how many."""
        options = self.engine.options(ref, self.definition)
        wanted = slots[: self._appetite(ref, options)]
        for slot in wanted[:1] if self.workflow.deadline else wanted:
            self._lease(job := new_job(self.workflow, self.definition, Role.ITEM, slot, options))
            jobs.add(self.tx, job, lease=self.engine.settings.lease_seconds)
        return len(self.taken) if wanted else 0

    def _appetite(self, ref: HandlerRef, options: Options) -> int:
        return (
            self.taker.appetite(ref, options)
            if self.taker and not (self.taken or self.workflow.paused)
            else 0
        )

    def _lease(self, job: Job) -> None:
        job.token, job.attempts = self.taker.token if self.taker else None, 1
        self.taken.append(job)

    def wake(
        self,
        role: Role = Role.WAKE,
        slot: int | None = None,
        *,
        at: int | None = None,
        subject: int | None = None,
    ) -> None:
        """Leave this workflow a job that runs no handler."""
        job = new_job(self.workflow, self.definition, role, slot or jobs.wake_slot())
        job.subject = subject
        jobs.add(self.tx, job, at=at)

    def send_command(self, workflow_id: int, role: Role) -> None:
        """A transition changes one workflow. To affect another, it leaves that one a job."""
        job = new_job(self.workflow, self.definition, role, jobs.wake_slot())
        job.workflow_id, job.label = workflow_id, f"{self.definition.name}.{role}"
        jobs.add(self.tx, job)


def new_job(
    workflow: Workflow,
    definition: Definition,
    role: Role,
    slot: int,
    options: Options | None = None,
    place: tuple[int, int] | None = None,
) -> Job:
    visit, position = place or (workflow.visit, workflow.position)
    options = options or definition.defaults
    label = label_of(definition, role, position)
    return Job(workflow.id, slot, visit, position, role, label, options.queue or "", RANKS[options.priority])


def label_of(definition: Definition, role: Role, position: int) -> str:
    what = (
        role if role in (Role.ON_CANCEL, Role.ON_FAILURE, Role.DEADLINE) else definition.step_name(position)
    )
    return f"{definition.name}.{what or 'end'}"


def not_found(workflow_id: object) -> WorkflowNotFound:
    return WorkflowNotFound(
        f"There is no workflow {workflow_id}. Check the id; it may also have been purged."
    )
