"""`delay`: a timer in the database."""

from datetime import datetime

from ...definition.model import Delay
from ...errors import StepError
from ...store.sql import micros, timestamp
from ...store.workflows import Waiting
from ..outcomes import Done, Event, Outcome, Wait
from ..turn import Turn
from .kind import Kind, look_up


class DelayKind(Kind[Delay]):
    def enter(self, step: Delay, turn: Turn) -> Outcome:
        # A retry goes on with the delay that had begun.
        waiting = turn.workflow.waiting or Waiting("delay", _end(step, turn))
        return Done() if waiting.over(turn.tx.now) else Wait(waiting)

    def resume(self, step: Delay, turn: Turn, event: Event) -> Outcome | None:
        return Done() if turn.workflow.waiting and turn.workflow.waiting.over(turn.tx.now) else None


def _end(step: Delay, turn: Turn) -> int:
    if step.until is None:
        return turn.tx.now + micros(step.seconds)
    until = look_up(turn, step.until, "until")
    if not isinstance(until, datetime) or until.utcoffset() is None:
        raise StepError(f"state[{step.until!r}] must be a datetime with a time zone, not {until!r:.80}.")
    return timestamp(until)
