"""Sending signals, and people's answers."""

from dataclasses import dataclass
from functools import partial

from .. import codec
from ..definition import checks
from ..definition.model import SignalWait
from ..engine.core import Engine
from ..engine.snapshot import Snapshot
from ..engine.steps.signals import fits, matches, satisfied
from ..engine.transition import Transition, close, engine_job
from ..errors import IdempotencyConflict, InvalidArgument, InvalidTransition, WorkflowNotFound
from ..store.db.transaction import Transaction
from ..store.tables import history, jobs, keys, signals
from ..store.tables.keys import Key
from ..store.tables.workflows import WorkflowStatus
from . import idempotency


@dataclass(frozen=True)
class Message:
    workflow_id: int
    name: str
    data: str
    key: str | None

    @classmethod
    def of(cls, engine: Engine, workflow_id: int, name: object, data: object, key: object) -> "Message":
        stored = codec.prepare({} if data is None else data, "data")
        return cls(
            workflow_id,
            checks.name(name, "A signal's name", error=InvalidArgument),
            codec.dumps_within(stored, engine.settings.max_state_bytes, "The signal's data"),
            None if key is None else checks.name(key, "idempotency_key", error=InvalidArgument),
        )


def signal(engine: Engine, message: Message, connection: object) -> None:
    if engine.shares_transaction(connection):
        return _signal_inside(engine, message, connection)

    def send(tx: Transaction) -> None:
        # The lock puts the signal clearly before or after the transition that decides a time-out.
        snapshot = Snapshot.load(engine, tx, message.workflow_id, lock=True)
        if not _sent_before(engine, tx, message):
            _store(engine, tx, snapshot, message, wake=snapshot.workflow.waiting is not None)

    return engine.database.transact(send)


def _signal_inside(engine: Engine, message: Message, connection: object) -> None:
    """With no lock on the workflow, nobody can say whether it waits. So there is always a wake job."""
    load = partial(Snapshot.load, engine, workflow_id=message.workflow_id)
    try:
        known = engine.database.read(load)
    except WorkflowNotFound:  # The same transaction may have dispatched it.
        known = None
    # The caller's snapshot may be too old to show the first signal, which may have completed the workflow.
    if engine.database.read(partial(_sent_before, engine, message=message)):
        return

    def send(tx: Transaction) -> None:
        if not _sent_before(engine, tx, message):
            _store(engine, tx, known or load(tx), message, wake=True)

    engine.borrower.transact(connection, send)


def answer(engine: Engine, message: Message, step_name: str | None) -> None:
    """Like `signal`, but only for a question that is being asked: a double click approves one draft."""

    def send(tx: Transaction) -> None:
        transition = Transition.lock(engine, tx, message.workflow_id)
        if not _sent_before(engine, tx, message):
            _check_status(transition.snapshot)
            position = _question(transition, message, step_name)
            _store(
                engine,
                tx,
                transition.snapshot,
                message,
                position,
                wake=transition.workflow.waiting is not None,
            )
            transition.workflow.answered = True
            close(tx, [transition])

    engine.database.transact(send)


def _store(
    engine: Engine,
    tx: Transaction,
    snapshot: Snapshot,
    message: Message,
    position: int | None = None,
    *,
    wake: bool,
) -> None:
    _check_status(snapshot)
    workflow = snapshot.workflow
    if message.key and (
        use := keys.take(tx, Key.of_signal(message.key, workflow.id), _digest(message), workflow.id)
    ):
        return _check_same(engine, tx, message, use)
    signals.add(tx, workflow.id, message.name, message.data, position)
    history.append(tx, workflow.id, history.Event.SIGNAL, details={"signal": message.name}, data=message.data)
    if wake:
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
    return [message.name, data]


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


def _question(transition: Transition, message: Message, step_name: str | None) -> int | None:
    """The position of the wait that this answers; None for whichever comes first."""
    workflow = transition.workflow
    waits = {
        position: step
        for position, step in enumerate(transition.definition.steps)
        if isinstance(step, SignalWait) and message.name in step.signals and step_name in (None, step.name)
    }
    step, waiting = waits.get(workflow.position), workflow.waiting
    if step and waiting and not workflow.outcome:
        matched = matches(step, workflow, waiting, transition.tx)
        if satisfied(step, matched) or any(signal.name == message.name for signal in matched):
            why = f"its step {step.name!r} has been answered already"
        elif waiting.over(transition.tx.now):
            why = f"its step {step.name!r} has timed out"
        elif not fits(step, waiting, message.data):
            why = f"the data does not match what its step {step.name!r} waits for"
        else:
            return workflow.position
    elif not (ahead := [each for each in waits if each >= workflow.position + workflow.entered]):
        why = f"no step{f' named {step_name!r}' if step_name else ''} is waiting for that, or is going to"
    elif workflow.answered:
        why = f"it has not reached its step {waits[ahead[0]].name!r}. Answer when it is waiting there"
    else:
        return ahead[0] if step_name else None
    raise InvalidTransition(
        f"Workflow {workflow.id} is {workflow.status}, and cannot take the answer {message.name!r}: {why}."
    )
