"""What only a worker's main process knows. It sends this to the pool with each of our messages."""

from typing import Any, NamedTuple


class WorkerFacts(NamedTuple):
    hostname: str
    pid: int = 0  # Of the main process. 0 outside a worker.
    sends_events: bool = False  # Flower switches this on at run time.
    time_limit: float | None = None  # These two may come from the command line.
    soft_time_limit: float | None = None
    task_limits: dict[str, tuple[Any, ...]] | None = None  # Of the tasks that remote control has changed.
    status_folder: str | None = None  # Where a prefork child shows its parent what it is executing.
