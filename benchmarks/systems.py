"""The systems under test: what each needs installed, and where it keeps its state during one run."""

import os
import re
import shutil
import subprocess
from collections.abc import Callable
from contextlib import nullcontext
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from benchmarks.figures import SETUPS
from benchmarks.servers import PostgresServer, TemporalServer, find_postgres
from tests.support.servers import MySQLServer, find_program

MYSQLD = os.environ.get("BENCH_MYSQLD") or Path(__file__).parent.parent / ".venv/conda/mysql-8.4/bin/mysqld"


class System(NamedTuple):
    module: str
    runs_on: Callable  # Gives its database's name and version.
    server: Callable = nullcontext  # A context manager that starts that database.
    new_database: Callable = lambda server, name: server.url(server.create_database(name))
    setups: tuple = ()  # Those of SETUPS that it takes part in.
    installed: bool = True
    needs: str = ""
    tuned: bool = False  # Takes the settings that are fastest on `chain10`, whatever they cost elsewhere.


def _version(program):
    output = subprocess.check_output([program, "--version"], text=True)
    return re.search(r"\s[v=]*(\d+(\.\d+)+)", output)[1]


def _is_installed(program):
    try:
        return bool(find_program(str(program)))
    except FileNotFoundError:
        return False


def _ours(program, needs):
    def server():
        return MySQLServer(durable=True, program=program)

    return System(
        "benchmarks.on_queuety",
        runs_on=lambda: f"{'MariaDB' if server().is_mariadb else 'MySQL'} {_version(server().program)}",
        server=server,
        setups=SETUPS,
        installed=_is_installed(program),
        needs=needs,
    )


_DBOS = System(
    "benchmarks.on_dbos",
    runs_on=lambda: f"PostgreSQL {_version(find_postgres() / 'postgres')}",
    server=PostgresServer,
    setups=SETUPS,
    installed=bool(find_spec("dbos") and find_postgres()),
    needs="the package dbos and PostgreSQL's server",
)
SYSTEMS = {
    "queuety": _ours(MYSQLD, needs=f"MySQL's server at {MYSQLD}, which `make bench` installs"),
    "queuety_mariadb": _ours("mariadbd", needs="MariaDB's server"),
    "dbos": _DBOS,
    "dbos_tuned": _DBOS._replace(setups=(), tuned=True),
    "canvas": System(
        "benchmarks.on_canvas",
        runs_on=lambda: f"Redis {_version(find_program('redis-server'))}",
        new_database=lambda server, name: "",
    ),
    "temporal": System(
        "benchmarks.on_temporal",
        runs_on=lambda: f"SQLite, in the development server of Temporal CLI {_version('temporal')}",
        server=TemporalServer,
        new_database=lambda server, name: server.address,
        installed=bool(find_spec("temporalio") and shutil.which("temporal")),
        needs="the package temporalio and the temporal command",
    ),
}
