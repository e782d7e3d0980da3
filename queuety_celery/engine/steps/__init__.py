"""A module for each kind of step. The rest of the engine knows only `Kind`."""

from typing import Any

from ...definition import model
from .call import CallKind
from .delay import DelayKind
from .dependencies import DependencyKind
from .flow import GotoKind, RepeatKind
from .for_each import ForEachKind
from .kind import Kind
from .parallel import ParallelKind
from .signals import SignalKind
from .start import StartKind

_KINDS: dict[type, Kind[Any]] = {
    model.Call: CallKind(),
    model.Parallel: ParallelKind(),
    model.ForEach: ForEachKind(),
    model.Goto: GotoKind(),
    model.Repeat: RepeatKind(),
    model.Delay: DelayKind(),
    model.Start: StartKind(),
    model.SignalWait: SignalKind(),
    model.WorkflowWait: DependencyKind(),
}


def kind_of(step: model.Step) -> Kind[Any]:
    return _KINDS[type(step)]
