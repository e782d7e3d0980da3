"""Every test here runs the installed program."""

import os
import pty
import select
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.cluster import ROOT
from tests.support.waiting import wait_until

PROGRAM = Path(sys.executable).with_name("queuety")


def run_program(*words, env, stdin=b"", code=0, cwd=ROOT):
    done = subprocess.run(
        [PROGRAM, *map(str, words)], input=stdin, capture_output=True, env=env, cwd=cwd, timeout=60
    )
    done.stdout, done.stderr = done.stdout.decode(), done.stderr.decode()
    assert done.returncode == code, done.stdout + done.stderr
    assert "Traceback" not in done.stderr
    return done


class Terminal:
    """The program on a pseudo-terminal."""

    def __init__(self, *words, env):
        self._screen, theirs = pty.openpty()
        self._written = b""
        self.process = subprocess.Popen(
            [PROGRAM, *map(str, words)],
            **dict.fromkeys(("stdin", "stdout", "stderr"), theirs),
            env={**env, "TERM": "xterm", "COLUMNS": "160", "LINES": "40"},
            cwd=ROOT,
        )
        self._theirs = theirs

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self._screen)
        os.close(self._theirs)

    @property
    def text(self):
        while select.select([self._screen], [], [], 0)[0]:
            self._written += os.read(self._screen, 65536)
        return self._written.decode(errors="replace")

    def wait_for(self, words):
        wait_until(lambda: words in self.text, f"the screen to show {words!r}")

    def type(self, keys):
        os.write(self._screen, keys.encode())

    def finish(self):
        wait_until(lambda: self.text and self.process.poll() is not None, "the program to end")
        return self.process.returncode


@pytest.fixture
def backend():
    return "sqlite"


@pytest.fixture
def env(database_url):
    return {**os.environ, "QUEUETY_DATABASE_URL": database_url, "CELERY_APP": "tests.cli.flows"}


@pytest.fixture
def cli(env):
    return lambda *words, **options: run_program(*words, **{"env": env, **options})
