"""Sending signals, and people's answers."""

from dataclasses import dataclass, replace
from functools import partial

from .. import codec
from ..definition import checks
from ..engine.core import Engine
from ..engine.snapshot import Snapshot
from ..engine.transition import engine_job
from ..errors import IdempotencyConflict, InvalidArgument, InvalidTransition, WorkflowNotFound
from ..store.db.transaction import Transaction
from ..store.tables import history, jobs, keys, signals
from ..store.tables.history import Event
from ..store.tables.keys import Key
from ..store.tables.signals import ANY_STEP, Address
from ..store.tables.workflows import WorkflowStatus
from . import idempotency, questions
from .questions import Answer


@dataclass(frozen=True)
class Message:
    workflow_id: int
    name: str
    data: str
    key: str | None
    question: str | None
    step: str | None = None
    is_answer: bool = False

    @classmethod
    def of(
        cls, engine: Engine, workflow_id: int, name: object, data: object, key: object, question: object
    ) -> "Message":
        stored = codec.prepare({} if data is None else data, "data")
        return cls(
            workflow_id,
            checks.name(name, "A signal's name", error=InvalidArgument),
            codec.dumps_within(stored, engine.settings.max_state_bytes, "The signal's data"),
            None if key is None else checks.name(key, "idempotency_key", error=InvalidArgument),
            None if question is None else checks.name(question, "question", error=InvalidArgument),
        )


def signal(engine: Engine, message: Message, connection: object) -> None:
    if engine.shares_transaction(connection):
        return _signal_inside(engine, message, connection)
    return _send(engine, message)


def answer(engine: Engine, message: Message, step: str | None) -> None:
    """Like `signal`, but only for a question, even if its step would take a plain signal too."""
    _send(engine, replace(message, is_answer=True, step=step))


def _send(engine: Engine, message: Message) -> None:
    def send(tx: Transaction) -> None:
        # The lock puts the signal clearly before or after the transition that decides a time-out.
        snapshot = Snapshot.load(engine, tx, message.workflow_id, lock=True)
        if not _sent_before(engine, tx, message):
            _store(engine, tx, snapshot, message, _address(tx, snapshot, message), locked=True)

    engine.database.transact(send)


def _signal_inside(engine: Engine, message: Message, connection: object) -> None:
    """Takes no lock on the workflow. An answer whose question closes before the commit reaches no other."""
    load = partial(Snapshot.load, engine, workflow_id=message.workflow_id)
    try:
        known = engine.database.read(load)
    except WorkflowNotFound:  # The same transaction may have dispatched it.
        known = None
    # The caller's snapshot may be too old to show the first signal, which may have completed the workflow.
    if engine.database.read(partial(_sent_before, engine, message=message)):
        return
    address = engine.database.read(partial(_address, snapshot=known, message=message)) if known else None

    def send(tx: Transaction) -> None:
        if not _sent_before(engine, tx, message):
            snapshot = known or load(tx)
            _store(engine, tx, snapshot, message, address or _address(tx, snapshot, message), locked=False)

    engine.borrower.transact(connection, send)


def _address(tx: Transaction, snapshot: Snapshot, message: Message) -> Address:
    """Empty for a signal that is no answer."""
    if message.is_answer or message.question or questions.expects_an_answer(snapshot, message.name):
        answer = Answer(message.name, message.data, message.step, message.question)
        return questions.address(tx, snapshot, answer)
    return Address()


def _store(
    engine: Engine, tx: Transaction, snapshot: Snapshot, message: Message, address: Address, *, locked: bool
) -> None:
    _check_status(snapshot)
    workflow = snapshot.workflow
    if message.key and (
        use := keys.take(tx, Key.of_signal(message.key, workflow.id), _digest(message), workflow.id)
    ):
        return _check_same(engine, tx, message, use)
    signals.add(tx, workflow.id, message.name, message.data, address, locked=locked)
    details = {"signal": message.name} | ({"question": address.question} if address.question else {})
    position = None if address.position == ANY_STEP else address.position
    history.append(tx, workflow.id, Event.SIGNAL, position, details=details, data=message.data)
    if workflow.waiting or not locked:  # With no lock on the workflow, nobody can say whether it waits.
        jobs.schedule(tx, engine_job(engine, workflow, snapshot.definition))
    return None


def _sent_before(engine: Engine, tx: Transaction, message: Message) -> bool:
    """A repeat does nothing, even if the first one has since let the workflow complete."""
    if use := message.key and keys.find(tx, Key.of_signal(message.key, message.workflow_id)):
        _check_same(engine, tx, message, use)
    return bool(use)


def _digest(message: Message) -> str:
    return idempotency.digest(_request(message, codec.loads(message.data)))


def _request(message: Message, data: codec.Json) -> codec.Json:
    return [message.name, data, *filter(None, [message.question])]


def _check_same(engine: Engine, tx: Transaction, message: Message, use: keys.Use) -> None:
    key, data = Key.of_signal(message.key or "", message.workflow_id), codec.loads(message.data)
    if not idempotency.repeats(engine, tx, key, use, data, partial(_request, message)):
        raise IdempotencyConflict(
            f"The idempotency key {message.key!r} was already used for another signal to workflow "
            f"{use.workflow_id}. Use a new key for a new signal.",
            use.workflow_id,
        )


def _check_status(snapshot: Snapshot) -> None:
    workflow = snapshot.workflow
    if workflow.outcome in (WorkflowStatus.COMPLETED, WorkflowStatus.CANCELLED):
        raise InvalidTransition(f"Workflow {workflow.id} is {workflow.status}, so no signal can reach it.")
