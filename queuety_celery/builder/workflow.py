"""`WorkflowBuilder`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import count
from typing import Any, Self, Unpack

import msgspec

from ..definition import checks, model
from ..definition.model import END, Definition
from ..definition.options import Priority, StepOptions, overlay, parse_options
from ..engine import dispatch
from ..engine.core import Engine
from ..errors import DefinitionError
from .handlers import HandlerLike, reference


@dataclass(frozen=True, repr=False)
class WorkflowBuilder:
    """A definition in the making. Each call returns a new builder, so one is safe to share."""

    _engine: Callable[[], Engine]
    _definition: Definition

    def then(
        self,
        handler: HandlerLike,
        name: str | None = None,
        *,
        result_key: str | None = None,
        **options: Unpack[StepOptions],
    ) -> Self:
        """Run `handler(state)` and merge the dict that it returns, or store any value under `result_key`."""
        ref = reference(handler, options)
        key = None if result_key is None else checks.state_key(result_key, "result_key")
        return self._add(model.Call(name=self._step_name(name, ref.short_name), handler=ref, result_key=key))

    def on_queue(self, queue: str) -> Self:
        return self._default(queue=queue)

    def with_priority(self, priority: Priority | str) -> Self:
        return self._default(priority=priority)

    def max_attempts(self, n: int) -> Self:
        return self._default(max_attempts=n)

    def dispatch(self, payload: dict[str, Any] | None = None) -> int:
        """Start a workflow and return its id. Once this returns, the workflow cannot be lost."""
        if not self._definition.steps:
            raise DefinitionError(
                f"The workflow {self._definition.name!r} has no steps. Add one with then()."
            )
        return dispatch.dispatch(self._engine(), self._definition, payload)

    def _with(self, **changes: Any) -> Self:
        return replace(self, _definition=Definition(**msgspec.structs.asdict(self._definition) | changes))

    def _default(self, **option: Any) -> Self:
        return self._with(defaults=overlay(parse_options(option), self._definition.defaults))

    def _add(self, step: model.Step) -> Self:
        return self._with(steps=(*self._definition.steps, step))

    def _step_name(self, given: str | None, default: str) -> str:
        taken = self._definition.positions
        if given is None:
            numbered = (default if n == 1 else f"{default}_{n}" for n in count(1))
            return next(name for name in numbered if name not in taken)
        if checks.name(given, "A step's name") in taken:
            whose = "END" if given == END else "an earlier step"
            raise DefinitionError(f"The step name {given!r} already belongs to {whose}. Choose another.")
        return given
