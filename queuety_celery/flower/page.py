"""What a workflow's page shows. Every part is bounded, however large the workflow."""

from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from ..client import Queuety
from ..queries.outline import Outline
from ..queries.status import WorkflowState, WorkflowSummary
from ..queries.timeline import TimelineEntry
from ..store.tables.chunks import text_of
from .display import as_json, clip

CHILDREN = 10
LINKS = 30
STATE_KEYS = 50
STEPS_IN_FULL = 24
STEPS_IN_MAP = 500
_ENTRIES = 30
_ENTRY_BYTES = 10_000_000
_STREAM_CHARACTERS = 20_000


class Bar(NamedTuple):
    """A timeline entry, and where it lies among those shown, in percent."""

    entry: TimelineEntry
    start: float
    width: float
    data: str | None


@dataclass(frozen=True, kw_only=True)
class WorkflowPage:
    outline: Outline
    workflow: WorkflowState
    state: list[tuple[str, str]]
    timeline: list[Bar]
    has_older: bool
    children: list[WorkflowSummary]
    stream: str


def load(queuety: Queuety, workflow_id: str, older_than: int | None) -> WorkflowPage:
    outline = queuety.workflow_outline(workflow_id)
    assert outline.workflow
    # Entries come with their outputs, each of which may be as large as the state.
    count = max(3, min(_ENTRIES, _ENTRY_BYTES // (outline.workflow.budget["state_bytes"] + 1)))
    entries = queuety.workflow_timeline(workflow_id, after=older_than, limit=count + 1, newest_first=True)
    return WorkflowPage(
        outline=outline,
        workflow=outline.workflow,
        state=[
            (clip(key, 200), as_json(value))
            for key, value in islice(outline.workflow.state.items(), STATE_KEYS)
        ],
        timeline=_bars(entries[:count]),
        has_older=len(entries) > count,
        children=queuety.list_workflows(parent=workflow_id, limit=CHILDREN + 1),
        stream=clip(text_of(queuety.stream_tail(workflow_id))[-_STREAM_CHARACTERS:], _STREAM_CHARACTERS),
    )


def _bars(entries: list[TimelineEntry]) -> list[Bar]:
    starts = [entry.at.timestamp() - (entry.seconds or 0) for entry in entries]
    first = min(starts, default=0)
    percent = (max((entry.at.timestamp() for entry in entries), default=0) - first) / 100 or 1
    return [
        Bar(
            entry,
            (start - first) / percent,
            (entry.seconds or 0) / percent,
            None if entry.data in (None, {}) else as_json(entry.data, 1_000),
        )
        for entry, start in zip(entries, starts, strict=True)
    ]
