"""Which question an answer is for, or why it is for none.

A question is one opening of a wait that takes answers. A loop or a retry opens a new one at the same step.
"""

from dataclasses import dataclass

from ..definition.model import ANSWERS, APPROVED, REJECTED, SignalWait
from ..engine import matching
from ..engine.snapshot import Snapshot
from ..engine.steps.signals import Search, search
from ..errors import InvalidTransition
from ..store.db.sql import moment
from ..store.db.transaction import Transaction
from ..store.tables import history, signals
from ..store.tables.history import Event
from ..store.tables.signals import ANY_STEP, Address


@dataclass(frozen=True)
class Answer:
    name: str
    data: str
    step: str | None = None
    question: str | None = None


def expects_an_answer(snapshot: Snapshot, name: str) -> bool:
    """Whether a plain signal of this name is bound for an approval, a decision or an input."""
    workflow, waits = snapshot.workflow, snapshot.definition.waits_for(name) if name in ANSWERS else {}
    if workflow.waiting and workflow.position in waits:
        return waits[workflow.position].takes_only_answers
    ahead = [step for position, step in waits.items() if position >= workflow.position]
    return bool(waits) and all(step.takes_only_answers for step in ahead or waits.values())


def address(tx: Transaction, snapshot: Snapshot, answer: Answer) -> Address:
    """Raises `InvalidTransition` unless the answer can mean just one question, which still takes it."""
    return _Addressing(tx, snapshot, answer).resolve()


class _Addressing:
    def __init__(self, tx: Transaction, snapshot: Snapshot, answer: Answer) -> None:
        self._tx, self._answer = tx, answer
        self._workflow, self._definition = workflow, definition = snapshot.workflow, snapshot.definition
        self._open: Search | None = None  # Of the question that the workflow stands at.
        if workflow.waiting and workflow.waiting.question and not workflow.outcome:
            step = definition.steps[workflow.position]
            assert isinstance(step, SignalWait)
            self._open = search(step, snapshot, workflow.waiting, tx)

    def resolve(self) -> Address:
        workflow, answer = self._workflow, self._answer
        if answer.question:
            if self._open and workflow.waiting and answer.question == workflow.waiting.question:
                return self._to_the_open_question(self._open)
            if not (opening := history.first_mention(self._tx, workflow.id, answer.question)):
                raise self._refusal(f"it is not asking the question {answer.question!r}")
            raise self._refusal(f"the question {answer.question!r} {self._fate(*opening)}")
        asked = {position: times for position, times in workflow.asked.items() if self._may_mean(position)}
        if not asked:
            return self._to_a_question_to_come()
        if (times := sum(asked.values())) > 1:
            where = f" at its step {answer.step!r}" if answer.step else ""
            raise self._refusal(
                f"it has asked {times:,} questions{where}, so an answer must say which it is for. "
                "Pass question=, or --question, with the id from the status that was shown to whoever answers"
            )
        [position] = asked
        if self._open and position == workflow.position:
            return self._to_the_open_question(self._open)
        raise self._refusal(f"its step {self._definition.step_name(position)!r} {self._fate(position)}")

    def _may_mean(self, position: int) -> bool:
        return self._answer.step in (None, self._definition.step_name(position))

    def _to_the_open_question(self, found: Search) -> Address:
        workflow, answer, step = self._workflow, self._answer, found.step
        waiting = workflow.waiting
        assert waiting
        if not self._may_mean(workflow.position):
            raise self._refusal(f"that question is not at the step {answer.step!r}")
        if answer.name not in step.signals:
            raise self._refusal(f"its step {step.name!r} does not wait for that")
        if answer.name not in found.remaining:
            earlier = next((each for each in found.matched if each.name == answer.name), found.matched[0])
            raise self._refusal(f"its step {step.name!r} {_answered(earlier.name, earlier.sent_at)}")
        if waiting.until and waiting.over(self._tx.now):
            raise self._refusal(f"its step {step.name!r} timed out {_at(waiting.until)}")
        if not matching.fits(step, waiting, answer.data):
            raise self._refusal(f"the data does not match what its step {step.name!r} waits for")
        return Address(waiting.question, workflow.position)

    def _to_a_question_to_come(self) -> Address:
        workflow, answer = self._workflow, self._answer
        ahead = [
            position
            for position in self._definition.waits_for(answer.name)
            if position >= workflow.position + workflow.entered and self._may_mean(position)
        ]
        if not ahead:
            named = f" named {answer.step!r}" if answer.step else ""
            raise self._refusal(f"no step{named} is waiting for that, or is going to")
        if workflow.answered or self._holds_an_answer():
            step = self._definition.step_name(ahead[0])
            raise self._refusal(f"it has not reached its step {step!r}. Answer when it is waiting there")
        return Address(position=ahead[0] if answer.step else ANY_STEP)

    def _holds_an_answer(self) -> bool:
        """One that no wait has consumed, and so marked the workflow as `answered`."""
        kept = (each for name in ANSWERS for each in signals.unseen(self._tx, self._workflow.id, name, 0))
        return any(signal.address.position is not None for signal in kept)

    def _fate(self, position: int, since: int = 0) -> str:
        """What became of the first question at a step, from that entry of the history on."""
        if not (entry := history.first_after_waiting(self._tx, self._workflow.id, position, since)):
            return "is closed"
        details, error = entry.details, entry.details.get("error", {}).get("type")
        if entry.event is Event.SIGNAL or "signals" in details:
            return _answered(details.get("signal") or details["signals"][0], entry.at)
        if error == "Rejected":
            return _answered(REJECTED, entry.at)
        if "timed_out" in details or error == "WaitTimeout":
            return f"timed out {_at(entry.at)}"
        return f"was closed {_at(entry.at)}, when the workflow {'failed' if error else 'was cancelled'}"

    def _refusal(self, why: str) -> InvalidTransition:
        workflow, waiting = self._workflow, self._workflow.waiting
        if self._open and self._open.unanswered and waiting and not waiting.over(self._tx.now):
            why += f". The open question is {waiting.question!r}, at the step {self._open.step.name!r}"
        return InvalidTransition(
            f"Workflow {workflow.id} is {workflow.status}, and cannot take the answer {self._answer.name!r}: "
            f"{why}."
        )


def _answered(name: str, at: int) -> str:
    return f"was already {name if name in (APPROVED, REJECTED) else 'answered'} {_at(at)}"


def _at(timestamp: int) -> str:
    return f"at {moment(timestamp):%Y-%m-%d %H:%M:%S} UTC"
