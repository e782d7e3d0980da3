"""The systems under test: what each needs installed, and where it keeps its state during one run."""

import shutil
from collections.abc import Callable
from contextlib import contextmanager, nullcontext
from importlib.util import find_spec
from typing import NamedTuple

from benchmarks.servers import PostgresServer, TemporalServer, find_postgres
from tests.support.servers import MySQLServer


class System(NamedTuple):
    database: Callable  # A context manager that starts an empty database and gives its address.
    installed: bool = True
    needs: str = ""


@contextmanager
def _database_on(server):
    with server:
        yield server.url(server.create_database("bench"))


@contextmanager
def _temporal():
    with TemporalServer() as server:
        yield server.address


SYSTEMS = {
    "queuety": System(lambda: _database_on(MySQLServer(durable=True))),
    "dbos": System(
        lambda: _database_on(PostgresServer()),
        installed=bool(find_spec("dbos") and find_postgres()),
        needs="the package dbos and PostgreSQL's server",
    ),
    "canvas": System(lambda: nullcontext("")),
    "temporal": System(
        _temporal,
        installed=bool(find_spec("temporalio") and shutil.which("temporal")),
        needs="the package temporalio and the temporal command",
    ),
}
