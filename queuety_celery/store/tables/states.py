"""Workflows' states, stored so that a step writes only what it changed.

MySQL logs an updated row twice, so the workflow's row holds at most a few kilobytes. A small state is there
whole. A large one lies in layers, which are never updated, and the row holds a patch: what has changed since
the last layer. A patch that outgrows the row becomes the next layer.
"""

from collections.abc import Collection
from typing import NamedTuple

from ... import codec
from ..db.sql import Rows, Sql, pack, unpack
from ..db.transaction import Transaction

_IN_ROW_BYTES = 4_096


class Stored(NamedTuple):
    """What a workflow's row holds of its state."""

    patch: str
    layer_bytes: int = 0  # The size of all its layers. With none, the patch is the state.


EMPTY = Stored("{}")
_ADD = Rows("state_layers", "workflow_id start patch")
_CLEAR = Sql("DELETE FROM {state_layers} WHERE workflow_id = :workflow_id")
# One statement, so that the row and its layers are of one moment without a lock.
_READ = Sql("""
    SELECT id, layer_bytes, state_patch, record, created_at, finished_at FROM {workflows} WHERE id IN [ids]
    UNION ALL
    SELECT workflow_id, start, patch, NULL, NULL, NULL FROM {state_layers} WHERE workflow_id IN [ids]
""")


class Whole(NamedTuple):
    record: str
    created_at: int
    finished_at: int | None
    state: str


def read(tx: Transaction, ids: Collection[int]) -> dict[int, Whole]:
    """Each workflow's row, with its whole state."""
    patches: dict[int, list[str]] = {}
    found = {}
    for workflow_id, start, patch, record, *times in sorted(tx.rows(_READ, ids=ids), key=lambda row: row[:2]):
        patches.setdefault(workflow_id, []).append(unpack(patch))
        if record:  # The row starts where its layers end, so it sorts last.
            state = codec.patched(*patches[workflow_id]) if start else patches[workflow_id][0]
            found[workflow_id] = Whole(record, times[0], times[1], state)
    return found


def text(tx: Transaction, workflow_id: int) -> str:
    whole = read(tx, [workflow_id]).get(workflow_id)
    return whole.state if whole else "{}"


def initial(state: str) -> Stored:
    return Stored(state) if len(state) <= _IN_ROW_BYTES else Stored("{}", len(state))


def add_first_layer(tx: Transaction, workflow_id: int, state: str) -> None:
    """Complete `initial`, once the workflow has an id."""
    if len(state) > _IN_ROW_BYTES:
        _add(tx, workflow_id, 0, state)


def update(tx: Transaction, workflow_id: int, stored: Stored, changes: list[str], state: str) -> Stored:
    """Store the patches `changes`, which have led to `state`. Returns what the row must now hold."""
    if stored.layer_bytes:
        patch = codec.combined(stored.patch, *changes)
        if len(patch) <= _IN_ROW_BYTES:
            return Stored(patch, stored.layer_bytes)
        if stored.layer_bytes + len(patch) <= 2 * len(state):
            _add(tx, workflow_id, stored.layer_bytes, patch)
            return Stored("{}", stored.layer_bytes + len(patch))
        # More than half is overwritten values. Starting afresh writes less than the steps that wrote those.
        tx.run(_CLEAR, workflow_id=workflow_id)
    if len(state) <= _IN_ROW_BYTES:
        return Stored(state)
    _add(tx, workflow_id, 0, state)
    return Stored("{}", len(state))


def _add(tx: Transaction, workflow_id: int, start: int, patch: str) -> None:
    tx.put(_ADD, (workflow_id, start, pack(patch)), size=len(patch))
