"""The commands that would move a workflow on, or show why it stands still."""

from collections.abc import Iterator

from ..queries.outline import Outline
from ..queries.timeline import TimelineEntry
from .output import age, as_json, relative

_QUIET_SECONDS = 60


def suggestions(outline: Outline, recent: list[TimelineEntry]) -> Iterator[tuple[tuple[object, ...], str]]:
    """The words of each command, and what it is for. `recent` is newest first."""
    assert outline.workflow
    workflow, actions, details = outline.workflow, outline.actions, outline.workflow.wait_details
    number = workflow.workflow_id
    if "retry" in actions:
        how = "with the cleanup" if workflow.cleanup == "failed" else "from the failed step"
        yield ("retry", number), f"go on {how}"
    if "resume" in actions:
        yield ("resume", number), "go on"
    if workflow.wait_type == "signal":
        key = details.get("correlation_key")
        data = [as_json({key: details.get("correlation_value")})] if key else []
        answers = [action for action in actions if action in ("approve", "reject", "input")]
        for answer in answers:
            given = data or (["{...}"] if answer == "input" else [])
            words = answer, number, *given, "--question", workflow.question
            yield words, f"answer {workflow.current_step_name}"
        for name in [] if answers else details["remaining"][:3]:
            yield ("signal", number, name, *data), "send it by hand"
    if workflow.wait_type == "workflow":
        for other in details["remaining"][:3]:
            yield ("status", other), "see what holds it up"
    if workflow.wait_type == "handler":
        yield ("doctor",), "add the handler's module to a worker's imports, then check"
    if workflow.status == "running" and not workflow.wait_type and recent:
        last = recent[0].at
        if age(last) > _QUIET_SECONDS:
            yield ("doctor",), f"its last event was {relative(last)}: check the workers"
    if workflow.error or workflow.wait_type == "retry":
        yield ("timeline", number), "see every attempt"
