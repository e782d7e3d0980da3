"""A TCP proxy in front of MySQL that can tamper with COMMIT, so the product needs no test hooks."""

import contextlib
import socket
import threading
import time

from tests.support.servers import HOST


class DatabaseProxy:
    """Forwards everything unchanged until told otherwise.

    `commit_delay` holds every COMMIT back for that many seconds. `lose_next_commit()` cuts the connection
    in place of the next COMMIT, and `lose_next_commit_reply()` cuts it just after. That COMMIT reaches
    the server `landing_delay` seconds after the cut, so that the client is back before it lands.
    """

    def __init__(self, server_port):
        self.commit_delay = 0
        self.landing_delay = 0
        self.commits = 0
        self.faults_fired = 0
        self._faults = []
        self._lock = threading.Lock()
        self._server_port = server_port
        self._listener = socket.create_server((HOST, 0))
        self.port = self._listener.getsockname()[1]

    def url(self, database):
        return f"mysql://root@{HOST}:{self.port}/{database}?ssl_disabled=true"

    def lose_next_commit(self):
        self._faults.append(("commit", lambda request: True))

    def lose_next_commit_reply(self, containing=b"", *, when=lambda request: True):
        """`containing` and `when` choose the COMMIT, by the statements that are sent along with it."""
        self._faults.append(("reply", lambda request: containing in request and when(request)))

    def __enter__(self):
        _in_thread(self._accept)
        return self

    def __exit__(self, *_):
        _hang_up(self._listener)
        self._listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                _in_thread(self._serve, self._listener.accept()[0])

    def _serve(self, client):
        with (
            contextlib.suppress(OSError),
            client,
            socket.create_connection((HOST, self._server_port)) as server,
        ):
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            replies = _in_thread(self._pass_replies, server, client)
            try:
                self._pass_requests(client, server)
            finally:
                _hang_up(client, server)
                replies.join()

    def _pass_requests(self, client, server):
        while request := client.recv(65536):
            fault = self._meet_commit(request) if request.upper().endswith(b"COMMIT") else None
            if fault:
                _hang_up(client)
            if fault == "reply":
                time.sleep(self.landing_delay)
            if fault != "commit":
                server.sendall(request)

    def _pass_replies(self, server, client):
        with contextlib.suppress(OSError):
            while reply := server.recv(65536):
                client.sendall(reply)
        _hang_up(client)

    def _meet_commit(self, request):
        time.sleep(self.commit_delay)
        with self._lock:
            self.commits += 1
            if not self._faults or not self._faults[0][1](request):
                return None
            self.faults_fired += 1
            return self._faults.pop(0)[0]


def _in_thread(function, *arguments):
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread


def _hang_up(*sockets):
    for end in sockets:
        with contextlib.suppress(OSError):
            end.shutdown(socket.SHUT_RDWR)
