"""From what a user passes as a handler to a reference by name."""

import inspect
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from celery import Task
from celery.canvas import Signature

from ..broker.tasks import adapter, values
from ..definition import checks, registry
from ..definition.model import HandlerRef
from ..definition.options import parse_options
from ..errors import DefinitionError, UnstorableValue

HandlerLike = Callable[..., Any] | str

_SIGNATURE_OPTIONS = {"queue": "queue", "time_limit": "timeout"}


def reference(
    handler: object,
    options: Mapping[str, Any] | None = None,
    *,
    may_stream: bool = False,
    shared: bool = False,
    given: tuple[str, ...] = ("state",),
) -> HandlerRef:
    """`shared` says that `options` are for other handlers too, so not all of them need suit this one.

    `given` names the arguments that a step is going to be called with.
    """
    if (registered := registry.find_target(handler)) and registered.streams and not may_stream:
        raise DefinitionError(
            f"{registered.name} streams, so it must be a step of its own: use then(), in a child if need be."
        )
    if registered:
        _check_takes(registered, given)
    name, own, bound = _name_of(handler), dict(options or {}), None
    renamed = _renamed(own.pop("kwargs_from", None))
    if name.startswith(adapter.RESERVED) and not registry.find(name):
        raise DefinitionError(
            f"{name} is built in, and cannot be a step. For a chain, group or chord, use from_canvas()."
        )
    if isinstance(handler, Signature):
        bound, own = _bound(handler), _options_of(handler) | own
        _check_keywords(handler)
    if renamed and not shared:
        _check_renamed(handler, name, renamed)
    return HandlerRef(name=name, options=parse_options(own), kwargs_from=tuple(renamed.items()), bound=bound)


def _name_of(handler: object) -> str:
    if isinstance(handler, str):
        return checks.name(handler, "A handler's name")
    if registered := registry.find_target(handler):
        made_by_a_function = "<locals>" in getattr(handler, "__qualname__", "")
        if made_by_a_function and registry.find(registered.name) != registered:
            raise registry.replaced(registered.name)
        return registered.name
    if isinstance(handler, Task | Signature):
        name = checks.name(handler.task if isinstance(handler, Signature) else handler.name, "A task's name")
        if registry.find(name):
            raise DefinitionError(
                f"{name} is both a Celery task and a @step. A task needs no @step: remove it."
            )
        return name
    if callable(handler):
        raise DefinitionError(
            f"{getattr(handler, '__qualname__', handler)} is not a registered step. Decorate it with @step "
            "(outermost), in a module that the workers import."
        )
    raise DefinitionError(
        f"A handler must be a registered step or its name, not {handler!r:.80}. "
        "A Celery task will do too. For a builder, use run_workflow()."
    )


def _check_takes(handler: registry.Handler, given: tuple[str, ...]) -> None:
    if inspect.isfunction(handler.target):
        try:
            registry.signature(handler.target, follow_wrapped=False).bind(*given)
        except TypeError as error:
            raise DefinitionError(
                f"{handler.name} is going to be called with ({', '.join(given)}): {error}. "
                "A step reads what it needs from the state, which is a dict."
            ) from None


def _bound(signature: Signature) -> str | None:
    if soft_limit := signature.options.get("soft_time_limit"):
        soft_limit = checks.seconds(soft_limit, "soft_time_limit")
    bound = values.Bound(signature.args, signature.kwargs, signature.immutable, soft_limit)
    try:
        return bound.text(getattr(signature._type, "serializer", "json"))  # A name alone has no task.
    except UnstorableValue as error:
        raise DefinitionError(f"{signature.task}: {error}") from None


def _options_of(signature: Signature) -> dict[str, Any]:
    given = {name: value for name, value in signature.options.items() if value is not None}
    if refused := sorted(given.keys() - {*_SIGNATURE_OPTIONS, "soft_time_limit"}):
        raise DefinitionError(
            f"A step cannot honour {checks.listing(refused)} in the signature of {signature.task}. "
            "Use the builder's own calls and options, or from_canvas()."
        )
    return {ours: given[theirs] for theirs, ours in _SIGNATURE_OPTIONS.items() if theirs in given}


def _renamed(kwargs_from: object) -> dict[str, str]:
    if not isinstance(kwargs_from, Mapping | None):
        raise DefinitionError(
            f"kwargs_from must be a dict of parameters to state keys, not {kwargs_from!r:.80}."
        )
    pairs = (
        (checks.name(parameter, "A parameter in kwargs_from"), checks.state_key(key, "A key in kwargs_from"))
        for parameter, key in (kwargs_from or {}).items()
    )
    return dict(sorted(pairs))


def _check_renamed(handler: object, name: str, renamed: Mapping[str, str]) -> None:
    if registry.find(name):
        raise DefinitionError(f"kwargs_from is for Celery tasks. {name} is a step, and gets the whole state.")
    task = handler._type if isinstance(handler, Signature) else handler
    if isinstance(task, Task):
        _check_parameters(name, values.parameters(task), renamed, "kwargs_from")


def _check_keywords(signature: Signature) -> None:
    """Against the header that Celery checks a call with, which has a decorator's own parameters."""
    task = signature._type
    if isinstance(task, Task) and task.typing and (header := getattr(task, "__header__", None)):
        parameters = registry.signature(header).parameters.values()
        _check_parameters(task.name, parameters, signature.kwargs, "in its signature")


def _check_parameters(
    name: str, parameters: Collection[inspect.Parameter], wanted: Iterable[str], where: str
) -> None:
    if any(each.kind is each.VAR_KEYWORD for each in parameters):
        return
    known = [each.name for each in parameters]
    if unknown := [each for each in wanted if each not in known]:
        raise DefinitionError(
            f"{name} has no parameter {unknown[0]!r} ({where}), only: {checks.listing(known)}."
        )
