"""Subprocesses that can be killed and frozen whole, and that never outlive their owner."""

import contextlib
import os
import signal
import subprocess
from pathlib import Path

from tests.support.waiting import wait_until


class Process:
    """A command running in a process group of its own, with its output appended to `log_path`."""

    def __init__(self, command, log_path, **popen_options):
        self.command = [str(word) for word in command]
        self.log_path = Path(log_path)
        with self.log_path.open("ab") as log:
            self._child = subprocess.Popen(
                self.command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
                **popen_options,
            )
        self.pid = self._child.pid
        # The guard kills the group when its input closes, which happens even if we die by SIGKILL.
        self._guard = subprocess.Popen(
            ["sh", "-c", 'read _; kill -s KILL -- "-$0"', str(self.pid)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    @property
    def running(self):
        return self._child.poll() is None

    @property
    def log(self):
        return self.log_path.read_text(errors="replace")

    def wait_until_ready(self, is_ready, timeout=60):
        """Wait for `is_ready()`. If the process exits or takes too long, end it and show its log."""

        def ready():
            assert self.running, f"It exited with status {self._child.returncode}"
            return is_ready()

        try:
            wait_until(ready, "it to be ready", timeout=timeout)
        except AssertionError as error:
            self.kill()
            raise RuntimeError(f"{' '.join(self.command)} did not start. {error}:\n{self.log}") from None

    def terminate(self):
        """Send SIGTERM to the main process alone, as a process manager does, and return at once."""
        self._child.terminate()

    def stop(self, timeout=30):
        """Shut down in good order; whatever is left after `timeout` is killed."""
        self.thaw()
        self.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._child.wait(timeout)
        self.kill()

    def kill(self):
        """SIGKILL the whole group."""
        self._signal_group(signal.SIGKILL)
        self._guard.kill()
        self._guard.stdin.close()
        self._guard.wait()
        self._child.wait()

    def freeze(self):
        """SIGSTOP the whole group: its sockets stay open and say nothing."""
        self._signal_group(signal.SIGSTOP)

    def thaw(self):
        self._signal_group(signal.SIGCONT)

    def _signal_group(self, number):
        if self._guard.returncode is not None:  # Already ended: the id may be someone else's by now.
            return
        # macOS answers EPERM for a group of zombies.
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, number)
