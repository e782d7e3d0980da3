"""Ways to make a real database misbehave: a proxy that rewrites statements, and dumps to restore."""

import contextlib
import socket
import sqlite3

import pymysql
from pymysql.constants import CLIENT
from sqlalchemy import make_url

from tests.support.proxy import DatabaseProxy
from tests.support.waiting import wait_until

_QUERY = b"\0\x03"  # The first packet of a command, and the command COM_QUERY.
_TLS_FLAG_AFTER_VERSION = 15  # Bytes from the end of the version in the server's greeting.


class RewritingProxy(DatabaseProxy):
    """Passes the text of each query through `rewrite`. To be able to read them, it offers no TLS."""

    def __init__(self, server_port):
        super().__init__(server_port)
        self.rewrite = str
        self._clients = []

    def fail(self, code, containing, *, times=1, after_running=False):
        """Have the server answer with error `code`: in place of these queries, or after it has run them."""
        self.faults_fired = 0

        def rewrite(text):
            if containing not in text or self.faults_fired >= times:
                return text
            self.faults_fired += 1
            return f"{text};{failure(code)}" if after_running else failure(code)

        self.rewrite = rewrite

    def fail_over(self, server_port):
        self._server_port = server_port
        for client in self._clients:
            with contextlib.suppress(OSError):
                client.shutdown(socket.SHUT_RDWR)

    def _pass_replies(self, server, client):
        with contextlib.suppress(OSError, ValueError):
            greeting = bytearray(server.recv(65536))
            greeting[greeting.index(0, 5) + _TLS_FLAG_AFTER_VERSION] &= ~(CLIENT.SSL >> 8)
            client.sendall(greeting)
        super()._pass_replies(server, client)

    def _pass_requests(self, client, server):
        self._clients.append(client)
        with client.makefile("rb") as requests:
            while header := requests.read(4):
                packet = header[3:] + requests.read(int.from_bytes(header[:3], "little"))
                if packet.startswith(_QUERY):
                    packet = _QUERY + self.rewrite(packet[2:].decode("latin1")).encode("latin1")
                server.sendall((len(packet) - 1).to_bytes(3, "little") + packet)


def failure(code):
    return f"SIGNAL SQLSTATE 'HY000' SET MYSQL_ERRNO = {code}, MESSAGE_TEXT = 'Fault {code}'"


def finish(queuety, workflow_id):
    """Run a workflow in this process, through any short backoff, and return its result."""

    def ended():
        queuety.run_until_idle()
        return queuety.workflow_status(workflow_id).finished_at

    wait_until(ended, "the workflow to end", timeout=5)
    return queuety.result(workflow_id)


def back_up(url):
    """Returns `restore(url=url)`, which puts the tables back as they are now, and ends no connection."""
    if url.startswith("sqlite"):
        with _connect(url) as original:
            original.backup(copy := sqlite3.connect(":memory:"))

        def restore_sqlite():
            with _connect(url) as target:
                copy.backup(target)

        return restore_sqlite

    def rows(cursor, statement):
        cursor.execute(statement)
        return cursor.fetchall()

    with _connect(url) as connection, connection.cursor() as cursor:
        tables = [
            (name, rows(cursor, f"SHOW CREATE TABLE {name}")[0][1], rows(cursor, f"SELECT * FROM {name}"))
            for (name,) in rows(cursor, "SHOW TABLES")
        ]

    def restore(url=url):
        with _connect(url) as connection, connection.cursor() as cursor:
            for name, create, saved in tables:
                cursor.execute(f"DROP TABLE IF EXISTS {name}")
                cursor.execute(create)
                cursor.executemany(f"INSERT INTO {name} VALUES %s", [(row,) for row in saved])

    return restore


def _connect(url):
    url = make_url(url)
    if not url.host:
        return contextlib.closing(sqlite3.connect(url.database))
    address = url.translate_connect_args(username="user")
    return pymysql.connect(**address, autocommit=True, ssl_disabled=True)
