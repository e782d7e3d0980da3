"""The workflows table. A workflow's row is locked before anything else of that workflow."""

from collections.abc import Sequence
from enum import StrEnum
from typing import Any, Literal, NamedTuple

import msgspec

from ... import codec
from ...errors import Failure
from ..db.sql import Sql, pack, unpack
from ..db.transaction import Statement, Transaction


class WorkflowStatus(StrEnum):
    RUNNING = "running"
    PAUSED = "paused"
    WAITING_FOR_SIGNAL = "waiting_for_signal"
    WAITING_FOR_WORKFLOWS = "waiting_for_workflows"
    COMPLETED = "completed"
    FAILED = "failed"
    CANCELLED = "cancelled"


WaitType = Literal["signal", "workflow", "delay"]
# "draining": the workflow has ended, and work that was running at that moment has not.
Cleanup = Literal["draining", "running", "done", "failed"]
_WAITING = {"signal": WorkflowStatus.WAITING_FOR_SIGNAL, "workflow": WorkflowStatus.WAITING_FOR_WORKFLOWS}


class Waiting(msgspec.Struct, frozen=True, omit_defaults=True):
    type: WaitType
    until: int | None = None
    correlation: str | None = None

    def over(self, now: int) -> bool:
        return self.until is not None and now >= self.until


class Workflow(msgspec.Struct, omit_defaults=True, kw_only=True):
    """Where a workflow stands. It is read for every job, so nothing in it grows with the work done."""

    id: int = 0
    uid: str
    definition: str
    bound: bool = False
    idempotency_key: str | None = None
    parent_id: int | None = None
    forked_from: int | None = None

    position: int = 0
    visit: int = 0  # How many steps it has completed; so also which pass of a loop this is.
    entered: bool = False
    waiting: Waiting | None = None
    paused: bool = False
    outcome: WorkflowStatus | None = None
    error: Failure | None = None
    failures: int = 0
    retries: int = 0

    cleanup: Cleanup | None = None
    compensations_left: int | None = None  # None until compensation has begun.
    hook_ran_for: WorkflowStatus | None = None
    hook_failed: bool = False
    cleanup_error: Failure | None = None

    deadline: int | None = None
    started_workflows: int = 0
    idle_steps: int = 0
    answered: bool = False
    loops: dict[int, tuple[int, int]] = {}  # A repeat's position: its target, and the passes so far.
    groups: dict[str, tuple[int, int, int, int]] = {}  # The parent, first id, last id and size.
    written: list[str] | None = None  # Kept only for a parent that is going to merge them.
    payload_keys: list[str] = []  # These two are kept only for pruning.
    recent_keys: list[list[str]] = []

    @property
    def half_undone(self) -> bool:
        """Whether its cleanup failed before every step was compensated, and not merely in a hook."""
        return self.cleanup == "failed" and not self.hook_failed

    @property
    def status(self) -> WorkflowStatus:
        if self.outcome:
            return self.outcome
        if self.paused:
            return WorkflowStatus.PAUSED
        return _WAITING.get(self.waiting.type if self.waiting else "", WorkflowStatus.RUNNING)


class Loaded(NamedTuple):
    workflow: Workflow
    revision: int
    state: str | None


class Standing(NamedTuple):
    """What one workflow needs to know of another."""

    id: int
    status: str
    cleanup: str | None
    retries: int
    finished_at: int | None

    @property
    def outcome(self) -> str | None:
        return self.status if self.finished_at else None

    @property
    def final(self) -> bool:
        return self.status in (WorkflowStatus.COMPLETED, WorkflowStatus.CANCELLED)

    @property
    def cleaning_up(self) -> bool:
        return self.cleanup in ("draining", "running")


class Listed(NamedTuple):
    workflow: Workflow
    created_at: int
    finished_at: int | None
    state: str | None


_INSERT = Sql("""
    INSERT INTO {workflows} (revision, record, state, bound, created_at, name, status, retries, parent_id)
    VALUES (0, :record, :state, :bound, {now}, :name, 'running', 0, :parent_id)
""")
_SAVE = Sql("""
    UPDATE {workflows}
    SET revision = revision + 1, record = :record, state = COALESCE(:state, state), status = :status,
        cleanup = :cleanup, retries = :retries,
        finished_at = CASE WHEN :just_failed THEN {now} WHEN :ended THEN COALESCE(finished_at, {now}) END
    WHERE id = :id AND revision = :revision
""")
_SAVE_IN_PLACE = Sql("""
    UPDATE {workflows} SET revision = revision + 1, record = :record, state = COALESCE(:state, state)
    WHERE id = :id AND revision = :revision
""")
_READ = Sql("SELECT record, revision FROM {workflows} WHERE id = :id")
_LOCK = Sql(_READ.text + " {for_update}")
_LOCK_AT = Sql("SELECT 1 FROM {workflows} WHERE id = :id AND revision = :revision {for_update}")
_TRY_LOCK = Sql("SELECT 1 FROM {workflows} WHERE id = :id {skip_locked}")
_OUTDATE = Sql("UPDATE {workflows} SET revision = revision + 1 WHERE id = :id")
_STATE = Sql("SELECT state FROM {workflows} WHERE id = :id")
_WHOLE = Sql("SELECT record, created_at, finished_at, state FROM {workflows} WHERE id = :id")
_STANDINGS = Sql("SELECT id, status, cleanup, retries, finished_at FROM {workflows} WHERE id IN [ids]")
_STANDING_LOCKED = Sql(
    "SELECT id, status, cleanup, retries, finished_at FROM {workflows} WHERE id = :id {for_share}"
)
_STATES = Sql("SELECT id, record, state FROM {workflows} WHERE id IN [ids]")
_CHILDREN = Sql(
    "SELECT id FROM {workflows} WHERE parent_id = :id AND id BETWEEN :first AND :last ORDER BY id"
)


def decode(workflow_id: int, record: str) -> Workflow:
    workflow = msgspec.convert(codec.loads(record), Workflow, str_keys=True)
    workflow.id = workflow_id
    return workflow


def encode(workflow: Workflow) -> dict[str, Any]:
    record: dict[str, Any] = msgspec.to_builtins(workflow)
    return record


def insert(tx: Transaction, workflow: Workflow, name: str, state: str, bound: str | None) -> Statement:
    return tx.run(
        _INSERT,
        record=codec.dumps(encode(workflow)),
        state=pack(state),
        bound=bound and pack(bound),
        name=name.encode(),
        parent_id=workflow.parent_id,
    )


def save(
    tx: Transaction,
    workflow: Workflow,
    record: dict[str, Any],
    revision: int,
    state: str | None,
    *,
    same_standing: bool,
    just_failed: bool,
) -> None:
    row = {
        "id": workflow.id,
        "revision": revision,
        "record": codec.dumps(record),
        "state": state and pack(state),
    }
    if same_standing:
        tx.expect(_SAVE_IN_PLACE, **row)
    else:
        standing = {"status": workflow.status.value, "cleanup": workflow.cleanup, "retries": workflow.retries}
        tx.expect(_SAVE, **row, **standing, ended=workflow.outcome is not None, just_failed=just_failed)


def load(tx: Transaction, workflow_id: int, *, lock: bool) -> Loaded | None:
    row = tx.row(_LOCK if lock else _READ, id=workflow_id)
    return Loaded(decode(workflow_id, row[0]), row[1], None) if row else None


def lock_at(tx: Transaction, workflow_id: int, revision: int) -> Statement:
    return tx.expect(_LOCK_AT, id=workflow_id, revision=revision)


def try_lock(tx: Transaction, workflow_id: int) -> bool:
    return bool(tx.rows(_TRY_LOCK, id=workflow_id))


def outdate_snapshots(tx: Transaction, workflow_id: int) -> None:
    tx.run(_OUTDATE, id=workflow_id)


def state(tx: Transaction, workflow_id: int) -> str:
    rows = tx.rows(_STATE, id=workflow_id)
    return unpack(rows[0][0]) if rows else "{}"


def whole(tx: Transaction, workflow_id: int) -> Listed | None:
    row = tx.row(_WHOLE, id=workflow_id)
    return Listed(decode(workflow_id, row[0]), row[1], row[2], unpack(row[3])) if row else None


def standings(tx: Transaction, ids: Sequence[int], *, lock: bool = False) -> dict[int, Standing]:
    if lock:  # One by one: a locking scan would wait for rows that are none of our business.
        queries = [tx.run(_STANDING_LOCKED, id=each) for each in sorted(ids)]
    else:
        queries = [tx.run(_STANDINGS, ids=ids[start : start + 1000]) for start in range(0, len(ids), 1000)]
    tx.flush()
    return {row[0]: Standing(*row) for query in queries for row in query.rows}


def states(tx: Transaction, ids: Sequence[int]) -> dict[int, tuple[Workflow, str]]:
    return {id_: (decode(id_, record), unpack(text)) for id_, record, text in tx.rows(_STATES, ids=ids)}


def children(tx: Transaction, parent_id: int, first: int = 0, last: int = 2**63 - 1) -> list[int]:
    return [row[0] for row in tx.rows(_CHILDREN, id=parent_id, first=first, last=last)]
