"""Which handlers a definition may run, for the priority of the jobs that lead to them."""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from .model import Definition, HandlerRef


class HandlerUse(NamedTuple):
    ref: HandlerRef
    definition: Definition


class HandlerUses:
    def __init__(self, definition: Definition) -> None:
        self._definition = definition
        self._next: dict[int, list[HandlerUse]] = {}

    @cached_property
    def in_steps(self) -> list[HandlerUse]:
        """Of its steps, and of the children that are part of one."""
        definition = self._definition
        own = (HandlerUse(ref, definition) for step in definition.steps for ref in step.handlers)
        return _distinct([*own, *(use for child in definition.owned_children for use in child.uses.in_steps)])

    @cached_property
    def on_cancel(self) -> list[HandlerUse]:
        """Those that a cancel may run, here or in any child."""
        definition = self._definition
        refs = *(step.compensation for step in definition.steps), definition.on_cancel
        below = (use for child in definition.children() for use in child.uses.on_cancel)
        return _distinct([*(HandlerUse(ref, definition) for ref in refs if ref), *below])

    def next_from(self, position: int) -> list[HandlerUse]:
        """Those that may be the first to run, here or in a child, from the step at `position` on."""
        if (found := self._next.get(position)) is not None:
            return found
        definition, found, reached = self._definition, [], [position]
        for each in reached:
            if each >= len(definition.steps):
                continue
            step = definition.steps[each]
            found += (HandlerUse(ref, definition) for ref in step.handlers)
            found += (use for child in step.children() for use in child.uses.next_from(0))
            if step.children() or not step.handlers:  # It is a job of the engine's own that ends this step.
                jumps = (definition.positions[name] for name in step.jumps().values() if name)
                reached += {each + step.falls_through, *jumps}.difference(reached)
        return self._next.setdefault(position, _distinct(found))


def _distinct(uses: list[HandlerUse]) -> list[HandlerUse]:
    """One use for each set of options: a canvas may call one task thousands of times."""
    return list({(use.ref.name, use.ref.options, use.definition.defaults): use for use in uses}.values())
