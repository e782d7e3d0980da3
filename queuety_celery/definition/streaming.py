"""The base class of streaming steps."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterator
from typing import Any


class StreamingStep(ABC):
    """A step whose output can be read, through `queuety.stream()`, while it is produced."""

    @abstractmethod
    def stream(self, state: dict[str, Any], existing_chunks: list[str]) -> Iterator[str] | AsyncIterator[str]:
        """Yield strings. Each is stored before the generator resumes.

        On a retry, go on from `existing_chunks`, or call `current_step().reset_stream()` and start over.
        """

    def on_complete(self, chunks: list[str], state: dict[str, Any]) -> Any:
        """The step's output, from all its chunks. It may be a coroutine."""
        return None
