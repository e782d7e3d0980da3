"""Throwaway MySQL (or MariaDB) and Redis servers on free loopback ports, for tests and benchmarks.

    with MySQLServer() as mysql, RedisServer() as redis:
        database_url = mysql.url(mysql.create_database())
        broker_url = f"{redis.url}/0"

A server keeps its port and its data through `stop`, `kill` and `restart`. Leaving the `with` block
kills it and deletes the data.
"""

import itertools
import os
import random
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import pymysql
import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from tests.support.processes import Process

HOST = "127.0.0.1"
SCHEME = os.environ.get("QUEUETY_TEST_SCHEME", "mysql")  # mysql+mysqldb tests with mysqlclient.


def free_port():
    """A port below the ephemeral range, so that no client takes it while its server restarts."""
    while True:
        port = random.SystemRandom().randrange(10_000, 32_000)
        with socket.socket() as probe:
            try:
                probe.bind((HOST, port))
            except OSError:
                continue
        return port


def find_program(*names, beside=None):
    """The first of `names` found in the folder `beside`, on PATH or in /usr/sbin."""
    folders = [beside, os.environ.get("PATH"), "/usr/sbin"]
    search_path = os.pathsep.join(str(folder) for folder in folders if folder)
    for name in names:
        if found := shutil.which(name, path=search_path):
            return Path(found)
    raise FileNotFoundError(f"{' or '.join(names)} is not installed. `make test` installs it.")


class Server:
    """The life cycle of a server. A subclass gives `_command` and `_answers`, and may give `_install`."""

    def __init__(self, options=()):
        self.options = list(options)
        self.port = free_port()
        self.directory = None
        self.process = None

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *_):
        self.close()

    def start(self):
        """Start the server unless it is running, and return once it answers."""
        if self.directory is None:
            # Not under TMPDIR, which may be too long for the path of a Unix socket.
            self.directory = Path(tempfile.mkdtemp(prefix="queuety-", dir="/tmp"))
            self._install()
        if self.process is None or not self.process.running:
            self.process = Process(self._command(), self.directory / "server.log", cwd=self.directory)
        self.process.wait_until_ready(self._answers)

    def stop(self):
        self.process.stop()

    def kill(self):
        self.process.kill()

    def restart(self):
        self.stop()
        self.start()

    def freeze(self):
        self.process.freeze()

    def thaw(self):
        self.process.thaw()

    def close(self):
        """Kill the server and delete its data."""
        if self.process is not None:
            self.kill()
        if self.directory is not None:
            shutil.rmtree(self.directory)
        self.process = self.directory = None

    def _install(self):
        pass


class MySQLServer(Server):
    """MariaDB or MySQL: `program`, else $QUEUETY_TEST_MYSQLD, else whichever is installed.

    `options` are extra command-line options. `durable=True` keeps the server's own defaults. Otherwise
    commits are written but not synced: they survive the death of the server, though not of the machine.
    """

    FAST = (
        "--innodb-flush-log-at-trx-commit=2",
        "--innodb-doublewrite=0",
        "--innodb-file-per-table=0",
        "--performance-schema=0",
        "--skip-log-bin",
        "--max-connections=500",
    )

    def __init__(self, options=(), *, durable=False, program=None):
        super().__init__(options if durable else [*self.FAST, *options])
        program = program or os.environ.get("QUEUETY_TEST_MYSQLD")
        self.program = find_program(str(program)) if program else find_program("mariadbd", "mysqld")
        self.version = _run(self.program, "--version").strip()
        self.is_mariadb = "MariaDB" in self.version
        self._database_numbers = itertools.count(1)

    def url(self, database, login="root"):
        return f"{SCHEME}://{login}@{HOST}:{self.port}/{database}"

    def create_database(self, name=None):
        """Create an empty database and return its name."""
        name = name or f"db_{next(self._database_numbers)}"
        self.execute(f"CREATE DATABASE `{name}`")
        return name

    def connect(self, database=None, **options):
        """An autocommitting PyMySQL connection, as root."""
        options = {"autocommit": True, "ssl_disabled": True, "read_timeout": 30, **options}
        return pymysql.connect(host=HOST, port=self.port, user="root", database=database, **options)

    def execute(self, statement, parameters=None, *, database=None):
        """Run one statement as root and return its rows."""
        with self.connect(database) as connection, connection.cursor() as cursor:
            cursor.execute(statement, parameters)
            return list(cursor.fetchall())

    def _base_options(self):
        # Servers that share a tmpdir delete each other's temporary tables as they start.
        options = ["--no-defaults", f"--datadir={self.directory}/data", f"--tmpdir={self.directory}"]
        return [*options, "--user=root"] if os.geteuid() == 0 else options

    def _install(self):
        if self.is_mariadb:
            installer = find_program("mariadb-install-db", beside=self.program.parent)
            passwordless_root = "--auth-root-authentication-method=normal"
            _run(installer, *self._base_options(), passwordless_root, "--skip-test-db", *self.options)
        else:
            _run(self.program, *self._base_options(), "--initialize-insecure", *self.options)

    def _command(self):
        return [
            self.program,
            *self._base_options(),
            f"--bind-address={HOST}",
            f"--port={self.port}",
            f"--socket={self.directory}/mysql.sock",
            f"--pid-file={self.directory}/mysql.pid",
            *([] if self.is_mariadb else ["--mysqlx=OFF"]),
            *self.options,
        ]

    def _answers(self):
        try:
            self.execute("SELECT 1")
        except pymysql.OperationalError:
            return False
        return True


class RedisServer(Server):
    """Redis without persistence: it comes back empty from a restart."""

    @property
    def url(self):
        """The server's URL, to which `/0` or another database number is added."""
        return f"redis://{HOST}:{self.port}"

    def client(self, db=0):
        return redis.Redis(HOST, self.port, db, socket_timeout=5, retry=Retry(NoBackoff(), 0))

    def flushall(self):
        with self.client() as client:
            client.flushall()

    def _command(self):
        program = find_program("redis-server")
        return [program, "--bind", HOST, "--port", self.port, "--save", "", *self.options]

    def _answers(self):
        try:
            with self.client() as client:
                return client.ping()
        except redis.ConnectionError:
            return False


def _run(*command):
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if done.returncode:
        raise RuntimeError(f"{command[0]} exited with status {done.returncode}:\n{done.stdout}")
    return done.stdout
