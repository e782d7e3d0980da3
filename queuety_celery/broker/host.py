"""A Celery worker, as the runner sees it."""

import mmap
from typing import Any

import billiard.common
from celery import signals

from ..worker.host import Host

# Celery tells only the parent process that it is shutting down. Forked children share this byte.
_stopping = mmap.mmap(-1, 1)


def _note_start(**_: Any) -> None:
    _stopping[0] = 0


def _note_shutdown(**_: Any) -> None:
    _stopping[0] = 1


signals.worker_init.connect(_note_start)
signals.worker_shutting_down.connect(_note_shutdown)


class CeleryHost(Host):
    def stopping(self) -> bool:
        return bool(_stopping[0])

    def interrupted(self, error: BaseException) -> bool:
        if type(error) is SystemExit:  # A handler's own sys.exit(), unless the pool has had a signal.
            return bool(billiard.common._should_have_exited[0])
        if isinstance(error, Exception):
            return False
        return isinstance(error, KeyboardInterrupt) or type(error).__module__.startswith(
            ("celery.", "greenlet")
        )
