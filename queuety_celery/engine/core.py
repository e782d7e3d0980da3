"""What every part of the engine is handed."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from ..definition.model import Definition, HandlerRef
from ..definition.options import Options, overlay
from ..definition.registry import Handler
from ..store.db.borrowed import Borrower
from ..store.db.database import Database
from ..store.tables.definitions import Definitions


@dataclass(slots=True)
class SeenBacklog:
    """What this process's dispatches know of one queue and priority."""

    present: bool = False
    looked_at: float = -math.inf
    hinted_at: float = -math.inf


class Engine:
    def __init__(
        self,
        database: Database,
        find_handler: Callable[[HandlerRef], Handler | None],
        capture_headers: Callable[[str], str | None],
    ) -> None:
        self.database = database
        self.settings = database.settings
        self.definitions = Definitions(database)
        self.borrower = Borrower(database)
        self.find_handler = find_handler
        self.capture_headers = capture_headers  # What the host app would add to a task sent from here.
        self.backlogs: defaultdict[tuple[str, int], SeenBacklog] = defaultdict(SeenBacklog)
        self.joins_callers = True  # False in a user's tests, where the two databases differ.

    def shares_transaction(self, connection: object) -> bool:
        return connection is not None and self.joins_callers and self.borrower.shares_transaction(connection)

    def options(self, ref: HandlerRef, definition: Definition) -> Options:
        """The builder call wins, then the decorator (if this process knows it), then the workflow."""
        if handler := self.find_handler(ref):
            return overlay(ref.options, handler.options, definition.defaults)
        return overlay(ref.options, definition.defaults)
