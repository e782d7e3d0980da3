"""Sending hints. It never raises and never takes long: the reconciler makes up for what is not sent."""

import logging
import math
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from celery import Celery

from ..processes import PerProcess
from ..settings import Settings
from ..store.db.transaction import Hint
from ..worker.upkeep.reconciler import HORIZON_PERIODS
from .delayed_hints import Alarms
from .gathering import BACKLOG, Gatherer

log = logging.getLogger("queuety_celery")

RUN, MARKER, RECONCILE = "queuety.run", "queuety.marker", "queuety.reconcile"

_SOCKET_SECONDS = 0.3
_SKIP_SECONDS = 1.0
_SMALL_GROUP, _LARGE_GROUP, _GROUPS_WANTED = 40, 100, 8
_TRANSPORT_OPTIONS = {
    "max_retries": 0,
    **dict.fromkeys(("socket_timeout", "socket_connect_timeout"), _SOCKET_SECONDS),  # Redis
}


class _NoResult:
    """An AsyncResult talks to the app's result backend when it is dropped, with no time-out."""

    def __init__(self, task_id: str) -> None:
        self.id = task_id


class HintSender:
    def __init__(self, app: Celery, settings: Settings) -> None:
        self._app = app
        self._groups = settings.burst_seconds > 0
        self._horizon = HORIZON_PERIODS * settings.reconcile_seconds
        # Connections of our own: the app's pool has no time-outs, and blocks for ever once exhausted.
        self._idle: PerProcess[deque[Any]] = PerProcess(deque)
        self._alarms = PerProcess(lambda: Alarms(self.send))
        self._gatherer = PerProcess(lambda: Gatherer(self._send))
        self._skip_until = 0.0

    def send(self, hints: Sequence[Hint]) -> None:
        first_of_a_workflow = len(hints) == 1 and hints[0].dispatched
        if not (first_of_a_workflow and self._groups and self._gatherer.get().holds(hints[0])):
            self._send(hints)

    def _send(self, hints: Sequence[Hint]) -> None:
        by_queue: dict[str, list[Hint]] = {}
        for hint in hints:
            if not hint.delay:
                by_queue.setdefault(hint.queue, []).append(hint)
            elif hint.delay <= self._horizon:
                self._alarms.get().set(hint)
        for queue, due in by_queue.items():
            size = _group_size(due) if self._groups else 1
            for start in range(0, len(due), size):
                group = due[start : start + size]
                shown = ", ".join(f"workflow_id={hint.workflow_id}" for hint in group)
                ids = [list(hint[:3]) for hint in group]
                self._publish(RUN, ids, queue, shadow=group[0].label, argsrepr=f"({shown})")

    def send_marker(self, queue: str, sent_at: int) -> None:
        self._publish(MARKER, [queue, sent_at], queue)

    def close(self) -> None:
        idle = self._idle.get()
        with suppress(IndexError):
            while True:
                _discard(idle.pop())

    def _publish(self, task: str, args: list[Any], queue: str, **options: Any) -> None:
        if time.monotonic() < self._skip_until:
            return
        if queue:
            options["queue"] = queue
        idle = self._idle.get()
        try:
            producer = idle.pop()
        except IndexError:
            producer = None
        try:
            producer = producer or self._connect()
            # A marker must travel the same way as the hints, so both are routed under one name.
            self._app.send_task(
                task,
                args,
                route_name=RUN,
                producer=producer,
                retry=False,
                ignore_result=True,
                add_to_parent=False,
                result_cls=_NoResult,
                **options,
            )
        except Exception as error:
            self._skip_until = time.monotonic() + _SKIP_SECONDS
            log.warning("A hint was not sent, so the reconciler will send it: %r", error)
            if producer:
                _discard(producer)
            self.close()
        else:
            idle.append(producer)

    def _connect(self) -> Any:
        connection = self._app.connection_for_write(
            connect_timeout=_SOCKET_SECONDS, heartbeat=0, transport_options=_TRANSPORT_OPTIONS
        )
        if connection.transport.driver_name == "py-amqp":
            # Its read_timeout and write_timeout are the kernel's, which gevent's sockets never meet.
            connection.ensure_connection(max_retries=0).connection.sock.settimeout(_SOCKET_SECONDS)
        return self._app.amqp.Producer(connection, auto_declare=False)


def _group_size(due: list[Hint]) -> int:
    """Large groups cost less, and many reach more workers."""
    if due[0].together:
        return _LARGE_GROUP
    if len(due) < BACKLOG:
        return 1
    return min(max(math.ceil(len(due) / _GROUPS_WANTED), _SMALL_GROUP), _LARGE_GROUP)


def _discard(producer: Any) -> None:
    with suppress(Exception):
        producer.connection.collect(socket_timeout=_SOCKET_SECONDS)
