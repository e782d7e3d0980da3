"""From what a user passes as a handler to a reference by name."""

from collections.abc import Callable, Mapping
from typing import Any

from ..definition import checks, registry
from ..definition.model import HandlerRef
from ..definition.options import parse_options
from ..errors import DefinitionError

HandlerLike = Callable[..., Any] | str


def reference(
    handler: object, options: Mapping[str, Any] | None = None, *, may_stream: bool = False
) -> HandlerRef:
    if (registered := registry.find_target(handler)) and registered.streams and not may_stream:
        raise DefinitionError(
            f"{registered.name} streams, so it must be a step of its own: use then(), in a child if need be."
        )
    return HandlerRef(name=_name_of(handler), options=parse_options(options or {}))


def _name_of(handler: object) -> str:
    if isinstance(handler, str):
        return checks.name(handler, "A handler's name")
    if registered := registry.find_target(handler):
        return registered.name
    if callable(handler):
        raise DefinitionError(
            f"{getattr(handler, '__qualname__', handler)} is not a registered step. Decorate it with @step "
            "(outermost), in a module that the workers import."
        )
    raise DefinitionError(
        f"A handler must be a registered step or its name, not {handler!r:.80}. "
        "For a builder, use run_workflow()."
    )
