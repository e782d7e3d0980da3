"""A workflow on one screen: its steps, why it stands where it does, and what would move it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from rich.cells import cell_len
from rich.text import Text

from ..client import Queuety
from ..definition import checks
from ..errors import Failure
from ..queries.outline import Outline, StepOutline
from ..queries.status import WorkflowState
from ..queries.timeline import TimelineEntry
from ..store.tables.chunks import text_of
from .application import Application
from .output import as_json, coloured, line, out, plural, shortened, visible, when
from .suggestions import suggestions

_MARKS = {
    "done": "✓",
    "running": "●",
    "waiting": "◔",
    "paused": "‖",
    "failed": "✗",
    "cancelled": "✗",
    "compensated": "↩",
    "skipped": "-",
    "pending": "·",
}
_WAITS = {
    "delay": "a timer",
    "retry": "its next attempt",
    "limit": "its transition under a rate or concurrency limit",
    "handler": "a worker that knows the handler",
    "signal": "the signal",
    "workflow": "workflow",
}
_BAR_WIDTH = 30
_TRACEBACK_LINES = 6


@dataclass(frozen=True)
class Sighting:
    """All that is shown of a workflow, as of one look."""

    outline: Outline
    workflow: WorkflowState
    recent: list[TimelineEntry]  # Newest first.
    streamed: str

    @classmethod
    def of(cls, queuety: Queuety, workflow_id: str) -> Self:
        outline = queuety.workflow_outline(workflow_id)
        assert outline.workflow
        streamed = "" if outline.workflow.status == "completed" else text_of(queuety.stream_tail(workflow_id))
        recent = queuety.workflow_timeline(workflow_id, limit=5, newest_first=True)
        return cls(outline, outline.workflow, recent, streamed)


def draw(seen: Sighting, application: Application, *, full: bool = False, room: int = 40) -> list[Text]:
    """Steps far from the current one give way, so that the whole fits in `room` lines."""
    head = list(_head(seen))
    foot = [
        each
        for section in (_reasons(seen, full), _streamed(seen), _advice(seen, application))
        if (lines := list(section))
        for each in (line(), *lines)
    ]
    most = len(seen.outline.steps) if full else max(3, room - len(head) - len(foot) - 3)
    return [*head, line(), *_steps(seen, most), *foot]


def place(workflow: WorkflowState) -> str:
    """The status in one line."""
    words = [
        f"{workflow.status} at {workflow.current_step_name}"
        if workflow.current_step_name
        else workflow.status
    ]
    if workflow.wait_type:
        words.append(f"waits for {_awaited(workflow)}")
    if workflow.question:
        words.append(f"question {workflow.question}")
    if workflow.progress:
        words.append(_tally(workflow) or shortened(as_json(workflow.progress)))
    if workflow.cleanup:
        words.append(f"cleanup {workflow.cleanup}")
    return ", ".join(words)


def _field(label: str, *parts: str | Text | tuple[str, str]) -> Text:
    return line((f"{label:<10}", "dim"), *parts)


def _head(seen: Sighting) -> Iterator[Text]:
    workflow = seen.workflow
    yield line((f"Workflow {workflow.workflow_id}  {workflow.name}  ", "bold"), coloured(workflow.status))
    facts = {
        "Started": when(workflow.created_at),
        "Finished": workflow.finished_at and when(workflow.finished_at),
        "Deadline": not seen.workflow.settled
        and workflow.budget["deadline"]
        and when(workflow.budget["deadline"]),
        "Parent": workflow.parent_workflow_id,
        "Fork of": workflow.forked_from,
        "Version": workflow.definition_version,
        "Key": workflow.idempotency_key,
    }
    yield from (_field(label, str(fact)) for label, fact in facts.items() if fact)


def _steps(seen: Sighting, most: int) -> Iterator[Text]:
    steps, workflow = seen.outline.steps, seen.workflow
    first = seen.outline.around(most).start
    shown = steps[first : first + most]
    width = min(32, max((cell_len(visible(step.name)) for step in shown), default=0))
    if first:
        yield line((f"    ... {plural(first, 'earlier step')}", "dim"))
    for position, step in enumerate(shown, first):
        yield _step(step, width, current=position == workflow.current_step)
        if position == workflow.current_step and workflow.progress:
            yield line("    ", _progress(workflow))
    if later := len(steps) - first - len(shown):
        yield line((f"    ... {plural(later, 'later step')}", "dim"))


def _step(step: StepOutline, width: int, *, current: bool) -> Text:
    name = line((step.name, "bold" if current else ""))
    name.pad_right(max(0, width - name.cell_len))
    mark = coloured(step.status, f"{_MARKS[step.status]} " if out.is_terminal else "")
    passes = f" ({step.passes} passes)" if step.passes > 1 else ""
    standing = coloured(step.status, f"{step.status:<11}")
    return line("  ", mark, name, "  ", standing, (f" {step.summary}{passes}", "dim"))


def _tally(workflow: WorkflowState) -> str | None:
    """A fan-out's progress in words. What a handler reports can be anything."""
    match workflow.progress:
        case {"total": int(total), "succeeded": int(succeeded), "failed": int(failed)} if total > 0:
            return f"{succeeded:,} of {total:,} done" + (f", {failed:,} failed" if failed else "")
    return None


def _progress(workflow: WorkflowState) -> Text:
    progress = workflow.progress or {}
    if not ((tally := _tally(workflow)) and out.is_terminal):
        return line(tally or shortened(as_json(progress)))
    good, bad = (
        min(_BAR_WIDTH, _BAR_WIDTH * progress[key] // progress["total"]) for key in ("succeeded", "failed")
    )
    return line(
        ("━" * good, "green"), ("━" * bad, "red"), ("─" * (_BAR_WIDTH - good - bad), "dim"), f" {tally}"
    )


def _awaited(workflow: WorkflowState) -> str:
    names = workflow.wait_details.get("remaining", workflow.waiting_for)
    if workflow.wait_type == "signal" and not names:
        return f"a {'resume' if workflow.status == 'paused' else 'worker'}, to act on the signal that it has"
    kind = _WAITS.get(workflow.wait_type or "", "")
    if len(names) > 1:
        how_many = "any" if workflow.wait_mode in ("any", "first_success") else "all"
        if quorum := workflow.wait_details.get("quorum"):
            how_many = f"{quorum - len(workflow.wait_details['matched'])} more"
        kind = f"{how_many} of the {workflow.wait_type}s"
    return f"{kind} {checks.listing(names, 10, quoted=False)}" if names else kind


def _reasons(seen: Sighting, full: bool) -> Iterator[Text]:
    workflow, details = seen.workflow, seen.workflow.wait_details
    if workflow.definition_error:
        yield _field("Problem", (workflow.definition_error, "red"))
    if workflow.wait_type:
        yield _field("Waits for", (_awaited(workflow), "yellow"))
        if workflow.question:
            yield _field("Question", workflow.question)
        for label, key in (("Has", "matched"), ("Failed", "failed")):
            if details.get(key):
                yield _field(label, checks.listing(details[key], 10, quoted=False))
        if "correlation_key" in details:
            yield _field("With", as_json({details["correlation_key"]: details.get("correlation_value")}))
        if "until" in details:
            yield _field("Until", when(details["until"]))
    if workflow.error:
        yield from _failure("Error", workflow.error, full)
    elif not seen.workflow.settled and seen.recent and (last := seen.recent[0]).error:
        yield from _failure(f"Attempt {last.attempt or ''}", last.error, full)
    if workflow.cleanup:
        yield _field("Cleanup", coloured(workflow.cleanup))
    if workflow.cleanup_error:
        in_hook = workflow.cleanup_error.step in ("on_cancel", "on_failure")
        yield from _failure("Its error", workflow.cleanup_error, full, "In" if in_hook else "Undoing")


def _failure(label: str, error: Failure, full: bool, where: str = "In") -> Iterator[Text]:
    yield _field(label, (str(error) if full else shortened(str(error), 500), "red"))
    if error.step:
        item = "" if error.index is None else f", item {error.index}"
        attempts = f", after {plural(error.attempts, 'attempt')}" if error.attempts else ""
        yield _field(where, f"{error.step}{item}{attempts}")
    if error.cause:  # The traceback is the cause's.
        yield from _failure("Cause", error.cause, full)
    elif error.traceback:
        trace = error.traceback.rstrip("\n").split("\n")
        if not full:
            frames = [number for number, each in enumerate(trace) if each.startswith('  File "')]
            trace = [shortened(each) for each in trace[max(frames, default=0) :][:_TRACEBACK_LINES]]
        yield from (line((f"  {each}", "dim")) for each in trace)


def _streamed(seen: Sighting) -> Iterator[Text]:
    for number, each in enumerate(seen.streamed[-400:].splitlines()[-4:]):
        yield _field("" if number else "Stream", each)


def _advice(seen: Sighting, application: Application) -> Iterator[Text]:
    suggested = [(application.command(*words), why) for words, why in suggestions(seen.outline, seen.recent)]
    width = min(50, max((len(command) for command, _ in suggested), default=0))
    for number, (command, why) in enumerate(suggested):
        yield _field("" if number else "Next", (command.ljust(width), "bold"), (f"  # {why}", "dim"))
