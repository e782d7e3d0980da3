"""A Celery task was written for what its serializer makes of values, so as a step it gets the same."""

from contextlib import suppress
from typing import Any

from celery import Task
from celery.app.task import Context
from celery.canvas import Signature
from kombu.exceptions import KombuError
from kombu.serialization import registry

from ... import codec
from ...errors import UnstorableValue

_serializers: Any = registry


def text_for(task: Task, text: str) -> str:
    """JSON's work is done on the stored form, so that a task needs no class that a message would not need."""
    return codec.flattened_text(text) if task.serializer == "json" else text


def delivered(task: Task, argument: Any) -> Any:
    """Any other serializer's work is done by running it."""
    if task.serializer == "json" or isinstance(argument, Context | BaseException):  # An errback's.
        return argument
    return _through(task.serializer, argument)


def result(task: Task, value: Any) -> Any:
    """In a canvas, what `.get()` would return."""
    value = storable(task.serializer, value)
    if task.serializer == "json":
        return codec.restore(codec.flattened(codec.prepare(value, "output")))
    return _through(task.serializer, value)


def storable(serializer: str, value: Any) -> Any:
    """`value`, but with each part that cannot be stored exactly as JSON carries it.

    Pickle would carry it exactly, so there it stays, to be refused. Only a signature is as good as its dict.
    """
    with suppress(RecursionError):  # It is refused for its depth when it is stored.
        return _storable(serializer, value)
    return value


def with_text_keys(entries: dict[Any, Any]) -> dict[Any, Any]:
    """A state's keys are strings."""
    if all(type(key) is str for key in entries):
        return entries
    names = _through("json", dict.fromkeys(entries))
    return dict(zip(names, entries.values(), strict=True)) if len(names) == len(entries) else entries


def _storable(serializer: str, value: Any) -> Any:
    try:
        codec.prepare(value, "")
    except UnstorableValue:
        if serializer == "pickle" and not (
            type(value) in (dict, list, tuple) or isinstance(value, Signature)
        ):
            return value
        if isinstance(value, dict):
            return {key: _storable(serializer, item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            items = [_storable(serializer, item) for item in value]
            return tuple(items) if type(value) is tuple else items
        if isinstance(value, type(base := _through("json", value))):
            return base
    return value


def _through(serializer: str, value: Any) -> Any:
    """What the serializer cannot carry at all stays as it is."""
    if serializer == "pickle":  # It changes nothing.
        return value
    try:
        content_type, encoding, body = _serializers.dumps([value], serializer)
        return _serializers.loads(body, content_type, encoding, force=True)[0]
    except KombuError:
        return value
