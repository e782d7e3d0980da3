"""Moving a workflow on: the one place that merges an output, checks the guardrails and picks a step."""

from collections.abc import Callable

import msgspec

from .. import codec
from ..definition import checks
from ..errors import Failure, GuardrailExceeded, StepError, UnstorableValue
from ..store import history, jobs
from ..store.jobs import TIMER
from ..store.workflows import WorkflowStatus
from . import ending
from .outcomes import Done, Event, Fail, Outcome, Returned, Wait
from .steps import kind_of
from .turn import Turn

MAX_IDLE_STEPS = 10_000
_STEPS_PER_TURN = 50


def deliver(turn: Turn, event: Event) -> None:
    """Tell the current step what has happened, and act on its answer."""
    outcome = _ask(lambda: kind_of(turn.step).resume(turn.step, turn, event))
    if isinstance(outcome, Done):
        failure = _complete_step(turn, outcome)
        outcome = Fail(failure) if failure else outcome
    if isinstance(event, Returned) and event.job.index is None and isinstance(outcome, Fail):
        turn.refused = outcome.failure
    if turn.workflow.outcome:
        ending.wind_down(turn)  # It was still running when the workflow ended.
    elif isinstance(outcome, Done):
        enter(turn)
    elif outcome:
        _stay(turn, outcome)


def enter(turn: Turn) -> None:
    """Begin the step at the workflow's position, and go on through those that finish at once."""
    workflow = turn.workflow
    for _ in range(_STEPS_PER_TURN):
        if error := _overdue(turn):
            return fail(turn, _verdict(error))
        if workflow.position == len(turn.definition.steps):
            return ending.complete(turn)
        if workflow.paused:
            break
        outcome = _ask(lambda: _begin_step(turn))
        if not isinstance(outcome, Done):
            return _stay(turn, outcome or Wait())
        workflow.idle_steps += 1
        if failure := _complete_step(turn, outcome):
            return fail(turn, failure)
    return turn.wake()


def fail(turn: Turn, failure: Failure) -> None:
    step = turn.definition.step_name(turn.workflow.position)
    turn.workflow.failures += 1
    ending.end(turn, WorkflowStatus.FAILED, msgspec.structs.replace(failure, step=step))


def check_deadline(turn: Turn) -> None:
    if not turn.workflow.outcome and (error := _overdue(turn)):
        fail(turn, _verdict(error))


def _overdue(turn: Turn) -> GuardrailExceeded | None:
    if turn.workflow.deadline is None or turn.tx.now < turn.workflow.deadline:
        return None
    allowed = turn.definition.budget.must_complete_within
    return GuardrailExceeded(f"The workflow ran past must_complete_within, which allows {allowed:g} seconds.")


def _ask(question: Callable[[], Outcome | None]) -> Outcome | None:
    try:
        return question()
    except (StepError, UnstorableValue) as error:
        return Fail(_verdict(error))


def _verdict(error: Exception) -> Failure:
    return msgspec.structs.replace(Failure.of(error), traceback=None)


def _begin_step(turn: Turn) -> Outcome:
    workflow, budget = turn.workflow, turn.definition.budget
    if budget.max_transitions and workflow.visit >= budget.max_transitions:
        raise GuardrailExceeded(
            f"This step would be transition {workflow.visit + 1:,}, and max_transitions allows "
            f"{budget.max_transitions:,}."
        )
    if workflow.idle_steps >= MAX_IDLE_STEPS:
        raise GuardrailExceeded(
            f"{MAX_IDLE_STEPS:,} steps in a row ran no handler and waited for nothing. "
            "Give the loop a way out."
        )
    if not workflow.visit:
        turn.fitted(turn.state)
    outcome = kind_of(turn.step).enter(turn.step, turn)
    workflow.entered = True
    return outcome


def _stay(turn: Turn, outcome: Wait | Fail) -> None:
    workflow = turn.workflow
    if isinstance(outcome, Fail):
        return fail(turn, outcome.failure)
    workflow.idle_steps, workflow.waiting = 0, outcome.waiting
    if waiting := outcome.waiting:
        turn.log(history.Event.WAITING, {"type": waiting.type, "until": waiting.until})
        if waiting.until:
            turn.wake(slot=TIMER, at=waiting.until)
    return None


def _complete_step(turn: Turn, done: Done) -> Failure | None:
    """Merge the output, record it and move the position; or change nothing and say why."""
    workflow, step = turn.workflow, turn.step
    text = codec.dumps(done.output) if done.output else None
    try:
        target = _target(turn, done.goto)
        dropped = _merge(turn, done.output, text) if text else None
    except StepError as error:
        return _verdict(error)
    details = (done.details or {}) | ({"goto": done.goto} if done.goto else {})
    if dropped:
        details["dropped"] = dropped
    turn.log(history.Event.STEP_COMPLETED, details, text)
    kind_of(step).leave(step, turn)
    if workflow.waiting and workflow.waiting.until:
        jobs.delete(turn.tx, workflow.id, TIMER)
    for end, (start, _) in list(workflow.loops.items()):
        if target == start and not start <= workflow.position <= end:  # The loop is entered anew.
            del workflow.loops[end]
    workflow.position, workflow.visit = target, workflow.visit + 1
    workflow.entered, workflow.waiting = False, None
    turn.still_running = frozenset()
    return None


def _target(turn: Turn, goto: str | None) -> int:
    if goto is None:
        return turn.workflow.position + 1
    if goto not in turn.definition.positions:
        known = checks.listing(step.name for step in turn.definition.steps)
        raise StepError(f"_next_step names {goto!r:.300}, which is not a step. Use END or one of {known}.")
    return turn.definition.positions[goto]


def _merge(turn: Turn, output: dict[str, codec.Json], text: str) -> list[str]:
    """Returns the keys that pruning dropped."""
    workflow, dropped = turn.workflow, []
    if keep := turn.definition.prune_state_after:
        state, recent = turn.state | output, [*workflow.recent_keys, list(output)][-keep:]
        kept = set(workflow.payload_keys).union(*recent)
        dropped = [key for key in state if key not in kept]
        turn.set_state({key: value for key, value in state.items() if key in kept})
        workflow.recent_keys = recent
    else:
        turn.update_state(text)
    if workflow.written is not None:
        gone = set(dropped)
        workflow.written = [key for key in dict.fromkeys([*workflow.written, *output]) if key not in gone]
    return dropped
