"""Values as short text for a page. The templates escape it."""

import json
from datetime import UTC, datetime
from typing import Any

from .. import codec
from ..queries.status import WorkflowSummary


def words(name: str) -> str:
    return name.replace("_", " ").capitalize()


def clip(text: str, limit: int) -> str:
    """Lone surrogates, which a state may hold and UTF-8 may not, become escapes."""
    return (text[:limit] + "…" * (len(text) > limit)).encode(errors="backslashreplace").decode()


def as_json(value: Any, limit: int = 2_000) -> str:
    """Encoding stops at the limit, so a large value costs no more than a small one."""
    value = codec.displayable(value, most=limit)
    flat = isinstance(value, list) and not any(isinstance(item, dict | list) for item in value)
    encoder = json.JSONEncoder(indent=None if flat else 2, ensure_ascii=False)
    text = ""
    for piece in encoder.iterencode(value):
        text += piece[: limit + 1]
        if len(text) > limit:
            break
    return clip(text, limit)


def duration(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms"
    for size, unit, part, part_unit in (
        (86_400, "d", 3_600, "h"),
        (3_600, "h", 60, "min"),
        (60, "min", 1, "s"),
    ):
        if seconds >= size:
            return f"{seconds // size:.0f} {unit} {seconds % size // part:.0f} {part_unit}"
    return f"{seconds:.1f} s"


def elapsed(workflow: WorkflowSummary) -> str:
    return duration(
        max(0, ((workflow.finished_at or datetime.now(UTC)) - workflow.created_at).total_seconds())
    )
