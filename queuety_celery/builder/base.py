"""The builder's workflow-wide options, and dispatching. `WorkflowBuilder` adds the steps."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count
from typing import Any, Self, Unpack

import msgspec

from .. import codec
from ..commands import dispatch
from ..definition import checks, model, registry
from ..definition.checks import Duration
from ..definition.model import END, Definition, HandlerRef
from ..definition.options import Options, Priority, StepOptions, overlay, parse_options
from ..engine.core import Engine
from ..errors import DefinitionError, InvalidArgument
from ..queries.outline import Outline, of_definition
from ..threads import in_thread
from .handlers import HandlerLike, reference
from .steps import span

MAX_NESTING = 32


@dataclass(frozen=True, repr=False, eq=False)
class BaseBuilder:
    _engine: Callable[[], Engine]
    _draft: Definition
    _key: str | None = None
    _remade_before: int = 0  # How many handlers had been made again when the draft last changed.

    def on_queue(self, queue: str) -> Self:
        return self._default(queue=queue)

    def with_priority(self, priority: Priority | str) -> Self:
        return self._default(priority=priority)

    def max_attempts(self, n: int) -> Self:
        return self._default(max_attempts=n)

    def version(self, label: str) -> Self:
        """A label of your own, shown as `definition_version`."""
        return self._with(version=checks.name(label, "A version"))

    def idempotency_key(self, key: str) -> Self:
        """Dispatching again with this key and the same payload returns the first workflow's id."""
        return replace(self, _key=checks.name(key, "idempotency_key"))

    def compensate_with(self, handler: HandlerLike, **options: Unpack[StepOptions]) -> Self:
        """Undo the step before this call: on a cancel, and on a failure with `compensate_on_failure()`."""
        if not self._draft.steps or self._draft.steps[-1].compensation:
            raise DefinitionError("compensate_with must follow a step, and each step has at most one.")
        *earlier, last = self._draft.steps
        return self._with(
            steps=(*earlier, msgspec.structs.replace(last, compensation=reference(handler, options)))
        )

    def compensate_on_failure(self) -> Self:
        return self._with(compensate_on_failure=True)

    def on_cancel(self, handler: HandlerLike, **options: Unpack[StepOptions]) -> Self:
        """Run `handler(state)` after a cancel, once the compensations are done."""
        return self._with(on_cancel=reference(handler, options))

    def on_failure(self, handler: HandlerLike, **options: Unpack[StepOptions]) -> Self:
        """Run `handler(state)` after a failure, once the compensations are done."""
        return self._with(on_failure=reference(handler, options))

    def must_complete_within(
        self, seconds: Duration = 0, *, minutes: float = 0, hours: float = 0, days: float = 0
    ) -> Self:
        """Fail a workflow that takes longer, also while it waits or is paused."""
        what = "must_complete_within"
        allowance = checks.seconds(span(seconds, minutes, hours, days, what), what, positive=True)
        return self._budget(must_complete_within=allowance)

    def prune_state_after(self, steps: int = 2) -> Self:
        """Keep only the payload's keys, and those written by the last `steps` steps that wrote anything."""
        return self._with(prune_state_after=checks.count(steps, "prune_state_after"))

    def max_transitions(self, n: int) -> Self:
        return self._budget(max_transitions=checks.count(n, "max_transitions"))

    def max_for_each_items(self, n: int) -> Self:
        return self._budget(max_for_each_items=checks.count(n, "max_for_each_items"))

    def max_state_bytes(self, n: int) -> Self:
        return self._budget(max_state_bytes=checks.count(n, "max_state_bytes"))

    def max_started_workflows(self, n: int) -> Self:
        return self._budget(max_started_workflows=checks.count(n, "max_started_workflows", least=0))

    def dispatch(
        self,
        payload: dict[str, Any] | None = None,
        *,
        idempotency_key: str | None = None,
        connection: Any = None,
    ) -> int:
        """Start a workflow and return its id. Once this returns, the workflow cannot be lost.

        With `connection`, it exists exactly if that connection's transaction commits.
        """
        key = self._key
        if idempotency_key is not None:
            key = checks.name(idempotency_key, "idempotency_key", error=InvalidArgument)
        definition = self.definition
        return dispatch.dispatch(self._engine(), definition, payload, key, connection)

    def dispatch_many(
        self, payloads: Iterable[dict[str, Any] | None], *, connection: Any = None
    ) -> list[int]:
        """Start a workflow for each payload, all or none, and return their ids in order."""
        if self._key is not None:
            raise DefinitionError(f"{self!r} has an idempotency key, which can start only one workflow.")
        if isinstance(payloads, dict | str | bytes) or not isinstance(payloads, Iterable):
            raise InvalidArgument(f"dispatch_many takes a list of payloads, not {payloads!r:.80}.")
        definition = self.definition
        return dispatch.dispatch_many(self._engine(), definition, payloads, connection)

    async def adispatch(self, payload: dict[str, Any] | None = None, **options: Any) -> int:
        """`dispatch`, for coroutines. Its `connection` may be an async one."""
        return await in_thread(self.dispatch, payload, **options)

    async def adispatch_many(self, payloads: Iterable[dict[str, Any] | None], **options: Any) -> list[int]:
        return await in_thread(self.dispatch_many, payloads, **options)

    @property
    def definition(self) -> Definition:
        """The finished definition. Raises `DefinitionError` for what could not be known call by call."""
        self._check_handlers()
        return self._finished

    @cached_property
    def _finished(self) -> Definition:
        draft = self._draft
        if not draft.steps:
            raise DefinitionError(f"The workflow {draft.name!r} has no steps. Add one with then().")
        for step in draft.steps:
            for target in step.jumps().values():
                if target is not None and target not in draft.positions:
                    known = checks.listing(each.name for each in draft.steps)
                    raise DefinitionError(
                        f"The step {step.name!r} jumps to {target!r}, which is not a step. "
                        f"Use END or one of {known}."
                    )
        return _lend_priority(draft)

    def outline(self) -> Outline:
        """The steps and the jumps between them, for drawing."""
        return of_definition(self.definition)

    def __repr__(self) -> str:
        return f"<workflow {self._draft.name!r}: {checks.listing(step.name for step in self._draft.steps)}>"

    def _with(self, **changes: Any) -> Self:
        self._check_handlers()
        return replace(self, _draft=_changed(self._draft, **changes), _remade_before=len(registry.remade))

    def _check_handlers(self) -> None:
        for name in set(registry.remade[self._remade_before :]):
            if codec.dumps(name) in self._draft.stored.text:
                raise registry.replaced(name)

    def _default(self, **option: Any) -> Self:
        return self._with(defaults=overlay(parse_options(option), self._draft.defaults))

    def _budget(self, **limit: Any) -> Self:
        return self._with(budget=msgspec.structs.replace(self._draft.budget, **limit))

    def _add(self, step: model.Step) -> Self:
        return self._with(steps=(*self._draft.steps, step))

    def _name(self, given: str | None, default: str) -> str:
        taken = self._draft.positions
        if given is None:
            numbered = (default if n == 1 else f"{default}_{n}" for n in count(1))
            return next(name for name in numbered if name not in taken)
        if checks.name(given, "A step's name") in taken:
            whose = "END" if given == END else "an earlier step"
            raise DefinitionError(f"The step name {given!r} already belongs to {whose}. Choose another.")
        return given


def _lend_priority(definition: Definition) -> Definition:
    """A child that is part of a step has its parent's priority, unless it has one of its own."""
    if not (definition.defaults.priority and definition.owned_children):
        return definition
    lent = Options(priority=definition.defaults.priority)

    def lend(part: HandlerRef | Definition) -> HandlerRef | Definition:
        if isinstance(part, HandlerRef):
            return part
        return _lend_priority(_changed(part, defaults=overlay(part.defaults, lent)))

    def lend_in(step: model.Step) -> model.Step:
        if isinstance(step, model.Parallel):
            return msgspec.structs.replace(step, branches=tuple(map(lend, step.branches)))
        if isinstance(step, model.ForEach):
            return msgspec.structs.replace(step, handler=lend(step.handler))
        return step

    return _changed(definition, steps=tuple(map(lend_in, definition.steps)))


def _changed(definition: Definition, **changes: Any) -> Definition:
    return Definition(**msgspec.structs.asdict(definition) | changes)


def as_child(builder: object) -> Definition:
    if not isinstance(builder, BaseBuilder):
        raise DefinitionError(f"A child must be a builder, from queuety.workflow(...), not {builder!r:.80}.")
    if builder._key is not None:
        raise DefinitionError(
            f"{builder!r} has an idempotency key, so it cannot be a child. "
            "Children start exactly once without."
        )
    if builder.definition.depth >= MAX_NESTING:
        raise DefinitionError(
            f"Workflows nest at most {MAX_NESTING} deep. Flatten this one, or use a repeat."
        )
    return builder.definition
