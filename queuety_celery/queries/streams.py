"""Following a streaming step from any process."""

import time
from collections.abc import Callable, Iterator

from ..definition.model import Step
from ..engine.core import Engine
from ..engine.snapshot import Snapshot
from ..store.db.transaction import Transaction
from ..store.tables import chunks, jobs
from ..store.tables.chunks import Chunk, Stream
from ..store.tables.workflows import WorkflowStatus
from .results import poll_interval, raise_if_unsuccessful
from .status import status

_SLOWEST_POLL = 0.05


class Reader:
    def __init__(
        self,
        engine: Engine,
        workflow_id: int,
        step: str | None,
        after: int,
        help_along: Callable[[int], bool],
    ) -> None:
        self._help_along = help_along
        self._engine = engine
        self._workflow_id = workflow_id
        self._step = step
        self._after = after
        self._from_step_seq: int | None = None
        self._expected = False
        self._stream: Stream | None = None
        self._last_chunk_at = time.monotonic()

    def follow(self) -> Iterator[Chunk]:
        while (found := self.poll()) is not None:
            yield from found
            if not found:
                time.sleep(self.interval)

    @property
    def interval(self) -> float:
        return min(max(poll_interval(time.monotonic() - self._last_chunk_at), 0.01), _SLOWEST_POLL)

    def poll(self) -> list[Chunk] | None:
        """The chunks that are new, or None once the stream has ended."""
        if found := self._engine.database.read(self._look):
            self._after, self._last_chunk_at = found[-1].seq, time.monotonic()
        elif found is not None:
            self._help_along(self._workflow_id)
        return found

    def _look(self, tx: Transaction) -> list[Chunk] | None:
        # The workflow first: if its step had ended by then, the chunks read afterwards are all there are.
        snapshot = Snapshot.load(self._engine, tx, self._workflow_id)
        workflow = snapshot.workflow
        coming = self._stream is None and self._choose(tx, snapshot)
        if self._stream and (found := chunks.page(tx, self._stream, self._after)):
            return found
        over = workflow.step_seq > self._stream.step_seq if self._stream else not coming
        if over:
            return None
        if workflow.outcome in (WorkflowStatus.FAILED, WorkflowStatus.CANCELLED):
            raise_if_unsuccessful(status(self._engine, tx, workflow.id))
        return []

    def _choose(self, tx: Transaction, snapshot: Snapshot) -> bool:
        """Settle on a stream if that is possible yet. Returns whether one may still be coming."""
        workflow, steps = snapshot.workflow, snapshot.definition.steps
        position = None if self._step is None else snapshot.position_of(self._step)
        if self._from_step_seq is None:
            self._from_step_seq = workflow.step_seq
            if self._after and (resumed := chunks.stream_of(tx, workflow.id, position, self._after)):
                self._stream = resumed
                return False
        if stream := chunks.first_stream(tx, workflow.id, position, self._from_step_seq):
            self._stream = stream
            return False
        if position is None:  # For each step to come, whether it streams; None where that is not known.
            ahead = [self._streams(step) for step in steps[workflow.position :]]
        else:
            ahead = [True] if position >= workflow.position else []
        if any(ahead):
            self._expected = True
            return True
        halted = workflow.paused or workflow.outcome
        if workflow.waiting and not halted and self._about_to_move(tx, snapshot):
            return True
        last = None if self._expected else chunks.last_stream(tx, workflow.id, position)
        # A handler that this process does not know might stream. That is worth waiting for while it runs.
        if None in ahead and not (last and (workflow.waiting or halted)):
            return True
        self._stream = last
        return False

    def _about_to_move(self, tx: Transaction, snapshot: Snapshot) -> bool:
        """An answer that no worker has acted on yet may send the workflow back for another pass."""
        if jobs.has_wake(tx, self._workflow_id):
            return True
        return Snapshot.load(self._engine, tx, self._workflow_id).revision != snapshot.revision

    def _streams(self, step: Step) -> bool | None:
        if not (ref := step.opening_call):
            return False
        handler = self._engine.find_handler(ref)
        return handler.streams if handler else None


def tail(engine: Engine, tx: Transaction, workflow_id: int, count: int) -> list[Chunk]:
    Snapshot.load(engine, tx, workflow_id, strict=False)  # An unknown id is an error, not an empty stream.
    return chunks.tail(tx, workflow_id, count)
