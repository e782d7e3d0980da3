"""Resources that must not cross a fork."""

import os
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class PerProcess(Generic[T]):
    """Makes its value once in each process. `make` must start nothing: racing threads may both call it."""

    def __init__(self, make: Callable[[], T]) -> None:
        self._make = make
        # A parent's value stays referenced in the child: finalising it would close the parent's sockets.
        # There is no lock, because a fork could copy it while held.
        self._by_pid: dict[int, T] = {}

    def get(self) -> T:
        pid = os.getpid()
        try:
            return self._by_pid[pid]
        except KeyError:
            return self._by_pid.setdefault(pid, self._make())
