"""Moving a workflow on: the one place that merges an output, checks the guardrails and picks a step."""

from collections.abc import Callable
from itertools import chain

import msgspec

from .. import codec
from ..definition import checks
from ..errors import Failure, GuardrailExceeded, StepError, UnstorableValue
from ..store.tables import history, key_lists
from ..store.tables.jobs import TIMER
from ..store.tables.workflows import WorkflowStatus
from . import ending
from .outcomes import Done, Event, Fail, Outcome, Returned, Wait
from .steps import kind_of
from .transition import Transition

MAX_IDLE_STEPS = 10_000
_STEPS_PER_TRANSITION = 50


def deliver(transition: Transition, event: Event) -> None:
    """Tell the current step what has happened, and act on its answer."""
    step = transition.step
    outcome = _ask(kind_of(step).resume, step, transition, event)
    if isinstance(outcome, Done):
        failure = _complete_step(transition, outcome)
        outcome = Fail(failure) if failure else outcome
    if isinstance(outcome, Fail) and isinstance(event, Returned) and event.job.index is None:
        transition.refused = outcome.failure
    if transition.workflow.outcome:
        ending.wind_down(transition)  # It was still running when the workflow ended.
    elif isinstance(outcome, Done):
        enter(transition)
    elif outcome:
        _stay(transition, outcome)


def enter(transition: Transition) -> None:
    """Begin the step at the workflow's position, and go on through those that finish at once."""
    workflow = transition.workflow
    for _ in range(_STEPS_PER_TRANSITION):
        if workflow.deadline and (error := _overdue(transition)):
            return fail(transition, _verdict(error))
        if workflow.position == len(transition.definition.steps):
            return ending.complete(transition)
        if workflow.paused:
            break
        outcome = _ask(_begin_step, transition)
        if not isinstance(outcome, Done):
            return _stay(transition, outcome or Wait())
        workflow.idle_steps += 1
        if failure := _complete_step(transition, outcome):
            return fail(transition, failure)
    return transition.wake()


def fail(transition: Transition, failure: Failure) -> None:
    step = transition.definition.step_name(transition.workflow.position)
    transition.workflow.failures += 1
    if not (failure.attempts or failure.cause):  # No attempt, here or in a child, has raised it.
        transition.report(failure)
    ending.end(transition, WorkflowStatus.FAILED, msgspec.structs.replace(failure, step=step))


def check_deadline(transition: Transition) -> None:
    if not transition.workflow.outcome and (error := _overdue(transition)):
        fail(transition, _verdict(error))


def _overdue(transition: Transition) -> GuardrailExceeded | None:
    if transition.workflow.deadline is None or transition.tx.now < transition.workflow.deadline:
        return None
    allowed = transition.definition.budget.must_complete_within
    return GuardrailExceeded(f"The workflow ran past must_complete_within, which allows {allowed:g} seconds.")


def _ask(question: Callable[..., Outcome | None], *arguments: object) -> Outcome | None:
    try:
        return question(*arguments)
    except (StepError, UnstorableValue) as error:
        return Fail(_verdict(error))


def _verdict(error: Exception) -> Failure:
    return msgspec.structs.replace(Failure.of(error), traceback=None)


def _begin_step(transition: Transition) -> Outcome:
    workflow, budget = transition.workflow, transition.definition.budget
    if budget.max_transitions and workflow.step_seq >= budget.max_transitions:
        raise GuardrailExceeded(
            f"This step would be transition {workflow.step_seq + 1:,}, and max_transitions allows "
            f"{budget.max_transitions:,}."
        )
    if workflow.idle_steps >= MAX_IDLE_STEPS:
        raise GuardrailExceeded(
            f"{MAX_IDLE_STEPS:,} steps in a row ran no handler and waited for nothing. "
            "Give the loop a way out."
        )
    if not workflow.step_seq:
        transition.check_state_size(len(transition.snapshot.read_state(transition.tx)))
    outcome = kind_of(transition.step).enter(transition.step, transition)
    workflow.entered = True
    return outcome


def _stay(transition: Transition, outcome: Wait | Fail) -> None:
    workflow = transition.workflow
    if isinstance(outcome, Fail):
        return fail(transition, outcome.failure)
    workflow.idle_steps, workflow.waiting = 0, outcome.waiting
    if waiting := outcome.waiting:
        transition.log(
            history.Event.WAITING,
            {"type": waiting.type, "until": waiting.until, "question": waiting.question},
        )
        if waiting.until:
            transition.wake(slot=TIMER, at=waiting.until)
    return None


def _complete_step(transition: Transition, done: Done) -> Failure | None:
    """Merge the output, record it and move the position; or change nothing and say why."""
    workflow, step = transition.workflow, transition.step
    text = codec.dumps(done.output) if done.output else None
    try:
        target = _target(transition, done.goto) if done.goto is not None else workflow.position + 1
        dropped = _merge(transition, done.output, text) if text else None
    except (StepError, UnstorableValue) as error:
        return _verdict(error)
    details = (done.details or {}) | ({"goto": done.goto} if done.goto else {})
    if dropped:
        details["dropped"] = dropped
    transition.log(history.Event.STEP_COMPLETED, details, text)
    kind_of(step).leave(step, transition)
    if workflow.waiting and workflow.waiting.until:
        transition.delete_job(TIMER)
    for end, (start, _) in list(workflow.loops.items()):
        if target == start and not start <= workflow.position <= end:  # The loop is entered anew.
            del workflow.loops[end]
    workflow.position, workflow.step_seq = target, workflow.step_seq + 1
    workflow.entered, workflow.waiting = False, None
    transition.still_running = frozenset()
    return None


def _target(transition: Transition, goto: str) -> int:
    if goto not in transition.definition.positions:
        known = checks.listing(step.name for step in transition.definition.steps)
        raise StepError(f"_next_step names {goto!r:.300}, which is not a step. Use END or one of {known}.")
    return transition.definition.positions[goto]


def _merge(transition: Transition, output: dict[str, codec.Json], text: str) -> list[str]:
    """Returns the keys that pruning dropped."""
    workflow = transition.workflow
    dropped: list[str] = []
    if keep := transition.definition.prune_state_after:
        newest: key_lists.KeyList = [*output]
        recent = [*workflow.recent_keys, newest][-keep:]
        kept = set(key_lists.expanded(transition.tx, workflow.id, [*chain(workflow.payload_keys, *recent)]))
        dropped = [key for key in transition.state if key not in kept]
        transition.update_state(codec.patch(text, dropped))
        workflow.recent_keys = recent
    else:
        transition.update_state(text)
    if workflow.written is not None:
        gone = set(dropped)
        workflow.written = [key for key in dict.fromkeys([*workflow.written, *output]) if key not in gone]
    if workflow.since_results is not None:
        workflow.since_results = [*dict.fromkeys([*workflow.since_results, *output])]
    return dropped
