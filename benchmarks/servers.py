"""Throwaway servers for the peers, at their default durability."""

import os
import shutil
import subprocess
from pathlib import Path

from tests.support.servers import HOST, Server


def find_postgres():
    """The folder of PostgreSQL's server programs, or None. Debian and Homebrew keep it off PATH."""
    if on_path := shutil.which("initdb"):
        return Path(on_path).resolve().parent
    patterns = ["usr/lib/postgresql/*", "opt/homebrew/opt/postgresql*", "usr/local/opt/postgresql*"]
    installed = [path.parent for pattern in patterns for path in Path("/").glob(f"{pattern}/bin/initdb")]
    return max(installed, default=None)


class PostgresServer(Server):
    def __init__(self):
        super().__init__()
        self.programs = find_postgres()
        self._login = [f"--host={HOST}", f"--port={self.port}", "--username=postgres"]
        # PostgreSQL refuses to run as root.
        self._unprivileged = ["setpriv", "--reuid=nobody", "--clear-groups"] if os.geteuid() == 0 else []

    def url(self, database):
        return f"postgresql://postgres@{HOST}:{self.port}/{database}"

    def create_database(self, name):
        subprocess.run([self.programs / "createdb", *self._login, name], check=True)
        return name

    def kill(self):
        """Stop it in good order: its backends leave the process group, so SIGKILL would miss them."""
        self.stop()

    def _install(self):
        if self._unprivileged:
            shutil.chown(self.directory, "nobody")
        options = ["--pgdata=data", "--username=postgres", "--auth=trust", "--encoding=UTF8", "--no-locale"]
        command = [*self._unprivileged, self.programs / "initdb", *options]
        subprocess.run(command, cwd=self.directory, stdout=subprocess.DEVNULL, check=True)

    def _command(self):
        options = ["-D", "data", "-h", HOST, "-p", self.port, "-k", self.directory]
        return [*self._unprivileged, self.programs / "postgres", *options]

    def _answers(self):
        return subprocess.run([self.programs / "pg_isready", "--quiet", *self._login]).returncode == 0


class TemporalServer(Server):
    """Temporal's development server on a SQLite file."""

    @property
    def address(self):
        return f"{HOST}:{self.port}"

    def _command(self):
        options = ["--headless", f"--ip={HOST}", f"--port={self.port}", "--db-filename=temporal.db"]
        return ["temporal", "server", "start-dev", *options]

    def _answers(self):
        command = ["temporal", "workflow", "count", f"--address={self.address}"]
        return subprocess.run(command, capture_output=True).returncode == 0
