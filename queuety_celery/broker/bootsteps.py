"""The two bootsteps that `Queuety(app)` adds to a worker."""

import logging
import os
import shutil
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

from celery import bootsteps, signals
from celery.concurrency import prefork

from ..errors import QueuetyError
from ..worker.supervisor import Status, Supervisor
from .pool_process import this_process
from .runtime import Runtime

log = logging.getLogger("queuety_celery")

_SUPERVISE_SECONDS = 0.25


def upkeep(runtime: Callable[[], Runtime]) -> type[Any]:
    class Upkeep(bootsteps.StartStopStep):  # type: ignore[misc]
        """Reconciles when beat does not, and supervises a prefork pool's children.

        In threads, because the worker's timer must not block.
        """

        label = "Queuety"
        requires = ("celery.worker.components:Pool",)

        def __init__(self, worker: Any, **options: Any) -> None:
            super().__init__(worker, **options)
            self._stopping, self._stopped = threading.Event(), threading.Event()
            self._status_folder: str | None = None
            this_process.listen_last()

        def start(self, worker: Any) -> None:
            parts = runtime()
            settings, host = parts.engine.settings, parts.celery_host
            if isinstance(worker.pool, prefork.TaskPool) and hasattr(os, "waitid"):
                supervisor = Supervisor(parts.executor, parts.reconciler, partial(self._child_lost, worker))
                self._status_folder = supervisor.folder
                pause = min(_SUPERVISE_SECONDS, settings.lease_seconds / 12)
                # Until the very end: a warm shutdown stops this step before the children's last attempts.
                _repeat("supervisor", supervisor.check, pause, self._stopped)
                signals.worker_shutdown.connect(self._end)
            host.worker_started(self._status_folder)
            stand_in = partial(parts.reconciler.tick, by_beat=False)
            _repeat("reconciler", stand_in, settings.reconcile_seconds / 5, self._stopping)

        def stop(self, worker: Any) -> None:
            self._stopping.set()

        terminate = stop

        def _child_lost(self, worker: Any, status: Status) -> None:
            # The pool looks when the child's pipe closes, which can be before it has exited, then after 5 s.
            if worker.hub:
                worker.hub.call_soon(worker.pool.maintain_pool)
            runtime().celery_host.attempt_lost(status)

        def _end(self, **_: Any) -> None:
            self._stopped.set()
            shutil.rmtree(self._status_folder or "", ignore_errors=True)

    return Upkeep


def _repeat(name: str, work: Callable[[], object], pause: float, stop: threading.Event) -> None:
    def loop() -> None:
        while not stop.is_set():
            try:
                work()
            except Exception as error:
                unexpected = not isinstance(error, QueuetyError)
                log.error("The %s could not make its pass: %s", name, error, exc_info=unexpected)
                stop.wait(4 * pause)
            stop.wait(pause)

    threading.Thread(target=loop, name=f"queuety-{name}", daemon=True).start()


class ForgetDeadChannel(bootsteps.StartStopStep):  # type: ignore[misc]
    """Keeps a busy worker alive when Redis dies under it.

    On losing its broker, Celery 5.7 collects the connection and then closes it. If the collecting could not
    close the channel, the closing tries again without a transport, to hand back prefetched messages. That
    raises an AttributeError, and the worker exits. Every busy worker is liable to do so at the same moment.
    """

    requires = ("celery.worker.consumer.connection:Connection",)

    def start(self, consumer: Any) -> None:
        connection, collect = consumer.connection, consumer.connection.collect

        def collect_and_forget(socket_timeout: float | None = None) -> None:
            collect(socket_timeout)
            connection._default_channel = None

        connection.collect = collect_and_forget
