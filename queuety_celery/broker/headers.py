"""The headers that the app would put on a task sent from here: its tenant, trace or request id."""

import warnings
from contextlib import nullcontext
from typing import Any

from celery import Celery
from celery.app.amqp import AMQP
from celery.exceptions import AlwaysEagerIgnored

from .. import codec
from ..errors import UnstorableValue

DISPATCH = "queuety.dispatch"
MAX_HEADER_BYTES = 16 * 1024


class _Nowhere:
    """The producer, connection, router and result of a message that is made and never sent."""

    def __init__(self, task_id: str | None = None) -> None:
        self.id = task_id
        self.connection = self
        self.headers: dict[str, Any] | None = None

    def publish(self, body: object, headers: dict[str, Any], **_: Any) -> None:
        if self.headers is None:  # The event task-sent may follow.
            self.headers = headers

    def route(self, options: dict[str, Any], *_: Any) -> dict[str, Any]:
        return options

    _reraise_as_library_errors = nullcontext


class HeaderCapture:
    def __init__(self, app: Celery) -> None:
        self._app = app
        self._celerys_own: set[str] = set()

    def __call__(self, workflow_name: str) -> str | None:
        """Run the app's `send_task`, with both publish signals, and return what they added, as stored."""
        app, nowhere = self._app, _Nowhere()
        options = {"producer": nowhere, "router": nowhere, "result_cls": _Nowhere, "add_to_parent": False}
        if app.conf.task_always_eager:
            with warnings.catch_warnings(action="ignore", category=AlwaysEagerIgnored):
                app.send_task(DISPATCH, [workflow_name], ignore_result=True, **options)
        else:
            app.send_task(DISPATCH, [workflow_name], ignore_result=True, **options)
        self._celerys_own = self._celerys_own or set(AMQP.as_task_v2(app.amqp, "id", DISPATCH).headers)
        added = {
            name: value for name, value in (nowhere.headers or {}).items() if name not in self._celerys_own
        }
        if not added:
            return None
        text = codec.dumps(codec.prepare(added, "headers"))
        if len(text) > MAX_HEADER_BYTES:
            largest = max(added, key=lambda name: len(repr(added[name])))
            raise UnstorableValue(
                f"The headers that the app adds to a task take {len(text):,} bytes, and a workflow "
                f"keeps at most {MAX_HEADER_BYTES:,}. The largest is {largest!r:.80}: shorten it."
            )
        return text
