"""Waiting for signals, and so for people's answers."""

import secrets
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from msgspec.structs import replace

from ... import codec
from ...definition import checks
from ...definition.model import ANSWERS, APPROVED, SignalWait
from ...errors import Rejected, UnstorableValue
from ...store.db.transaction import Transaction
from ...store.tables import signals
from ...store.tables.signals import ANY_STEP, Signal
from ...store.tables.workflows import Waiting
from .. import matching
from ..outcomes import Done, Event, Outcome, Wait
from ..quorum import Quorum
from ..snapshot import Snapshot
from ..transition import Transition
from .kind import Kind, look_up, time_limit, time_out


class SignalKind(Kind[SignalWait]):
    def enter(self, step: SignalWait, transition: Transition) -> Outcome:
        workflow, correlation, question = transition.workflow, None, None
        if step.correlation_key:
            correlation = codec.dumps(
                codec.prepare(look_up(transition, step.correlation_key, "correlation_key"), "state")
            )
        if step.takes_answers:
            # Random, so that no other workflow has the id, nor this one again after a restore from a backup.
            question = f"q{secrets.token_hex(6)}"
            workflow.asked = workflow.asked | {
                workflow.position: workflow.asked.get(workflow.position, 0) + 1
            }
        # With no limit yet: one that is there already is in time.
        outcome = _take(step, transition, Waiting("signal", None, correlation, question))
        if isinstance(outcome, Done):
            return outcome
        return Wait(replace(outcome, until=time_limit(step, transition)))

    def resume(self, step: SignalWait, transition: Transition, event: Event) -> Outcome | None:
        waiting = transition.workflow.waiting
        assert waiting
        outcome = _take(step, transition, waiting)
        if isinstance(outcome, Done):
            return outcome
        if waiting.until and waiting.over(transition.tx.now):
            return time_out(step, f"the signal {checks.listing(step.signals)}")
        transition.workflow.waiting = outcome
        return None

    def describe(self, step: SignalWait, snapshot: Snapshot, tx: Transaction) -> dict[str, Any]:
        if not (waiting := snapshot.workflow.waiting):
            return {}
        try:
            found = search(step, snapshot, waiting, tx)
        except UnstorableValue:  # Only a process that knows the type can tell.
            found = Search(step, {})
        details = {
            "matched": [signal.name for signal in found.matched],
            "remaining": found.remaining,
            "result_key": step.result_key,
            "quorum": step.quorum,
            "correlation_key": step.correlation_key,
            "correlation_value": waiting.correlation and codec.preview(waiting.correlation),
        }
        return {
            "wait_mode": step.mode,
            "waiting_for": list(step.signals),
            "wait_details": details,
            "question": waiting.question if found.unanswered else None,
        }


@dataclass
class Search:
    """What a wait has found among the signals that it had yet to see."""

    step: SignalWait
    passed: dict[str, int]  # What `Waiting.passed` is now.
    matched: list[Signal] = field(default_factory=list)  # The oldest match of each name, in order of arrival.
    passed_unlocked: list[int] = field(default_factory=list)

    @property
    def remaining(self) -> list[str]:
        """Nothing once the wait is satisfied, since one more would be left over for a later wait."""
        if _quorum(self.step).verdict(len(self.matched), 0):
            return []
        names = {signal.name for signal in self.matched}
        return [name for name in self.step.signals if name not in names]

    @property
    def unanswered(self) -> bool:
        return any(name in ANSWERS for name in self.remaining)


def search(step: SignalWait, snapshot: Snapshot, waiting: Waiting, tx: Transaction) -> Search:
    found, turn = Search(step, dict(waiting.passed)), partial(_turn, step)
    for name in step.signals:
        unseen = signals.unseen(tx, snapshot.workflow.id, name, waiting.passed.get(name, 0))
        for signal in sorted(unseen, key=turn) if step.takes_only_answers else unseen:
            if (
                not waiting.over(signal.sent_at)
                and _is_for(step, snapshot, waiting, signal)
                and matching.fits(step, waiting, signal.data)
            ):
                found.matched.append(signal)
                break
            found.passed[name] = max(signal.id, found.passed.get(name, 0))
            if signal.unlocked:
                found.passed_unlocked.append(signal.id)
    found.matched.sort(key=turn)
    return found


def _turn(step: SignalWait, signal: Signal) -> tuple[bool, int]:
    """An answer is accepted under the lock only as the first, so one from a caller's transaction, whatever
    its id, has committed after it.
    """
    return step.takes_only_answers and signal.unlocked, signal.id


def _is_for(step: SignalWait, snapshot: Snapshot, waiting: Waiting, signal: Signal) -> bool:
    """An answer names its question, unless it came early. Then only the first that could take it may."""
    workflow, (question, position) = snapshot.workflow, signal.address
    if question:
        return question == waiting.question
    if position is None and not step.takes_only_answers:
        return True
    meant = (
        snapshot.definition.waits_for(signal.name) if position is None or position == ANY_STEP else [position]
    )
    return workflow.position in meant and sum(workflow.asked.get(each, 0) for each in meant) == 1


def _quorum(step: SignalWait) -> Quorum:
    return Quorum.of(step.mode, step.quorum, len(step.signals))


def _take(step: SignalWait, transition: Transition, waiting: Waiting) -> Done | Waiting:
    """Consume the signals that end the wait; or else give the wait, moved past those that it has seen."""
    found = search(step, transition.snapshot, waiting, transition.tx)
    signals.mark_seen(transition.tx, found.passed_unlocked)
    if found.remaining:
        return replace(waiting, passed=found.passed)
    taken = found.matched[: _quorum(step).need]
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
        "input": data,
        "by_name": codec.stored_dict(by_name),
        "decision": {"outcome": name, "signal": name, "data": data},
    }
    return {step.result_key: shapes[step.stores]}
