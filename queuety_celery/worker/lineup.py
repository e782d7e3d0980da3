"""What is still to run of one message: its hints, and the jobs among them that are claimed ahead."""

import threading
import time
from collections import deque
from collections.abc import Sequence

from ..engine.core import Engine
from ..store.db.database import FOR_EVER
from ..store.db.transaction import Hint, Transaction
from ..store.tables import claiming, due_jobs
from ..store.tables.jobs import CALL
from .claims import Claim, Claims


class Lineup:
    def __init__(self, engine: Engine, claims: Claims, hints: Sequence[Hint]) -> None:
        self._engine = engine
        self._claims = claims
        self._hints = deque(hints)
        self._ahead: deque[Claim] = deque()
        self._finds_alike = True
        self._lock = threading.Lock()  # Between the runner and the watchdog.
        # Nothing waits for longer, so nobody needs to renew the leases of the jobs that are claimed ahead.
        patience = min(2 * engine.settings.burst_seconds, engine.settings.lease_seconds / 4)
        self._until = time.monotonic() + patience
        self._watchdog = threading.Timer(patience, self.disperse) if len(hints) > 1 else None
        if self._watchdog:  # For a handler that used to be quick, and now is not.
            self._watchdog.daemon = True
            self._watchdog.start()

    def next_hint(self) -> Hint | None:
        with self._lock:
            return self._hints.popleft() if self._hints else None

    def next_claim(self) -> Claim | None:
        with self._lock:
            # After a freeze they are somebody else's, and the watchdog may not have woken yet.
            return self._ahead.popleft() if self._ahead and time.monotonic() < self._until else None

    def claim_ahead(self, like: Claim, count: int) -> bool:
        """Claim, in one transaction, up to `count` jobs for the step that `like` was for. Were there any?"""
        with self._lock:
            place = CALL, like.job.visit
            wanted = [hint.workflow_id for hint in self._hints if (hint.slot, hint.visit) == place][:count]
            if len(wanted) < 2 or not self._finds_alike or time.monotonic() > self._until:
                return False
            self._ahead += self._claims.alike(like, wanted)
            self._finds_alike = len(self._ahead) > 1
            taken = {claim.job.hint()[:3] for claim in self._ahead}
            self._hints = deque(hint for hint in self._hints if hint[:3] not in taken)
            return bool(self._ahead)

    def disperse(self) -> None:
        """Send on the rest one by one, so that none waits behind what may be slow."""
        self._send_on(messages=None)

    def close(self) -> None:
        """Send on the rest in halves, so that a backlog spreads to the workers that are free."""
        if self._watchdog:
            self._watchdog.cancel()
        self._send_on(messages=2)

    def _send_on(self, messages: int | None) -> None:
        with self._lock:
            if not (self._ahead or self._hints):
                return
            hints = self._engine.database.transact(self._let_go, patience=FOR_EVER)
            self._ahead.clear()
            self._hints.clear()
            count = min(messages or len(hints), len(hints))
            for first in range(count):
                self._engine.database.send_hints(hints[first::count])

    def _let_go(self, tx: Transaction) -> list[Hint]:
        for claim in self._ahead:
            claiming.unclaim(tx, claim.job)
        hints = [*(claim.job.hint() for claim in self._ahead), *self._hints]
        # Marked afresh, or the reconciler would take them for lost at the back of the queue.
        return [hint._replace(together=True) for hint in due_jobs.mark_hinted(tx, hints, resent=False)]
