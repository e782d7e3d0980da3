"""Sharing messages among the first hints of workflows that one process dispatches in a rush.

Celery's cost per message would otherwise be most of what a short workflow costs.
"""

import threading
import time
from collections.abc import Callable, Sequence

from ..store.db.transaction import Hint

BACKLOG = 16  # So many jobs, from one commit or one rush, are a backlog from the start.
_RUSH_GAP_SECONDS = 0.004
_HOLD_SECONDS = 0.02


class Gatherer:
    def __init__(self, send: Callable[[Sequence[Hint]], None]) -> None:
        self._send = send
        self._lock = threading.Lock()
        self._held: list[Hint] = []
        self._last_at = 0.0
        self._in_a_row = 0

    def holds(self, hint: Hint) -> bool:
        """Whether this hint is going to be sent in a moment, with others."""
        with self._lock:
            now = time.monotonic()
            rushed = self._held or now - self._last_at < _RUSH_GAP_SECONDS
            self._in_a_row, self._last_at = self._in_a_row + 1 if rushed else 0, now
            if self._in_a_row < BACKLOG:
                return False
            if not self._held:
                timer = threading.Timer(_HOLD_SECONDS, self.flush)
                timer.daemon = False  # So that a process which exits now sends them first.
                timer.start()
            self._held.append(hint._replace(together=True))
            return True

    def flush(self) -> None:
        with self._lock:
            held, self._held = self._held, []
        self._send(held)
