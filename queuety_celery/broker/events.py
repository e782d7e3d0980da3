"""Each attempt's task events, which Flower shows. Celery sends a task's from the worker, not the tracer."""

import os
import threading
from functools import cached_property
from typing import Any

from celery import Celery
from celery.events.event import Event, get_exchange
from celery.utils.time import utcoffset

from ..processes import PerProcess
from .publisher import Publisher

_FLUSH_SECONDS = 0.1


class Events:
    """Quick attempts share a message. The events name ids, and never a state, an argument or a result."""

    def __init__(self, app: Celery) -> None:
        self.publisher = Publisher(app, "Task events were not sent")
        self._app = app
        self._unsent = PerProcess(lambda: (threading.Lock(), list[dict[str, Any]]()))

    def add(self, kind: str, hostname: str, attempt_id: str, **fields: Any) -> None:
        about = {"hostname": hostname, "utcoffset": utcoffset(), "pid": os.getpid(), "uuid": attempt_id}
        lock, unsent = self._unsent.get()
        with lock:
            if not unsent:
                timer = threading.Timer(_FLUSH_SECONDS, self.flush)
                timer.daemon = True
                timer.start()
            unsent.append(Event(f"task-{kind}", clock=self._app.clock.forward(), **about, **fields))

    def flush(self) -> None:
        lock, unsent = self._unsent.get()
        with lock:  # Also while sending, so that an attempt's events arrive in order.
            if unsent:
                self.publisher.publish(
                    list(unsent), headers={"hostname": unsent[0]["hostname"]}, **self._route
                )
                unsent.clear()

    @cached_property
    def _route(self) -> dict[str, Any]:
        conf = self._app.conf
        exchange = get_exchange(self._app.connection_for_write(), name=conf.event_exchange)
        where = {"exchange": exchange.name, "routing_key": "task.multi", "declare": [exchange]}
        return where | {"serializer": conf.event_serializer, "delivery_mode": 1}


def attempt_id(workflow_id: int, slot: int, token: int | None) -> str:
    """A UUID that the worker's main process can work out too, should the attempt's process die."""
    digits = f"{token or 0:016x}{(workflow_id * 1_000_003 + slot) % 2**64:016x}"
    return f"{digits[:8]}-{digits[8:12]}-{digits[12:16]}-{digits[16:20]}-{digits[20:]}"
