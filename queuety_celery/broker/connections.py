"""Broker connections of our own: the app's pool has no time-outs, and blocks for ever once exhausted."""

import re
import socket
from contextlib import suppress
from typing import Any

from celery import Celery
from kombu.exceptions import ChannelError

from ..errors import ConfigurationError

SILENT_SECONDS = 10.0  # A broker that takes longer to answer counts as away.
_FAILOVER_ROUNDS = 4  # The strategy "shuffle" may pick a dead URL again and again.


class BrokerUnavailable(Exception):
    """The broker cannot be reached, which is no fault of the message."""


def new_connection(app: Celery) -> Any:
    """The app's connection for writing, not yet open, with time-outs where the app has set none."""
    try:
        connection = app.connection_for_write(heartbeat=0)
        for url in connection.alt:
            app.connection_for_write(url)
    except ValueError:  # Its message would quote part of the password.
        raise ConfigurationError("broker_url cannot be parsed. Percent-encode its password.") from None
    if connection.transport.driver_type == "redis":  # Some transports refuse options that they do not know.
        timeouts = {"socket_timeout": SILENT_SECONDS, "socket_connect_timeout": connection.connect_timeout}
        options = connection.transport_options = timeouts | connection.transport_options
        if options.get("sentinel_kwargs") is not None:
            options["sentinel_kwargs"] = timeouts | options["sentinel_kwargs"]
    return connection


def connect(app: Celery) -> Any:
    """A connection with an open channel, to the first of the app's URLs that answers."""
    connection = new_connection(app)
    try:
        connection.ensure_connection(max_retries=_FAILOVER_ROUNDS * len(connection.alt), interval_max=0)
        if connection.transport.driver_name == "py-amqp":
            # Its read_timeout and write_timeout are the kernel's, which gevent's sockets never meet.
            connection.connection.sock.settimeout(SILENT_SECONDS)
        _ = connection.default_channel
    except Exception as error:
        discard(connection)
        raise BrokerUnavailable(describe(error)) from None
    return connection


def queue_length(queue: Any, channel: Any) -> int:
    try:
        return int(queue(channel).queue_declare(passive=True).message_count)
    except ChannelError:  # It does not exist, which on Redis is true of every empty queue.
        return 0


def discard(connection: Any) -> None:
    with suppress(Exception):  # For a moment, kombu makes this argument the default of every new socket.
        connection.collect(socket_timeout=socket.getdefaulttimeout())


def describe(error: Exception) -> str:
    """The error of a Sentinel quotes its connection's options."""
    name = "" if isinstance(error, BrokerUnavailable) else f"{type(error).__name__}: "
    return name + re.sub(r"<redis\.client\.Redis\(.*\)>", "a Sentinel", " ".join(map(str, error.args)))
