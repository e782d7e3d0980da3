"""Dispatching a workflow on a caller's behalf."""

from .. import codec
from ..codec import Json
from ..definition.model import Definition
from ..errors import IdempotencyConflict
from ..store import keys
from ..store.keys import Key
from ..store.transaction import Transaction
from .core import Engine
from .start import new_workflow, start


def dispatch(engine: Engine, definition: Definition, payload: object, key: str | None) -> int:
    state = codec.prepare_payload(payload)
    engine.definitions.store(definition)
    return engine.database.transact(lambda tx: _start_once(engine, tx, definition, state, key))


def _start_once(
    engine: Engine, tx: Transaction, definition: Definition, state: dict[str, Json], key: str | None
) -> int:
    workflow = new_workflow(definition, state)
    if key is None:
        return start(engine, tx, definition, [(workflow, state)])[0]
    scoped, digest = Key.of_dispatch(key, definition.name), codec.digest(state)
    if use := keys.take(tx, scoped, digest):
        if use.digest != digest:
            raise IdempotencyConflict(
                f"The idempotency key {key!r} already started workflow {use.workflow_id}, with another "
                "payload. Use a new key for new work.",
                use.workflow_id,
            )
        return use.workflow_id
    workflow.idempotency_key = key
    keys.assign(tx, scoped, start(engine, tx, definition, [(workflow, state)])[0])
    return workflow.id
