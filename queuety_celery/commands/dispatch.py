"""Dispatching workflows on a caller's behalf, in a transaction of our own or in theirs."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, TypeVar

from .. import codec
from ..codec import Json
from ..definition.model import Definition
from ..engine.core import Engine
from ..engine.start import new_workflow, start
from ..errors import IdempotencyConflict
from ..store.db.transaction import Transaction
from ..store.tables import definitions, keys
from ..store.tables.keys import Key
from . import backlog, idempotency

T = TypeVar("T")


def dispatch(
    engine: Engine, definition: Definition, payload: object, key: str | None, connection: Any
) -> int:
    state = codec.prepare_payload(payload)
    headers = engine.capture_headers(definition.name)
    return _transact(
        engine, definition, connection, lambda tx: _start_once(engine, tx, definition, state, headers, key)
    )


def dispatch_many(
    engine: Engine, definition: Definition, payloads: Iterable[object], connection: Any
) -> list[int]:
    states = [codec.prepare_payload(payload, f"payloads[{index}]") for index, payload in enumerate(payloads)]
    headers = engine.capture_headers(definition.name)

    def start_all(tx: Transaction) -> list[int]:
        return start(
            engine, tx, definition, ((new_workflow(definition, state), state) for state in states), headers
        )

    return _transact(engine, definition, connection, start_all)


def _transact(engine: Engine, definition: Definition, connection: Any, work: Callable[[Transaction], T]) -> T:
    with_definition = partial(definitions.storing, definition, work)
    if not engine.shares_transaction(connection):
        return backlog.transact(engine, definition, with_definition)
    if engine.database.dialect.sqlite:  # The caller may hold SQLite's one write lock.
        return engine.borrower.transact(connection, with_definition)
    engine.definitions.store(definition)  # Apart, or its row would stay locked until the caller commits.
    return engine.borrower.transact(connection, work)


def _start_once(
    engine: Engine,
    tx: Transaction,
    definition: Definition,
    state: dict[str, Json],
    headers: str | None,
    key: str | None,
) -> int:
    workflow = new_workflow(definition, state)
    if key is None:
        return start(engine, tx, definition, [(workflow, state)], headers)[0]
    scoped = Key.of_dispatch(key, definition.name)
    if use := keys.take(tx, scoped, idempotency.digest(state)):
        if not idempotency.repeats(engine, tx, scoped, use, state):
            raise IdempotencyConflict(
                f"The idempotency key {key!r} already started workflow {use.workflow_id}, with another "
                "payload. Use a new key for new work.",
                use.workflow_id,
            )
        return use.workflow_id
    workflow.idempotency_key = key
    keys.assign(tx, scoped, start(engine, tx, definition, [(workflow, state)], headers)[0])
    return workflow.id
