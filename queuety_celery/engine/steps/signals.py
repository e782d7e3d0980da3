"""Waiting for signals, and so for people's answers."""

from typing import Any

from ... import codec
from ...definition import checks
from ...definition.model import ANSWERS, APPROVED, SignalWait
from ...errors import Rejected, UnstorableValue
from ...store.db.transaction import Transaction
from ...store.tables import signals
from ...store.tables.signals import Signal
from ...store.tables.workflows import Waiting, Workflow
from ..outcomes import Done, Event, Outcome, Wait
from ..quorum import Quorum
from ..snapshot import Snapshot
from ..transition import Transition
from .kind import Kind, look_up, time_limit, time_out


class SignalKind(Kind[SignalWait]):
    def enter(self, step: SignalWait, transition: Transition) -> Outcome:
        correlation = None
        if step.correlation_key:
            correlation = codec.dumps(
                codec.prepare(look_up(transition, step.correlation_key, "correlation_key"), "state")
            )
        waiting = Waiting("signal", time_limit(step, transition), correlation)
        # One that is there already is in time, whatever the limit.
        return _take(step, transition, Waiting("signal", None, correlation)) or Wait(waiting)

    def resume(self, step: SignalWait, transition: Transition, event: Event) -> Outcome | None:
        waiting = transition.workflow.waiting
        assert waiting
        if done := _take(step, transition, waiting):
            return done
        if waiting.until and waiting.over(transition.tx.now):
            return time_out(step, f"the signal {checks.listing(step.signals)}")
        return None

    def describe(self, step: SignalWait, snapshot: Snapshot, tx: Transaction) -> dict[str, Any]:
        if not (waiting := snapshot.workflow.waiting):
            return {}
        try:
            found = matches(step, snapshot.workflow, waiting, tx)
        except UnstorableValue:  # Only a process that knows the type can tell.
            found = []
        matched = [signal.name for signal in found]
        # Once it is satisfied, one more would be left over for a later wait.
        wanted = () if satisfied(step, found) else step.signals
        details = {
            "matched": matched,
            "remaining": [name for name in wanted if name not in matched],
            "result_key": step.result_key,
            "quorum": step.quorum,
            "correlation_key": step.correlation_key,
            "correlation_value": waiting.correlation and codec.preview(waiting.correlation),
        }
        return {"wait_mode": step.mode, "waiting_for": list(step.signals), "wait_details": details}


def matches(step: SignalWait, workflow: Workflow, waiting: Waiting, tx: Transaction) -> list[Signal]:
    """The oldest matching signal of each name, in the order of their arrival."""
    found = []
    for name in step.signals:
        pending = signals.pending(tx, workflow.id, name, workflow.position, waiting.until)
        if signal := next((each for each in pending if fits(step, waiting, each.data)), None):
            found.append(signal)
    return sorted(found)


def satisfied(step: SignalWait, matched: list[Signal]) -> bool:
    return bool(_quorum(step).verdict(len(matched), 0))


def fits(step: SignalWait, waiting: Waiting, text: str) -> bool:
    if not (step.match_payload or waiting.correlation):
        return True
    data = codec.comparable(text)
    if step.match_payload and not _includes(data, codec.comparable(step.match_payload)):
        return False
    if step.correlation_key and waiting.correlation:
        return _same(codec.at_path(data, step.correlation_key), codec.comparable(waiting.correlation))
    return True


def _quorum(step: SignalWait) -> Quorum:
    return Quorum.of(step.mode, step.quorum, len(step.signals))


def _includes(data: Any, part: Any) -> bool:
    if not isinstance(part, dict):
        return _same(data, part)
    return isinstance(data, dict) and all(key in data and _includes(data[key], part[key]) for key in part)


def _same(one: Any, other: Any) -> bool:
    return bool(one == other) and isinstance(one, bool) == isinstance(other, bool)


def _take(step: SignalWait, transition: Transition, waiting: Waiting) -> Done | None:
    matched = matches(step, transition.workflow, waiting, transition.tx)
    if not satisfied(step, matched):
        return None
    taken = matched[: _quorum(step).need]
    for signal in taken:
        signals.consume(transition.tx, signal)
        transition.workflow.answered |= signal.name in ANSWERS
    return Done(_output(step, taken), details={"signals": [signal.name for signal in taken]})


def _output(step: SignalWait, taken: list[Signal]) -> dict[str, codec.Json]:
    by_name = {signal.name: codec.loads(signal.data) for signal in taken}
    name, data = next(iter(by_name.items()))
    if step.result_key is None:
        return by_name
    if step.stores == "approval" and name != APPROVED:
        reason = f", with {taken[0].data:.500}" if data else ""
        raise Rejected(f"The approval was rejected{reason}. To go on after that, use wait_for_decision.")
    shapes = {
        "data": data,
        "approval": data,
        "by_name": codec.stored_dict(by_name),
        "decision": {"outcome": name, "signal": name, "data": data},
    }
    return {step.result_key: shapes[step.stores]}
