"""The pytest plugin, which gives the fixture `queuety_test`."""

from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any

import msgspec
import pytest

from .broker.runtime import Runtime
from .client import Queuety
from .definition import checks
from .definition.checks import Duration
from .errors import InvalidArgument, ResultTimeout
from .queries.status import status
from .store.db.sql import micros
from .store.tables import due_jobs


class _TestRuntime(Runtime):
    """The real engine, with no broker, no backoff and no caller's transaction."""

    def __init__(self, queuety: Queuety, url: str) -> None:
        settings = msgspec.structs.replace(
            queuety._read_settings(), database_url=url, table_prefix="queuety_"
        )
        super().__init__(queuety.app, settings)
        self.engine.joins_callers = False
        self.executor.skips_backoff = True

    def help_along(self, workflow_id: int) -> bool:
        if self.run_until_idle():
            return True
        workflow = self.engine.database.read(lambda tx: status(self.engine, tx, workflow_id))
        awaited = " ".join(filter(None, [workflow.wait_type, ", ".join(workflow.waiting_for)]))
        until = workflow.wait_details.get("until")
        raise ResultTimeout(
            f"Workflow {workflow_id} cannot go on by itself. It is {workflow.status} at step "
            f"{workflow.current_step_name!r}{f', waiting for: {awaited}' if awaited else ''}"
            f"{f', until {until:%Y-%m-%d %H:%M:%S} UTC' if until else ''}. "
            "Send what it waits for, or call queuety_test.advance()."
        )

    def send_hints(self, hints: Any) -> None:
        return


class Sandbox:
    """Stands in for the database and the workers of every `Queuety`, for the length of one test."""

    def __init__(self, folder: Path) -> None:
        self._url = f"sqlite:///{folder / 'workflows.db'}"
        self._runtimes: dict[Queuety, _TestRuntime] = {}
        self._offset = 0

    def run_until_idle(self) -> int:
        """Run every job that is due, and return how many ran."""
        return sum(runtime.run_until_idle() for runtime in list(self._runtimes.values()))

    def advance(
        self, seconds: Duration = 0, *, minutes: float = 0, hours: float = 0, days: float = 0
    ) -> None:
        """Move the clock forward, stopping at each timer to run what falls due."""
        length = checks.seconds(seconds, "seconds", error=InvalidArgument)
        length += timedelta(minutes=minutes, hours=hours, days=days).total_seconds()
        end = self._offset + micros(checks.seconds(length, "The time to advance", error=InvalidArgument))
        self.run_until_idle()
        while self._offset < end:
            self._offset = min(self._offset + self._until_next_timer(), end)
            for runtime in self._runtimes.values():
                runtime.engine.database.dialect.offset = self._offset
            self.run_until_idle()

    def __getattr__(self, name: str) -> Any:
        """The calls of the `Queuety` under test: `result`, `approve_workflow` and so on."""
        return getattr(next(iter(self._runtimes), None) or Queuety(), name)

    def _until_next_timer(self) -> int:
        for runtime in self._runtimes.values():
            now, found = runtime.engine.database.read(lambda tx: (tx.now, due_jobs.lanes(tx)))
            return min(
                (max(lane.first_due - now, 1) for lane in found if lane.phase == "timed"), default=2**62
            )
        return 2**62

    def _runtime_of(self, queuety: Queuety) -> Runtime:
        if queuety not in self._runtimes:
            self._runtimes[queuety] = _TestRuntime(queuety, self._url)
            self._runtimes[queuety].engine.database.dialect.offset = self._offset
        return self._runtimes[queuety]


@pytest.fixture
def queuety_test(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Sandbox]:
    """Points your own `Queuety` at a throwaway database, and runs its workflows in this process."""
    sandbox = Sandbox(tmp_path_factory.mktemp("queuety"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Queuety, "_runtime", property(sandbox._runtime_of))
        yield sandbox
    for runtime in sandbox._runtimes.values():
        runtime.close()
