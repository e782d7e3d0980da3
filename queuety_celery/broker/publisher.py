"""Publishing our own messages. It never raises and never takes long, and the app's signals do not see it."""

import logging
import math
import time
import uuid
from collections import deque
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cached_property, partial
from typing import Any, NamedTuple

from celery import Celery
from kombu.entity import Queue

from ..processes import PerProcess
from .connections import BrokerUnavailable, connect, describe, discard, new_connection, queue_length
from .outbox import Delivery, Outbox
from .routing import route

log = logging.getLogger("queuety_celery")

_WARN_SECONDS = 5.0
_NO_CANVAS = dict.fromkeys(("callbacks", "errbacks", "chain", "chord"))


class TaskMessage(NamedTuple):
    name: str
    kwargs: dict[str, Any]
    queue: str = ""
    route_as: str = ""  # The name of the task whose route it takes, if not its own.
    headers: Mapping[str, str] = {}
    only_if_empty: bool = False  # It is left out if messages are waiting in its queue, and so cannot pile up.


class Publisher:
    """`warning` is logged, with the error, when a message is not sent. One thread keeps them in order."""

    def __init__(self, app: Celery, warning: str, *, threads: int = 1) -> None:
        self._app = app
        self._warning = warning
        self._warned_at: dict[type[Exception], float] = {}
        self._outbox = PerProcess(partial(self._new_outbox, threads))
        self._idle: PerProcess[deque[Any]] = PerProcess(deque)  # Producers.

    def send_tasks(self, messages: Iterable[TaskMessage]) -> list[Delivery]:
        return self._post([self._task_delivery(message) for message in messages])

    def publish(self, body: object, **options: Any) -> None:
        self._post([Delivery(partial(self._send, body, options, None))])

    def close(self) -> None:
        self._outbox.get().close()
        idle = self._idle.get()
        with suppress(IndexError):
            while True:
                discard(idle.pop().connection)

    def _new_outbox(self, threads: int) -> Outbox:
        # Importing the transport could use up the caller's wait, and a fork must not catch it half done.
        with suppress(Exception):
            new_connection(self._app)
        return Outbox(threads, self._warn)

    def _task_delivery(self, message: TaskMessage) -> Delivery:
        """What `app.send_task` would publish, less all that the app's signals and patches would add."""
        try:  # In the caller's thread, where a router of the app's expects to run.
            found = route(self._app, message.route_as or message.name, message.queue)
        except Exception as error:
            return Delivery(partial(_raise, error))
        if message.only_if_empty and not found.queue:
            return Delivery(lambda: None)
        task_id = str(uuid.uuid4())
        headers = {"lang": "py", "task": message.name, "id": task_id, **message.headers}
        options = self._defaults | found.options | {"headers": headers, "correlation_id": task_id}
        body: object = (), message.kwargs, _NO_CANVAS
        return Delivery(partial(self._send, body, options, found.queue if message.only_if_empty else None))

    def _post(self, deliveries: list[Delivery]) -> list[Delivery]:
        if deliveries:
            self._outbox.get().put(deliveries)
        return deliveries

    @cached_property
    def _defaults(self) -> dict[str, Any]:
        """Each look into Celery's configuration takes microseconds."""
        conf = self._app.conf
        return {
            "priority": conf.task_default_priority or 0,
            "serializer": conf.task_serializer,
            "delivery_mode": conf.task_default_delivery_mode,
        }

    def _warn(self, error: Exception) -> None:
        if time.monotonic() - self._warned_at.get(type(error), -math.inf) > _WARN_SECONDS:
            self._warned_at[type(error)] = time.monotonic()
            log.warning("%s: %r", self._warning, describe(error))

    # In the outbox's threads

    def _send(self, body: object, options: dict[str, Any], if_empty: Queue | None) -> None:
        def send_with(producer: Any) -> None:
            try:
                if not (if_empty and queue_length(if_empty, producer.channel)):
                    producer.publish(body, retry=False, **options)
            except Exception:
                discard(producer.connection)
                raise
            self._idle.get().append(producer)

        with suppress(Exception):  # There is no idle connection, or the broker has closed it since.
            return send_with(self._idle.get().pop())
        connection = connect(self._app)
        connection_errors = connection.connection_errors
        try:
            return send_with(self._app.amqp.Producer(connection.default_channel, auto_declare=False))
        except connection_errors as error:
            raise BrokerUnavailable(describe(error)) from None


def _raise(error: Exception) -> None:
    raise error
