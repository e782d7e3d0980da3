"""A module for each kind of step. The rest of the engine knows only `Kind`."""

from typing import Any

from ...definition import model
from .call import CallKind
from .kind import Kind

_KINDS: dict[type, Kind[Any]] = {
    model.Call: CallKind(),
}


def kind_of(step: model.Step) -> Kind[Any]:
    return _KINDS[type(step)]
