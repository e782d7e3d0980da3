"""`goto` and the repeats: steps that choose what comes next."""

from typing import Any

from ... import codec
from ...codec import Json
from ...definition.model import Goto, Repeat
from ...errors import GuardrailExceeded
from ...store.tables.jobs import Job, Role
from ..outcomes import Done, Event, Fail, Outcome, Raised, Returned, Wait
from ..transition import Transition
from .kind import Kind, look_up


class GotoKind(Kind[Goto]):
    def enter(self, step: Goto, transition: Transition) -> Outcome:
        return Done(goto=step.target)


class RepeatKind(Kind[Repeat]):
    def enter(self, step: Repeat, transition: Transition) -> Outcome:
        if step.condition:
            transition.call(step.condition, Role.STEP)
            return Wait()
        return _decide(step, transition, look_up(transition, step.state_key or "", "state_key"))

    def resume(self, step: Repeat, transition: Transition, event: Event) -> Outcome | None:
        if isinstance(event, Returned):
            return _decide(step, transition, event.value, event.details)
        return Fail(event.failure) if isinstance(event, Raised) else None

    def accept(self, step: Repeat, job: Job, value: Any, limit: int) -> tuple[Json, str | None]:
        return bool(value), None


def _decide(step: Repeat, transition: Transition, value: Any, details: dict[str, Any] | None = None) -> Done:
    loops, position = transition.workflow.loops, transition.workflow.position
    passes = loops.get(position, (0, 0))[1] + 1
    if (value == codec.comparable(step.expected)) == step.until:
        loops.pop(position, None)
        return Done(details=details)
    if step.max_iterations is None or passes < step.max_iterations:
        loops[position] = transition.definition.positions[step.target], passes
        return Done(goto=step.target, details=details)
    if step.on_exhausted is None:
        raise GuardrailExceeded(
            f"The loop back to {step.target!r} wants pass {passes + 1:,}, and max_iterations allows "
            f"{step.max_iterations:,}. To go elsewhere instead, set on_exhausted."
        )
    loops.pop(position, None)
    return Done(goto=step.on_exhausted, details=details)
