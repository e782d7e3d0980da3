"""An outline as a Mermaid flowchart."""

import re
from collections.abc import Iterator

from ..definition.model import END
from ..queries.outline import Outline
from .output import visible

_FILLS = {
    "done": "#d1e7dd",
    "running": "#cfe2ff",
    "waiting": "#fff3cd",
    "failed": "#f8d7da",
    **dict.fromkeys(("paused", "cancelled", "compensated"), "#e2d9f3"),
}
# An underscore inside a word is the only mark that neither Mermaid nor its Markdown reads.
_MEANINGFUL = re.compile(r"[^\w ,.]|(?<![^\W_])_|_(?![^\W_])")


def flowchart(outline: Outline) -> Iterator[str]:
    yield "flowchart TD"
    yield from _chart(outline, "s", "    ")
    for status, fill in _FILLS.items():
        if nodes := [f"s{position}" for position, step in enumerate(outline.steps) if step.status == status]:
            yield f"    classDef {status} fill:{fill},color:#000"
            yield f"    class {','.join(nodes)} {status}"


def _chart(outline: Outline, prefix: str, indent: str) -> Iterator[str]:
    nodes = {step.name: f"{prefix}{position}" for position, step in enumerate(outline.steps)}
    nodes[END] = f"{prefix}_end"
    order = list(nodes.values())
    yield f"{indent}{prefix}_start([{_label(outline.name)}]) --> {order[0]}"
    for step, node, following in zip(outline.steps, order, order[1:], strict=False):
        standing = [step.status] if outline.workflow else []
        yield f"{indent}{node}[{_label(step.name, step.summary, *standing)}]"
        if step.falls_through:
            yield f"{indent}{node} --> {following}"
        for occasion, target in step.jumps:
            yield f"{indent}{node} -->{f'|{_label(occasion)}|' if occasion else ''} {nodes[target]}"
        if step.compensation:
            yield f'{indent}{node} -.->|"undo"| {node}_undo[{_label(step.compensation)}]'
        for number, child in enumerate(step.children):
            inner = f"{node}c{number}s"
            yield f"{indent}subgraph {inner} [{_label(child.name)}]"
            yield from _chart(child, inner, indent + "    ")
            yield f"{indent}end"
            yield f"{indent}{node} -.-> {inner}"
    yield f'{indent}{nodes[END]}(["end"])'


def _label(*lines: str) -> str:
    escaped = (_MEANINGFUL.sub(lambda found: f"#{ord(found[0])};", visible(each)) for each in lines)
    return f'"{"<br>".join(escaped)}"'
