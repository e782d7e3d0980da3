"""A prefork parent's watch over its children, which cannot act for themselves when stuck or dead.

Each child keeps the attempt that it is executing in a small memory-mapped file. The parent renews that
attempt's lease while the child is alive and not stopped, kills a child that outlives its timeout, and frees
a dead child's jobs at once.
"""

import logging
import math
import mmap
import os
import signal
import struct
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ..store.db.transaction import Transaction
from ..store.tables import jobs, limits
from . import admission
from .executor import Executor
from .sets import Claim
from .upkeep.reconciler import Reconciler

log = logging.getLogger("queuety_celery")

GRACE_SECONDS = 3.0  # For a handler to clean up after its timeout.
_LAYOUT = struct.Struct("qqqqd32s")


class Status(NamedTuple):
    lease_owner: int
    workflow_id: int  # 0 between attempts.
    slot: int
    token: int
    deadline: float  # On the monotonic clock, which all of a machine's processes share.
    limit: bytes

    @property
    def limit_name(self) -> str:
        return self.limit.rstrip(b"\0").decode()


class StatusFile:
    """The child's side."""

    def __init__(self, folder: str) -> None:
        os.makedirs(folder, mode=0o700, exist_ok=True)  # A cleaner of temporary files may have been here.
        self._owner = jobs.lease_owner.get()
        with open(os.path.join(folder, str(os.getpid())), "w+b", buffering=0) as file:
            file.write(_LAYOUT.pack(self._owner, 0, 0, 0, math.inf, b""))
            self._memory = mmap.mmap(file.fileno(), _LAYOUT.size)

    def show(self, claim: Claim | None) -> None:
        if claim is None:
            self._memory[:] = _LAYOUT.pack(self._owner, 0, 0, 0, math.inf, b"")
            return
        job, deadline = claim.job, time.monotonic() + (claim.options.timeout or math.inf)
        limit = (claim.limit or "").encode()
        self._memory[:] = _LAYOUT.pack(self._owner, job.workflow_id, job.slot, job.token, deadline, limit)


class Supervisor:
    """The parent's side. `on_lost` hears of each attempt whose process has died."""

    def __init__(self, executor: Executor, reconciler: Reconciler, on_lost: Callable[[Status], None]) -> None:
        # Memory, where there is such a folder: a container's root file system is often read-only.
        self.folder = tempfile.mkdtemp(
            prefix="queuety-", dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else None
        )
        self._executor = executor
        self._reconciler = reconciler
        self._on_lost = on_lost
        self._database = executor.engine.database
        self._lease_seconds = executor.engine.settings.lease_seconds
        self._renewed_at: dict[Status, float] = {}

    def check(self) -> None:
        executing = []
        for path in Path(self.folder).glob("*"):
            state = _state_of(pid := int(path.name))
            if not (status := _read(path)):
                continue
            if state == "dead":
                path.unlink()
                # Apart, because it may wait for locks, and the other children must be watched meanwhile.
                threading.Thread(target=self._clear_up_after, args=[status], daemon=True).start()
            elif time.monotonic() > status.deadline + GRACE_SECONDS:
                log.warning(
                    "Workflow %d: killing process %d, which has outlived its timeout", status.workflow_id, pid
                )
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            elif state == "running" and status.workflow_id:
                executing.append(status)
        self._renew(executing)

    def _renew(self, executing: list[Status]) -> None:
        def renew(tx: Transaction) -> set[jobs.Key]:
            for status in due:
                if status.limit_name and now < status.deadline:
                    limits.renew(
                        tx, limits.Kind.RUNNING, status.limit_name, status.token, self._lease_seconds
                    )
            return jobs.renew(tx, [status[1:4] for status in due], self._lease_seconds)

        now = time.monotonic()
        # A job may have spent a part of its lease in its set, so its first renewal is at the next check.
        self._renewed_at = {status: self._renewed_at.get(status, math.inf) for status in executing}
        due = [status for status, at in self._renewed_at.items() if at < now - self._lease_seconds / 4]
        self._renewed_at |= {status: -math.inf for status, at in self._renewed_at.items() if at == math.inf}
        renewed = self._database.transact(renew, patience=0, renewal=True) if due else set()
        self._renewed_at |= {status: now for status in due if status[1:3] in renewed}

    def _clear_up_after(self, status: Status) -> None:
        died_at = time.monotonic()
        if status.workflow_id:
            self._on_lost(status)
        try:
            if died_at > status.deadline:
                self._executor.time_out(*status[1:4])
            # Its own session may still hold a job's lock for a moment.
            while not self._reconciler.free_leases(dead_owner=status.lease_owner):
                if time.monotonic() > died_at + self._lease_seconds:
                    return
                time.sleep(0.1)
            if status.limit_name:
                admission.leave(self._database, status.limit_name, status.token)
        except Exception as error:
            log.warning("A dead process's jobs are left to their leases: %s", error)


def _read(path: Path) -> Status | None:
    """None while the child is writing it: two readings that agree are not torn."""
    content = path.read_bytes()
    return Status(*_LAYOUT.unpack(content)) if content and content == path.read_bytes() else None


def _state_of(pid: int) -> str:
    try:  # WNOWAIT leaves the reaping to the pool.
        change = os.waitid(os.P_PID, pid, os.WEXITED | os.WSTOPPED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return "dead"
    return "running" if change is None else "stopped" if change.si_code == os.CLD_STOPPED else "dead"
