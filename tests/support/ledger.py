"""What steps did, and gates that hold them, shared between processes.

Both are files, so emptying Redis or restarting the database leaves them alone. Each test gets a
fresh page of the ledger. Workers that outlive a test follow a symbolic link to the current page.
"""

import contextlib
import json
import os
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

from celery import current_task

from queuety_celery import current_step
from tests.support.waiting import wait_until

LINK_VARIABLE = "TEST_LEDGER"


def record(label=None, **data):
    """In a handler: add an entry, labelled with the step's name unless `label` is given.

    The entry has `label`, `workflow_id`, `attempt`, `index`, `key`, `task_id`, `pid`, `time` and `data`'s
    keys as attributes.
    """
    running = current_step()
    facts = {name: getattr(running, name) for name in ("workflow_id", "attempt", "index", "key")}
    task_id = current_task.request.id if current_task else None
    note(label or running.name, **facts, task_id=task_id, **data)


def note(label, **data):
    """Add an entry from code that is not a handler."""
    entry = {"label": label, "workflow_id": None, "pid": os.getpid(), "time": time.time(), **data}
    # One unbuffered append, so that concurrent writers never interleave.
    with (_page() / "entries").open("ab", buffering=0) as file:
        file.write(json.dumps(entry).encode() + b"\n")


def entries(label=None, workflow_id=None):
    """The entries so far, oldest first."""
    *lines, _unfinished = (_page() / "entries").read_bytes().split(b"\n")
    return [
        entry
        for entry in (SimpleNamespace(**json.loads(line)) for line in lines)
        if label in (None, entry.label) and workflow_id in (None, entry.workflow_id)
    ]


def labels(workflow_id=None):
    return [entry.label for entry in entries(workflow_id=workflow_id)]


def count(label=None, workflow_id=None):
    return len(entries(label, workflow_id))


def wait_for(label, times=1, *, workflow_id=None, timeout=30):
    """Wait until `label` has been recorded `times` times, and return that entry."""
    wait_until(lambda: count(label, workflow_id) >= times, f"{times} x {label!r}", timeout=timeout)
    return entries(label, workflow_id)[times - 1]


def gate(name="gate"):
    """In a handler: block until the test calls `open_gate(name)`, or ends."""
    page = _page()
    wait_until(lambda: (page / f"{name}.open").exists() or not page.exists(), f"gate {name!r}", timeout=120)


def open_gate(name="gate"):
    (_page() / f"{name}.open").touch()


@contextlib.contextmanager
def fresh_page():
    link = Path(os.environ[LINK_VARIABLE])
    with tempfile.TemporaryDirectory(dir=link.parent, ignore_cleanup_errors=True) as page:
        Path(page, "entries").touch()
        link.unlink(missing_ok=True)
        link.symlink_to(page)
        yield


def _page():
    return Path(os.environ[LINK_VARIABLE]).readlink()
