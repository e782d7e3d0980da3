"""What lets the examples run with no servers: a throwaway SQLite file, and a thread in place of workers."""

import tempfile
import threading
import time
from contextlib import closing, contextmanager

from queuety_celery import Queuety


@contextmanager
def local_queuety():
    with (
        tempfile.TemporaryDirectory() as folder,
        closing(Queuety(database_url=f"sqlite:///{folder}/flows.db")) as queuety,
    ):
        stop = threading.Event()

        def work():
            while not stop.wait(0.02):
                queuety.run_until_idle()

        worker = threading.Thread(target=work, daemon=True)
        worker.start()
        try:
            yield queuety
        finally:
            stop.set()
            worker.join()


def status_when(queuety, workflow_id, condition, timeout=30):
    """Poll the status, as a web page would, until `condition(status)` holds."""
    deadline = time.monotonic() + timeout
    while not condition(status := queuety.workflow_status(workflow_id)):
        if time.monotonic() > deadline:
            raise TimeoutError(f"Gave up waiting on {status}")
        time.sleep(0.02)
    return status
