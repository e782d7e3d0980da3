"""Kill a Celery worker in the middle of a workflow, and watch another one finish it.

Uses SQLite and kombu's filesystem transport, unless QUEUETY_DATABASE_URL and CELERY_BROKER_URL are set.
"""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from report import LEASE_SECONDS, journal, queuety, report

from queuety_celery import QueuetyError

PATIENCE = 25
STARTED = time.monotonic()


def main():
    database = "QUEUETY_DATABASE_URL" if os.environ.get("QUEUETY_DATABASE_URL") else "SQLite"
    broker = "CELERY_BROKER_URL" if os.environ.get("CELERY_BROKER_URL") else "the filesystem"
    print(f"State is kept in {database}, and workers are woken through {broker}.\n")

    workflow_id = report.dispatch({"customer_id": 42})
    say(f"Dispatched workflow {workflow_id}: fetch_orders -> summarize -> format_report")
    narrator = Narrator(workflow_id)

    with worker("A"):
        narrator.follow_until("summarize")
    say("Killed worker A with SIGKILL, in the middle of summarize.")
    status = queuety.workflow_status(workflow_id)
    say(f"The workflow is still {status.status} at {status.current_step_name}, with state {status.state}")

    with worker("B"):
        say(f"B takes over when A's lease of {LEASE_SECONDS} s runs out.")
        narrator.follow_until("format_report")
        state = queuety.result(workflow_id, timeout=PATIENCE)
    say(f"Completed: {state['report']}")

    print("\nExecutions:", ", ".join(f"{name} x{count}" for name, count in narrator.executions().items()))


class Narrator:
    """Tells of each step as it starts, from the journal that the steps write."""

    def __init__(self, workflow_id):
        self.journal = journal(workflow_id)
        self.journal.touch()
        self.told = []

    def follow_until(self, last_step):
        deadline = time.monotonic() + PATIENCE
        while last_step not in self.told:
            if time.monotonic() > deadline:
                log = Path("workers.log").read_text()
                sys.exit(f"{log}\nNo worker started {last_step} in {PATIENCE} s. Their output is above.")
            time.sleep(0.05)
            for line in self.journal.read_text().splitlines()[len(self.told) :]:
                name, attempt, worker_name = line.split()
                say(f"    worker {worker_name} runs {name} (attempt {attempt})")
                self.told.append(name)

    def executions(self):
        return Counter(line.split()[0] for line in self.journal.read_text().splitlines())


@contextlib.contextmanager
def worker(name):
    """A real Celery worker, killed with its children at the end of the block."""
    command = [
        sys.executable,
        "-m",
        "celery",
        "-A",
        "report",
        "worker",
        "--concurrency=1",
        "--without-mingle",
    ]
    environment = {
        **os.environ,
        "DEMO_WORKER": name,
        "PYTHONPATH": os.pathsep.join(sys.path),
        "TMPDIR": tempfile.mkdtemp(dir=Path.cwd()),  # A killed worker does not tidy up.
    }
    with open("workers.log", "a") as log:
        process = subprocess.Popen(command, env=environment, stdout=log, stderr=log, start_new_session=True)
    try:
        say(f"Started Celery worker {name} (pid {process.pid}).")
        yield
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def say(text):
    print(f"{time.monotonic() - STARTED:5.1f} s  {text}", flush=True)


if __name__ == "__main__":
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)  # So that the workers are killed on the way out.
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        try:
            main()
        except QueuetyError as error:
            sys.exit(str(error))
        except KeyboardInterrupt:
            sys.exit("Interrupted.")
