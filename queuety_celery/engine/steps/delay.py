"""`delay`: a timer in the database."""

from datetime import datetime

from ...definition.model import Delay
from ...errors import StepError
from ...store.db.sql import micros, timestamp
from ...store.tables.workflows import Waiting
from ..outcomes import Done, Event, Outcome, Wait
from ..transition import Transition
from .kind import Kind, look_up


class DelayKind(Kind[Delay]):
    def enter(self, step: Delay, transition: Transition) -> Outcome:
        # A retry goes on with the delay that had begun.
        waiting = transition.workflow.waiting or Waiting("delay", _end(step, transition))
        return Done() if waiting.over(transition.tx.now) else Wait(waiting)

    def resume(self, step: Delay, transition: Transition, event: Event) -> Outcome | None:
        return (
            Done()
            if transition.workflow.waiting and transition.workflow.waiting.over(transition.tx.now)
            else None
        )


def _end(step: Delay, transition: Transition) -> int:
    if step.until is None:
        return transition.tx.now + micros(step.seconds)
    until = look_up(transition, step.until, "until")
    if not isinstance(until, datetime) or until.utcoffset() is None:
        raise StepError(f"state[{step.until!r}] must be a datetime with a time zone, not {until!r:.80}.")
    return timestamp(until)
