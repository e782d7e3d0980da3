"""A TCP relay that puts a loopback server a round trip of ROUND_TRIP seconds away.

It is a delay line: each piece of a request is passed on that long after its own arrival, whatever else
is waiting, and replies pass at once. Neither end can tell that from half the delay in each direction,
and it takes half as many timers.
"""

import select
import selectors
import socket
import statistics
import sys
import threading
import time
from collections import deque
from contextlib import suppress
from pathlib import Path

from tests.support.servers import HOST, Server

ROUND_TRIP = 0.001


class Relay(Server):
    def __init__(self, target_port):
        super().__init__()
        self.target_port = target_port

    def _command(self):
        python = ["env", f"PYTHONPATH={Path(__file__).parent.parent}", sys.executable]
        return [*python, "-m", "benchmarks.relay", self.port, self.target_port]

    def _answers(self):
        return "Listening" in self.process.log


def added_round_trip():
    """The seconds that a relay really adds to a round trip, by the medians of an echo with and without."""
    with socket.create_server((HOST, 0)) as listener, Relay(port := listener.getsockname()[1]) as relay:
        return _time_echo(listener, relay.port) - _time_echo(listener, port)


def _time_echo(listener, port):
    def echo():
        with listener.accept()[0] as server:
            while data := server.recv(1):
                server.sendall(data)

    threading.Thread(target=echo, daemon=True).start()
    trips = []
    with socket.create_connection((HOST, port)) as client:
        for _ in range(500):
            start = time.perf_counter()
            client.sendall(b".")
            client.recv(1)
            trips.append(time.perf_counter() - start)
    return statistics.median(trips)


def serve(port, target_port):
    listener = socket.create_server((HOST, port))
    selector = selectors.DefaultSelector()
    selector.register(listener, selectors.EVENT_READ)
    held = deque()  # (when it is due, where it goes, data)
    print("Listening", flush=True)
    while True:
        if held:  # `select` can wait for microseconds, while epoll rounds up to milliseconds.
            select.select([selector], [], [], max(0, held[0][0] - time.monotonic()))
        for key, _ in selector.select(0 if held else None):
            if key.fileobj is listener:
                client, server = listener.accept()[0], socket.create_connection((HOST, target_port))
                for source, target in (client, server), (server, client):
                    source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    selector.register(source, selectors.EVENT_READ, (target, source is client))
                continue
            target, is_request = key.data
            if not (data := _receive(key.fileobj)):
                selector.unregister(key.fileobj)  # Both sockets close once neither is referred to.
            if is_request:
                held.append((time.monotonic() + ROUND_TRIP, target, data))
            else:
                _pass_on(target, data)
        while held and held[0][0] <= time.monotonic():
            _pass_on(*held.popleft()[1:])


def _receive(source):
    try:
        return source.recv(65536)
    except OSError:
        return b""


def _pass_on(target, data):
    """No data means the end of the stream. A send blocks only on far larger messages than ours."""
    with suppress(OSError):
        if data:
            target.sendall(data)
        else:
            target.shutdown(socket.SHUT_WR)


if __name__ == "__main__":
    serve(*map(int, sys.argv[1:]))
