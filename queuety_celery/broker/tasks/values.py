"""How a task's arguments are found, and where its result goes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import lru_cache
from inspect import Parameter
from typing import Any, NamedTuple

from celery import Task

from ... import codec
from ...definition import checks, registry
from ...definition.model import JUST_END, RESULT, Call, HandlerRef, Parallel, Repeat
from ...engine import cleanup
from ...errors import StepError
from ...store.tables.jobs import Role
from ...worker.handlers.context import StepContext
from ...worker.handlers.running import Running
from . import serializing

Arguments = tuple[tuple[Any, ...], dict[str, Any]]

_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)


class Bound(NamedTuple):
    """What a signature fixes."""

    args: Sequence[Any] = ()
    kwargs: Mapping[str, Any] = {}
    immutable: bool = False
    soft_time_limit: float | None = None

    def text(self, serializer: str) -> str | None:
        fixed = {name: value for name, value in self._asdict().items() if value}
        if self.args:
            fixed["args"] = list(self.args)
        stored = codec.prepare(serializing.storable(serializer, fixed), "signature")
        return codec.dumps(stored) if fixed else None


@lru_cache(maxsize=1024)
def parameters(task: Task) -> tuple[Parameter, ...]:
    return tuple(registry.signature(task.run).parameters.values())


def arguments(
    task: Task, ref: HandlerRef, bound: Bound, state: dict[str, Any], given: Sequence[Any]
) -> Arguments:
    """`given` (an item, or a reducer's outcome), then what the signature fixes, then the state by name."""
    if bound.immutable:
        return tuple(bound.args), dict(bound.kwargs)
    args, kwargs, renamed = [*given, *bound.args], dict(bound.kwargs), dict(ref.kwargs_from)
    for position, parameter in enumerate(parameters(task)):
        name, kind, required = parameter.name, parameter.kind, parameter.default is Parameter.empty
        if kind is Parameter.VAR_KEYWORD:
            kwargs |= {
                each: _need(state, key, each, ref) for each, key in renamed.items() if each not in kwargs
            }
            break
        key = renamed.pop(name, None)
        taken = name in kwargs or (kind in _POSITIONAL and position < len(args))
        if taken or kind is Parameter.VAR_POSITIONAL or not (required or key or name in state):
            continue
        value = _need(state, key or name, name, ref)
        if kind in _POSITIONAL and position == len(args) and (required or kind is Parameter.POSITIONAL_ONLY):
            args.append(value)
        else:
            kwargs[name] = value
    return tuple(args), kwargs


def _need(state: dict[str, Any], key: str, parameter: str, ref: HandlerRef) -> Any:
    if (value := codec.at_path(state, key)) is codec.MISSING:
        raise StepError(
            f"The state has no {key!r} for the parameter {parameter!r} of {ref.name}. Its keys are: "
            f"{checks.listing(state)}. Name another with kwargs_from, or fix the value in a signature."
        )
    return value


def output(task: Task, ref: HandlerRef, running: Running, value: Any) -> Any:
    """Where only a dict can be merged, any other value goes under a name."""
    if ref.calling == "chained":
        return {RESULT: serializing.result(task, value)}
    if value is None or (role := running.job.role) in cleanup.ROLES:
        return value
    step, value = running.step, serializing.storable(task.serializer, value)
    if role is Role.ITEM and isinstance(step, Parallel):  # Branches share their step's name.
        name = ref.short_name
    elif role is Role.REDUCER or (role is Role.STEP and isinstance(step, Call) and not step.result_key):
        name = StepContext(running).name
    else:
        return value
    return serializing.with_text_keys(value) if isinstance(value, dict) else {name.lstrip("_"): value}


def ignored(ref: HandlerRef, running: Running) -> Any:
    """What stands for the result of a task that raised `Ignore`."""
    if (role := running.job.role) in cleanup.ROLES:
        return None
    if isinstance(running.step, Parallel | Repeat) or (ref.calling == "chained" and running.in_branch):
        raise StepError(
            f"{ref.name} raised Ignore, which acts as END, and a branch or a condition cannot end "
            "the workflow. Return a value instead."
        )
    return JUST_END if role in (Role.STEP, Role.REDUCER) else None
