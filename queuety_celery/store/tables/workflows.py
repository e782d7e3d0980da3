"""The workflows table. A workflow's row is locked before anything else of that workflow."""

from collections.abc import Collection, Sequence
from enum import StrEnum
from typing import Any, Literal, NamedTuple

import msgspec

from ... import codec
from ...errors import ConfigurationError, Failure
from ..db.faults import Busy
from ..db.sql import Rows, Sql, pack, unpack
from ..db.transaction import Row, Statement, Transaction
from . import states
from .key_lists import KeyList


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
    question: str | None = None
    passed: dict[str, int] = {}  # By name, the id of the last signal that it has seen and not wanted.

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
    ancestors: list[int] = []  # Its parent first.
    owned_depth: int = 0  # How many of its nearest ancestors own it, as a part of a step or of such a part.
    forked_from: int | None = None

    position: int = 0
    # How many steps it has completed; so also which pass of a loop this is. Stored records say "visit".
    step_seq: int = msgspec.field(default=0, name="visit")
    entered: bool = False
    waiting: Waiting | None = None
    paused: bool = False
    outcome: WorkflowStatus | None = None
    error: Failure | None = None
    failures: int = 0
    retries: int = 0
    # A child of its open step was cancelled with work that nothing undoes, and a new one would repeat that.
    unrepeatable: bool = False

    cleanup: Cleanup | None = None
    compensations_left: int | None = None  # None until compensation has begun.
    hook_ran_for: WorkflowStatus | None = None
    hook_failed: bool = False
    cleanup_error: Failure | None = None

    deadline: int | None = None
    started_workflows: int = 0
    idle_steps: int = 0
    answered: bool = False
    asked: dict[int, int] = {}  # By position, how many questions have opened there.
    loops: dict[int, tuple[int, int]] = {}  # A repeat's position: its target, and the passes so far.
    groups: dict[str, tuple[int, int, int, int]] = {}  # The parent, first id, last id and size.
    written: KeyList | None = None  # Kept only by a child, for its parent.
    # The keys written since a wait first stored other workflows' states, here or in a relative.
    since_results: KeyList | None = None
    payload_keys: KeyList = []  # These two are kept only for pruning.
    recent_keys: list[KeyList] = []

    # The stored fields that this release cannot read whole: each as it was stored, and as it was read.
    newer_fields: dict[str, tuple[Any, Any]] = {}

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
    finished_at: int | None
    state: states.Stored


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
    INSERT INTO {workflows}
        (revision, record, state_patch, layer_bytes, created_at, name, status, retries, parent_id)
    VALUES (0, :record, :patch, :layer_bytes, {now}, :name, 'running', 0, :parent_id)
""")
_CHANGING = "revision record state_patch layer_bytes status cleanup retries finished_at"
# The row always exists, so `name` and `created_at` are only there to make the INSERT valid.
_SAVE = Rows("workflows", "id name created_at " + _CHANGING, update=_CHANGING)
_COLUMNS = "JSON_ARRAY(id, revision, finished_at, layer_bytes), record, state_patch"
_READ = Sql(f"SELECT {_COLUMNS} FROM {{workflows}} WHERE id = :id")
_LOCK = Sql(_READ.text + " {for_update}")
_WITH_HEADERS = Sql(f"""
    SELECT {_COLUMNS}, headers, id FROM {{workflows}} LEFT JOIN {{constants}} ON workflow_id = id
    WHERE id IN [ids]
""")
_REVISIONS = "SELECT id, revision FROM {workflows} {by_key} WHERE id IN [ids] ORDER BY id"
_LOCK_REVISIONS = {True: Sql(_REVISIONS + " {for_update}"), False: Sql(_REVISIONS + " {skip_locked}")}
_STANDINGS = Sql("SELECT id, status, cleanup, retries, finished_at FROM {workflows} WHERE id IN [ids]")
_STANDING = "SELECT id, status, cleanup, retries, finished_at FROM {workflows} WHERE id = :id"
_LOCK_STANDING = {True: Sql(_STANDING + " {for_share}"), False: Sql(_STANDING + " {skip_locked}")}
_CHILDREN = Sql(
    "SELECT id FROM {workflows} WHERE parent_id = :id AND id BETWEEN :first AND :last ORDER BY id"
)


def decode(workflow_id: int, text: str) -> Workflow:
    try:
        workflow = msgspec.convert(record := codec.loads(text), Workflow, str_keys=True)
    except (ValueError, msgspec.ValidationError) as error:
        raise ConfigurationError(
            f"The record of workflow {workflow_id} is damaged ({error}). Restore its row from a backup."
        ) from None
    if (known := msgspec.to_builtins(workflow)) != record:
        workflow.newer_fields = {
            name: (value, known.get(name)) for name, value in record.items() if value != known.get(name)
        }
    workflow.id = workflow_id
    return workflow


def encode(workflow: Workflow) -> str:
    """Keeps what a newer release has stored, in every field that this one has not changed."""
    record = msgspec.to_builtins(workflow)
    for name, (stored, known) in record.pop("newer_fields", {}).items():
        if record.get(name) == known:
            record[name] = stored
    return codec.dumps(record)


def decode_row(row: Row) -> Loaded:
    workflow_id, revision, finished_at, layer_bytes = codec.loads(row[0])
    return Loaded(
        decode(workflow_id, row[1]), revision, finished_at, states.Stored(unpack(row[2]), layer_bytes)
    )


def insert(tx: Transaction, workflow: Workflow, name: str, state: states.Stored) -> Statement:
    return tx.run(
        _INSERT, record=encode(workflow), **state._asdict(), name=name.encode(), parent_id=workflow.parent_id
    )


def save(
    tx: Transaction, workflow: Workflow, revision: int, finished_at: int | None, state: states.Stored
) -> None:
    """The workflow's row must be locked."""
    record = encode(workflow)
    listed = str(workflow.status), workflow.cleanup, workflow.retries, finished_at
    row = workflow.id, b"", 0, revision, record, pack(state.patch), state.layer_bytes, *listed
    tx.put(_SAVE, row, key=workflow.id, size=2 * len(record) + len(state.patch))


def load(tx: Transaction, workflow_id: int, *, lock: bool) -> Loaded | None:
    found = tx.run(_LOCK if lock else _READ, id=workflow_id)
    if lock:
        tx.read_clock()
    tx.flush()
    return decode_row(found.rows[0]) if found.rows else None


def read_with_headers(tx: Transaction, ids: Collection[int]) -> Statement:
    """Its rows end in the headers and the id. Each is left for `decode_row`, so a bad one spoils no other."""
    return tx.run(_WITH_HEADERS, ids=ids)


def lock_revisions(tx: Transaction, ids: Collection[int]) -> Statement:
    """Lock workflows by ascending id. Its rows are (id, revision), less any that it could not wait for."""
    return tx.run(_LOCK_REVISIONS[tx.waits], ids=ids)


def whole(tx: Transaction, ids: Collection[int]) -> dict[int, Listed]:
    return {
        id_: Listed(decode(id_, found.record), found.created_at, found.finished_at, found.state)
        for id_, found in states.read(tx, ids).items()
    }


def standings(tx: Transaction, ids: Sequence[int], *, lock: bool = False) -> dict[int, Standing]:
    if lock:  # One by one: a locking scan would wait for rows that are none of our business.
        queries = [tx.run(_LOCK_STANDING[tx.waits], id=each) for each in sorted(ids)]
    else:
        queries = [tx.run(_STANDINGS, ids=ids[start : start + 1000]) for start in range(0, len(ids), 1000)]
    tx.flush()
    found = {row[0]: Standing(*row) for query in queries for row in query.rows}
    if lock and not tx.waits and standings(tx, [each for each in ids if each not in found]):
        raise Busy
    return found


def children(tx: Transaction, parent_id: int, first: int = 0, last: int = 2**63 - 1) -> list[int]:
    return [row[0] for row in tx.rows(_CHILDREN, id=parent_id, first=first, last=last)]
