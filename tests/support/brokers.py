"""Brokers that are slow or silent, and what a Redis holds."""

import contextlib
import json
import socket
import time

from tests.support.proxy import DatabaseProxy, _hang_up
from tests.support.servers import HOST


class SlowProxy(DatabaseProxy):
    """Holds back each of a server's replies for `delay` seconds."""

    delay = 0

    def _pass_replies(self, server, client):
        with contextlib.suppress(OSError):
            while reply := server.recv(65536):
                time.sleep(self.delay)
                client.sendall(reply)
        _hang_up(client)


@contextlib.contextmanager
def silent_port():
    """It accepts connections, and never answers."""
    with socket.create_server((HOST, 0)) as listener:
        yield listener.getsockname()[1]


def queued(redis, task, queue="celery"):
    """The messages for a task that wait in a queue of a `RedisServer`, at any priority."""
    with redis.client() as client:
        lists = [queue, *client.keys(f"{queue}\x06\x16*")]
        messages = [json.loads(message) for name in lists for message in client.lrange(name, 0, -1)]
    return [message for message in messages if message["headers"]["task"] == task]
