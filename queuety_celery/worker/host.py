"""What the executor needs of the process around it."""

import contextvars
import sys

from ..errors import Failure
from .attempt import Attempt
from .handlers.running import CURRENT
from .sets import Claim


class Host:
    """A plain process. `broker` has the one for a Celery app."""

    def stopping(self) -> bool:
        return False

    def room(self) -> int:
        """How many more attempts this process may make."""
        return sys.maxsize

    def interrupted(self, error: BaseException) -> bool:
        """Whether `error` is aimed at the process, as opposed to being the handler's own failure."""
        return isinstance(error, KeyboardInterrupt)

    def run(self, attempt: Attempt) -> None:
        """Make the attempt, in a context of its own."""
        context = contextvars.copy_context()
        context.run(CURRENT.set, attempt.running)
        context.run(attempt.guard, attempt.call_handler)

    def report(self, claim: Claim, failure: Failure) -> None:
        """Make known a final failure that no handler raised, such as a deadline or a lost worker."""
