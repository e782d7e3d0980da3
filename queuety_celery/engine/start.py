"""Starting workflows. This only inserts, so it can be part of any transaction."""

import secrets
from collections.abc import Iterable

from .. import codec
from ..codec import Json
from ..definition.model import Definition
from ..store.db import workflow_ids
from ..store.db.sql import micros
from ..store.db.transaction import Transaction
from ..store.tables import constants, history, jobs, states, workflows
from ..store.tables.jobs import CALL, DEADLINE, Role
from ..store.tables.workflows import Workflow
from .core import Engine
from .transition import engine_job, new_job

_AT_A_TIME = 200
_BYTES_AT_A_TIME = 8 * 2**20


def new_workflow(definition: Definition, payload: dict[str, Json]) -> Workflow:
    return Workflow(
        uid=secrets.token_hex(12),
        definition=definition.stored.hash,
        bound=definition.stored.bound is not None,
        payload_keys=list(payload) if definition.prune_state_after else [],
    )


def start(
    engine: Engine,
    tx: Transaction,
    definition: Definition,
    runs: Iterable[tuple[Workflow, dict[str, Json]]],
    headers: str | None,
) -> list[int]:
    """Insert each workflow with its payload and its first job. The definition must be stored already."""
    ids: list[int] = []
    batch: list[tuple[Workflow, str]] = []
    size = 0
    for workflow, payload in runs:
        batch.append((workflow, codec.dumps_within(payload, engine.settings.max_state_bytes, "The payload")))
        size += len(batch[-1][1])
        if len(batch) == _AT_A_TIME or size > _BYTES_AT_A_TIME:
            ids += _insert(engine, tx, definition, batch, headers)
            batch, size = [], 0
    return ids + _insert(engine, tx, definition, batch, headers)


def _insert(
    engine: Engine,
    tx: Transaction,
    definition: Definition,
    batch: list[tuple[Workflow, str]],
    headers: str | None,
) -> list[int]:
    budget = definition.budget
    inserts, highest_id = [], engine.database.ids.highest
    for workflow, state in batch:
        # Any other beginning reads or locks, so it is left to a wake job; and so is a broken budget.
        simple = workflow.position < len(definition.steps) and len(state) <= (
            budget.max_state_bytes or len(state)
        )
        workflow.entered = simple and definition.steps[workflow.position].opening_call is not None
        if budget.must_complete_within:
            workflow.deadline = tx.now + micros(budget.must_complete_within)
        inserts.append(workflows.insert(tx, workflow, definition.name, states.initial(state)))
    tx.read_clock()
    if workflow_ids.withdraw_if_reused(tx, [insert.new_id for insert in inserts], highest_id):
        return _insert(engine, tx, definition, batch, headers)
    for (workflow, state), insert in zip(batch, inserts, strict=True):
        workflow.id = insert.new_id
        history.append(tx, workflow.id, history.Event.STARTED, data=state)
        states.add_first_layer(tx, workflow.id, state)
        constants.add(tx, workflow.id, definition.stored.bound, headers)
        if workflow.entered and (ref := definition.steps[workflow.position].opening_call):
            jobs.schedule(tx, new_job(workflow, definition, Role.STEP, CALL, engine.options(ref, definition)))
        else:
            jobs.schedule(tx, engine_job(engine, workflow, definition))
        if workflow.deadline:
            jobs.schedule(
                tx, engine_job(engine, workflow, definition, Role.DEADLINE, DEADLINE), at=workflow.deadline
            )
    return [workflow.id for workflow, _ in batch]
