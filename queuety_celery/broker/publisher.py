"""Publishing our own messages. It never raises and never takes long, and the app's signals do not see it."""

import logging
import time
import uuid
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

from celery import Celery

from ..processes import PerProcess

log = logging.getLogger("queuety_celery")

_SOCKET_SECONDS = 0.3
_SKIP_SECONDS = 1.0
_TRANSPORT_OPTIONS = {
    "max_retries": 0,
    **dict.fromkeys(("socket_timeout", "socket_connect_timeout"), _SOCKET_SECONDS),  # Redis
}
_NO_CANVAS = dict.fromkeys(("callbacks", "errbacks", "chain", "chord"))


class Publisher:
    """`warning` is logged, with the error, when a message is not sent."""

    def __init__(self, app: Celery, warning: str) -> None:
        self._app = app
        self._warning = warning
        # Connections of our own: the app's pool has no time-outs, and blocks for ever once exhausted.
        self._idle: PerProcess[deque[Any]] = PerProcess(deque)
        self._skip_until = 0.0

    def send_task(self, name: str, kwargs: dict[str, Any], route_as: str, queue: str, **headers: str) -> None:
        """What `app.send_task` would publish, less all that the app's signals and patches would add."""
        task_id = str(uuid.uuid4())
        headers = {"lang": "py", "task": name, "id": task_id, **headers}
        body: object = (), kwargs, _NO_CANVAS
        self.publish(body, partial(self._route, route_as, queue), headers=headers, correlation_id=task_id)

    def publish(self, body: object, route: Callable[[Any], dict[str, Any]], **options: Any) -> None:
        """`route` gives, for a connection, the options that say where the message goes."""
        if time.monotonic() < self._skip_until:
            return
        idle = self._idle.get()
        try:
            producer = idle.pop()
        except IndexError:
            producer = None
        try:
            producer = producer or self._connect()
            producer.publish(body, retry=False, **route(producer.connection), **options)
        except Exception as error:
            self._skip_until = time.monotonic() + _SKIP_SECONDS
            log.warning("%s: %r", self._warning, error)
            if producer:
                _discard(producer)
            self.close()
        else:
            idle.append(producer)

    def close(self) -> None:
        idle = self._idle.get()
        with suppress(IndexError):
            while True:
                _discard(idle.pop())

    def _route(self, name: str, queue: str, _: object) -> dict[str, Any]:
        conf = self._app.conf
        route = self._app.amqp.router.route({"queue": queue} if queue else {}, name)
        exchange, key = route.get("exchange"), route.get("routing_key")
        target = route.get("queue") or (self._app.amqp.default_queue if exchange is None else None)
        if target and not (exchange and key) and target.exchange.type == "direct":
            exchange, key = "", target.name
        elif target and exchange is None:
            exchange, key = target.exchange.name, key or target.routing_key or conf.task_default_routing_key
        return {
            "exchange": exchange,
            "routing_key": key,
            "declare": [target] if target else [],
            "priority": route.get("priority", self._defaults["priority"]),
            "serializer": self._defaults["serializer"],
            "delivery_mode": route.get("delivery_mode", self._defaults["delivery_mode"]),
        }

    @cached_property
    def _defaults(self) -> dict[str, Any]:
        """Each look into Celery's configuration takes microseconds."""
        conf = self._app.conf
        return {
            "priority": conf.task_default_priority or 0,
            "serializer": conf.task_serializer,
            "delivery_mode": conf.task_default_delivery_mode,
        }

    def _connect(self) -> Any:
        connection = self._app.connection_for_write(
            connect_timeout=_SOCKET_SECONDS, heartbeat=0, transport_options=_TRANSPORT_OPTIONS
        )
        if connection.transport.driver_name == "py-amqp":
            # Its read_timeout and write_timeout are the kernel's, which gevent's sockets never meet.
            connection.ensure_connection(max_retries=0).connection.sock.settimeout(_SOCKET_SECONDS)
        return self._app.amqp.Producer(connection, auto_declare=False)


def _discard(producer: Any) -> None:
    with suppress(Exception):
        producer.connection.collect(socket_timeout=_SOCKET_SECONDS)
