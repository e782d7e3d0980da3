"""`@step`, and the registry that it fills. Nothing but what is registered here is ever called."""

import inspect
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar, Unpack, overload

from ..codec import qualified_name
from ..errors import DefinitionError
from . import checks
from .options import DecoratorOptions, Options, parse_options
from .streaming import StreamingStep

Target = TypeVar("Target", bound=Callable[..., Any])


@dataclass(frozen=True, slots=True)
class Handler:
    """The user's code, as this process knows it."""

    name: str
    target: Any  # A function or a class; for a Celery task, whatever the broker needs to run it.
    options: Options
    retries_errors: bool = True  # If not, an exception is retried only where `max_attempts` is set.

    @property
    def streams(self) -> bool:
        return inspect.isclass(self.target) and issubclass(self.target, StreamingStep)


_by_name: dict[str, Handler] = {}
_by_target: dict[int, Handler] = {}
# Steps that one function makes share a name, and may each have captured other values.
remade: list[str] = []


@overload
def step(target: Target, /) -> Target: ...
@overload
def step(
    *, name: str | None = None, aliases: Iterable[str] = (), **options: Unpack[DecoratorOptions]
) -> Callable[[Target], Target]: ...
def step(
    target: Any = None, /, *, name: str | None = None, aliases: Iterable[str] = (), **options: Any
) -> Any:
    """Register a function, an `async def` or a class with a `handle` method, and return it unchanged.

    It is known by `module.qualname`, or by `name`. `aliases` keeps old names alive for workflows in flight.
    """
    parsed = parse_options(options)
    old_names = [aliases] if isinstance(aliases, str) else list(aliases)

    def register(target: Target) -> Target:
        _check_target(target, name)
        handler = Handler(qualified_name(target) if name is None else name, target, parsed)
        names = [checks.name(each, "A step's name") for each in (handler.name, *old_names)]
        for each in names:
            _check_free(each, target)
        if "<locals>" in handler.name and handler.name in _by_name:
            remade.append(handler.name)
        _by_name.update(dict.fromkeys(names, handler))
        _by_target[id(target)] = handler
        return target

    return register if target is None else register(target)


def find(name: str) -> Handler | None:
    return _by_name.get(name)


def find_target(target: object) -> Handler | None:
    return _by_target.get(id(target))


def signature(target: Callable[..., Any], *, follow_wrapped: bool = True) -> inspect.Signature:
    """Without evaluating its annotations, which may name what is imported under `TYPE_CHECKING`."""
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        return inspect.signature(target, follow_wrapped=follow_wrapped, annotation_format=Format.STRING)
    return inspect.signature(target, follow_wrapped=follow_wrapped)


def replaced(name: str) -> DefinitionError:
    return DefinitionError(
        f"{name} was registered again, so a worker would run the later one. "
        "Give each step that a function makes a name of its own: @step(name=...)."
    )


def _check_target(target: Any, name: str | None) -> None:
    if not callable(target):
        raise DefinitionError(f"@step takes a function or a class, not {target!r}. For a name, use name=.")
    if hasattr(target, "apply_async") and isinstance(target.name, str):
        raise DefinitionError(f"{target.name} is a Celery task, which is a step as it is. Remove @step.")
    if inspect.isclass(target) and issubclass(target, StreamingStep):
        if inspect.isabstract(target):
            raise DefinitionError(
                f"{target.__qualname__} needs a method stream(self, state, existing_chunks)."
            )
    elif inspect.isclass(target) and not callable(getattr(target, "handle", None)):
        raise DefinitionError(f"The step class {target.__qualname__} needs a method handle(self, state).")
    if inspect.isgeneratorfunction(target) or inspect.isasyncgenfunction(target):
        raise DefinitionError(f"{target.__qualname__} is a generator. To stream, derive from StreamingStep.")
    if name is None and getattr(target, "__name__", "<lambda>") == "<lambda>":
        raise DefinitionError(f"{target!r} has no name of its own. Give it one: step(name='...')(handler).")


def _check_free(name: str, target: object) -> None:
    # The same code may register twice: a reloaded module, or a script that is also imported.
    taken = _by_name.get(name)
    if taken and qualified_name(taken.target) != qualified_name(target):
        raise DefinitionError(
            f"The step name {name!r} already belongs to {qualified_name(taken.target)}. Choose another."
        )
