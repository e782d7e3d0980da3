"""The working parts, wired to a Celery app or to none."""

import threading
from collections.abc import Sequence

from celery import Celery

from ..definition import registry
from ..definition.model import HandlerRef
from ..definition.registry import Handler
from ..engine.core import Engine
from ..settings import Settings
from ..store.db.database import Database
from ..store.db.transaction import AnyHint
from ..worker import drain
from ..worker.executor import Executor
from ..worker.host import Host
from ..worker.upkeep.reconciler import Reconciler
from .headers import HeaderCapture
from .hints import HintSender
from .host import CeleryHost
from .tasks import adapter


class Runtime:
    def __init__(self, app: Celery | None, settings: Settings) -> None:
        self._app = app
        self._sender = HintSender(app, settings) if app else None
        self._local = threading.local()
        self._host = CeleryHost(app) if app else None
        headers = HeaderCapture(app) if app else lambda _: None
        self.engine = Engine(Database(settings, self.send_hints), self.find_handler, headers)
        self.executor = Executor(self.engine, self._host or Host())
        self.reconciler = Reconciler(self.engine, self._send_marker)

    def find_handler(self, ref: HandlerRef) -> Handler | None:
        if (handler := registry.find(ref.name)) or not self._host:
            return handler
        return adapter.find(self._app, ref, self._host.facts.time_limit)

    @property
    def celery_host(self) -> CeleryHost:
        assert self._host, "only an app has workers"
        return self._host

    def run_until_idle(self) -> int:
        outer, self._local.draining = self._draining, True
        try:
            return drain.run_until_idle(self.executor, self.reconciler)
        finally:
            self._local.draining = outer

    def help_along(self, workflow_id: int) -> bool:
        """What a caller does between two looks at a workflow: in eager mode, the work that falls due."""
        return self._eager and self.run_until_idle() > 0

    def close(self) -> None:
        self.engine.borrower.close()
        self.engine.database.close()
        if self._sender and self._host:
            self._sender.publisher.close()
            self._host.events.publisher.close()

    @property
    def _eager(self) -> bool:
        return bool(self._app and self._app.conf.task_always_eager)

    @property
    def _draining(self) -> bool:
        return getattr(self._local, "draining", False)

    def send_hints(self, hints: Sequence[AnyHint]) -> None:
        if self._eager:
            if not self._draining:  # The loop further up the stack will find these jobs.
                self.run_until_idle()
        elif self._sender:
            self._sender.send(hints)

    def _send_marker(self, queue: str, sent_at: int, only_if_empty: bool) -> None:
        if self._sender:
            self._sender.send_marker(queue, sent_at, only_if_empty)
