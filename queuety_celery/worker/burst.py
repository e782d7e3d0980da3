"""Going straight on to the next job, when a backlog shows that one more hint would only queue."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from ..definition.model import HandlerRef
from ..definition.options import Options


@dataclass(slots=True)
class Burst:
    until: float
    quick_handlers: set[str]
    stopping: Callable[[], bool]
    queue: str = ""
    token: int | None = None

    @property
    def open(self) -> bool:
        return time.monotonic() < self.until and not self.stopping()

    def suits(self, ref: HandlerRef, options: Options) -> bool:
        plain = not options.timeout and not options.limited
        return plain and ref.name in self.quick_handlers and (options.queue or "") == self.queue

    def token_for(self, ref: HandlerRef, options: Options) -> int | None:
        return self.token if self.suits(ref, options) and self.open else None
