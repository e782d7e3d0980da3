"""Keeping a busy worker alive when Redis dies under it.

On losing its broker, Celery 5.7 collects the connection and then closes it. If the collecting could not
close the channel, the closing tries again without a transport, to hand back prefetched messages. That
raises an AttributeError, and the worker exits. Every busy worker is liable to do so at the same moment.
"""

from typing import Any

from celery import bootsteps


class ForgetDeadChannel(bootsteps.StartStopStep):  # type: ignore[misc]
    requires = ("celery.worker.consumer.connection:Connection",)

    def start(self, consumer: Any) -> None:
        connection, collect = consumer.connection, consumer.connection.collect

        def collect_and_forget(socket_timeout: float | None = None) -> None:
            collect(socket_timeout)
            connection._default_channel = None

        connection.collect = collect_and_forget
