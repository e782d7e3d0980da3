"""What a process of a Celery pool must know of itself, and Celery does not tell a task."""

import contextvars
import mmap
import sys
from typing import Any

import billiard
from billiard.compat import mem_rss
from billiard.pool import Worker
from celery import signals

# Celery tells only the parent process that it is shutting down. Forked children share this byte.
stopping = mmap.mmap(-1, 1)


class _TaskLimit(int):
    """`worker_max_tasks_per_child`, in a form that counts attempts in place of our messages.

    The pool's loop counts messages in a local variable, and offers no hook but its comparisons with this.
    """

    messages = 0
    correction = 0  # The attempts so far, less our messages.

    def __gt__(self, messages: int) -> bool:
        self.messages = messages
        return messages + self.correction < int(self)

    def __eq__(self, messages: Any) -> bool:
        return not self > messages

    __hash__ = int.__hash__


class PoolProcess:
    def __init__(self) -> None:
        self.context: contextvars.Context | None = None  # As start-up left it. None outside a worker.
        self._max_tasks: _TaskLimit | None = None
        self._max_kilobytes = 0
        self._attempts_made = False

    def room(self) -> int:
        """How many more attempts this process may make before it stops or is replaced."""
        if stopping[0] or (self._max_kilobytes and self._attempts_made and mem_rss() > self._max_kilobytes):
            return 0
        limit = self._max_tasks
        return limit - limit.messages - limit.correction if limit else sys.maxsize

    def count_attempt(self) -> None:
        self._attempts_made = True
        if self._max_tasks:
            self._max_tasks.correction += 1

    def end_message(self) -> None:
        self._attempts_made = False
        if self._max_tasks:
            self._max_tasks.correction -= 1

    def started(self, **_: Any) -> None:
        self.context = contextvars.copy_context()
        if isinstance(worker := getattr(billiard.current_process(), "_target", None), Worker):
            self._max_kilobytes = worker.max_memory_per_child or 0
            if worker.maxtasks:
                worker.maxtasks = self._max_tasks = _TaskLimit(worker.maxtasks)

    def listen_last(self) -> None:
        """So that the context includes what the app's own receivers set."""
        signals.worker_process_init.disconnect(self.started)
        signals.worker_process_init.connect(self.started)


def _note_start(**_: Any) -> None:
    stopping[0] = 0


def _note_shutdown(**_: Any) -> None:
    stopping[0] = 1


this_process = PoolProcess()
this_process.listen_last()
signals.worker_init.connect(_note_start)
signals.worker_shutting_down.connect(_note_shutdown)
