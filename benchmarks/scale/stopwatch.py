"""A relay to MySQL that times a client's locking transactions on the wire, with no help from the client."""

import re
import select
import socket
import socketserver
import threading
import time
from contextlib import contextmanager

from tests.support.servers import HOST

_LOCKS = re.compile(rb"FOR UPDATE|DELETE |INSERT ")


@contextmanager
def timing_relay(mysql):
    """Yield the port to connect to, and a list that gains the seconds of each transaction."""
    durations = []

    def relay(client, *_):
        with socket.create_connection((HOST, mysql.port)) as server:
            _relay(client, server, durations)

    with socketserver.ThreadingTCPServer((HOST, 0), relay) as listener:
        threading.Thread(target=listener.serve_forever).start()
        try:
            yield listener.server_address[1], durations
        finally:
            listener.shutdown()


def _relay(client, server, durations):
    """A transaction lasts from its first request until the last of the reply to its COMMIT or ROLLBACK."""
    for end in (client, server):
        end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    requests, began, answered = b"", 0.0, 0.0
    while True:
        [source, *_], _, _ = select.select([server, client], [], [])
        data, now = source.recv(1 << 20), time.perf_counter()
        if source is server:
            answered = now
        else:
            if requests.endswith((b"COMMIT", b"ROLLBACK")):
                if _LOCKS.search(requests):
                    durations.append(answered - began)
                requests = b""
            began = began if requests else now
            requests += data
        if not data:
            return
        (client if source is server else server).sendall(data)
