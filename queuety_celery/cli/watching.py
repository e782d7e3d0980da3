"""Following a workflow until it ends."""

import time
from collections.abc import Iterator
from datetime import datetime, timedelta

from rich.console import Group
from rich.live import Live

from ..errors import DatabaseUnavailable
from .application import Application
from .exits import Exit
from .output import complain, line, out, print_json, say
from .status_view import Sighting, draw, place

_PERIOD = 0.5
_OUTCOMES = {"completed": Exit.OK, "failed": Exit.FAILED, "cancelled": Exit.CANCELLED}


def follow(application: Application, workflow_id: str, timeout: timedelta | None, as_json: bool) -> Exit:
    seen = Sighting.of(application.queuety, workflow_id)
    looks = _looks(application, seen, timeout)
    if out.is_terminal and not as_json:
        with Live(console=out, auto_refresh=False, transient=True) as live:
            for seen in looks:
                live.update(Group(*draw(seen, application, room=out.height - 2)), refresh=True)
    else:
        said = None
        for seen in looks:
            if (now := place(seen.workflow)) != said:
                said = now
                if as_json:
                    print_json(seen.workflow, indent=None)
                else:
                    say(line(f"{datetime.now():%H:%M:%S} {said}"))
    if not as_json:
        say(*draw(seen, application))
    if not seen.workflow.settled:
        complain(f"Workflow {workflow_id} did not finish in time. It goes on regardless.")
        return Exit.TIMED_OUT
    return _OUTCOMES[seen.workflow.status]


def _looks(application: Application, seen: Sighting, timeout: timedelta | None) -> Iterator[Sighting]:
    began, away = time.monotonic(), False
    yield seen
    while not seen.workflow.settled and (
        timeout is None or time.monotonic() - began < timeout.total_seconds()
    ):
        time.sleep(_PERIOD)
        try:
            seen, away = Sighting.of(application.queuety, str(seen.workflow.workflow_id)), False
        except DatabaseUnavailable as error:  # The workflow outlasts a failover, and so does its watcher.
            if not away:
                complain(f"{error} Still watching.")
            away = True
        else:
            yield seen
