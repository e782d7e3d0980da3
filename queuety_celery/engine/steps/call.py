"""`then`: run one handler."""

from typing import Any

from ...codec import Json, prepare
from ...definition.model import JUST_END, Call
from ...store.tables.jobs import Job, Role
from ..outcomes import Done, Event, Fail, Outcome, Raised, Returned, Wait
from ..transition import Transition
from .kind import Kind, accept_output, next_step


class CallKind(Kind[Call]):
    def enter(self, step: Call, transition: Transition) -> Outcome:
        transition.call(step.handler, Role.STEP)
        return Wait()

    def resume(self, step: Call, transition: Transition, event: Event) -> Outcome | None:
        if isinstance(event, Returned):
            return Done(event.value, event.goto, event.details)
        return Fail(event.failure) if isinstance(event, Raised) else None

    def accept(self, step: Call, job: Job, value: Any, limit: int) -> tuple[Json, str | None]:
        if step.result_key is None or value is JUST_END:
            return accept_output(value)
        goto = next_step(value) if isinstance(value, dict) else None
        return {step.result_key: prepare(value, "output")}, goto
