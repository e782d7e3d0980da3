"""`Queuety`: the one object that an application holds."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from celery import Celery

from .aio import AsyncCalls
from .broker.binding import bind
from .broker.entry_tasks import add_entry_tasks
from .broker.runtime import Runtime
from .builder import WorkflowBuilder
from .builder.canvas import compile_canvas
from .commands import fork, signal
from .commands.control import steer
from .commands.purge import Purge
from .commands.signal import Message
from .definition import checks
from .definition.checks import Duration
from .definition.model import APPROVED, INPUT, REJECTED, Definition
from .engine import control
from .engine.core import Engine
from .engine.snapshot import not_found
from .errors import ConfigurationError, DefinitionError, InvalidArgument
from .queries import outline, streams, timeline
from .queries.health import Health, health
from .queries.outline import Outline
from .queries.results import Awaiter
from .queries.status import WorkflowState, WorkflowSummary, summaries
from .queries.status import status as read_status
from .queries.streams import Reader
from .queries.timeline import TimelineEntry
from .settings import Settings, check_names, read_settings
from .store.tables import listing
from .store.tables.chunks import Chunk
from .store.tables.workflows import WorkflowStatus

T = TypeVar("T")
WorkflowId = int | str

# By the app's id. An app and its Queuety keep each other alive, so an entry lasts as long as they do.
_by_app: WeakValueDictionary[int, Queuety] = WeakValueDictionary()


class Queuety:
    """Durable workflows on a Celery app or, without one, in this process.

    It opens no connection until first use.
    """

    def __init__(self, app: Celery | None = None, **settings: Any) -> None:
        if isinstance(app, str):
            raise InvalidArgument(
                "The first argument is a Celery app. For a URL, use Queuety(database_url=...)."
            )
        check_names(settings)
        self.app = app
        self._keywords = settings
        self._parts: dict[str, Runtime] = {}
        self._registered: dict[str, WorkflowBuilder] = {}
        self.aio = AsyncCalls(self, self._awaiter, self._reader)
        if app is not None:
            bind(app, lambda: self._runtime, self._read_settings)
            add_entry_tasks(app, self.dispatch, self.signal)
            _by_app[id(app)] = self

    @staticmethod
    def of(app: Celery) -> Queuety:
        """The `Queuety` that was made for a Celery app."""
        if (queuety := _by_app.get(id(app))) is None:
            raise ConfigurationError(
                f"The Celery app {app.main!r} has no Queuety. "
                "Add `queuety = Queuety(app)` to the module that makes the app."
            )
        return queuety

    def workflow(self, name: str) -> WorkflowBuilder:
        """Begin a definition."""
        return WorkflowBuilder(lambda: self._engine, Definition(name=checks.name(name, "A workflow's name")))

    def from_canvas(self, canvas: object, name: str | None = None) -> WorkflowBuilder:
        """A Celery chain, group or chord as a builder. `state["result"]` ends as what `.get()` returns."""
        return WorkflowBuilder(lambda: self._engine, compile_canvas(canvas, name, self.app))

    def register(self, builder: WorkflowBuilder) -> WorkflowBuilder:
        """Make a definition known by its name, to `dispatch` and to the task `queuety.dispatch`."""
        if not isinstance(builder, WorkflowBuilder):
            raise DefinitionError(
                f"register takes a builder, from queuety.workflow(...), not {builder!r:.80}."
            )
        self._registered[builder.definition.name] = builder
        return builder

    def registered(self, name: str) -> WorkflowBuilder:
        if isinstance(name, WorkflowBuilder):
            raise DefinitionError(
                f"Give a registered name, not {name!r:.80}. A builder has its own dispatch()."
            )
        if name not in self._registered:
            raise DefinitionError(
                f"No workflow {name!r} is registered in this process, "
                f"only: {checks.listing(self._registered)}. "
                "Call queuety.register(builder) in a module that it imports."
            )
        return self._registered[name]

    def dispatch(
        self,
        name: str,
        payload: dict[str, Any] | None = None,
        *,
        idempotency_key: str | None = None,
        connection: Any = None,
    ) -> int:
        """Start a registered workflow."""
        return self.registered(name).dispatch(payload, idempotency_key=idempotency_key, connection=connection)

    def workflow_status(self, workflow_id: WorkflowId) -> WorkflowState:
        return self._read(read_status, _id(workflow_id))

    def list_workflows(
        self,
        *,
        status: WorkflowStatus | str | None = None,
        name: str | None = None,
        idempotency_key: str | None = None,
        parent: WorkflowId | None = None,
        limit: int = 50,
        before: WorkflowId | None = None,
    ) -> list[WorkflowSummary]:
        """Newest first. For the next page, pass the last id as `before`."""
        bad = InvalidArgument
        filters = {
            "status": None if status is None else checks.choice(status, WorkflowStatus, "status", error=bad),
            "name": None if name is None else checks.name(name, "name", error=bad),
            "key": None
            if idempotency_key is None
            else checks.name(idempotency_key, "idempotency_key", error=bad),
            "parent": None if parent is None else _id(parent),
            "before": None if before is None else _id(before),
            "limit": checks.count(limit, "limit", error=bad),
        }
        return self._engine.database.read(lambda tx: summaries(self._engine, tx, **filters))

    def result(self, workflow_id: WorkflowId, timeout: Duration | None = None) -> dict[str, Any]:
        """Wait for the final state. Raises `WorkflowFailed`, `WorkflowCancelled` or `TimeoutError`."""
        return self._awaiter(workflow_id, timeout).wait()

    def retry_workflow(self, workflow_id: WorkflowId) -> bool:
        """Go on from the failed step, with fresh attempts."""
        return steer(self._engine, _id(workflow_id), control.RETRY)

    def pause_workflow(self, workflow_id: WorkflowId) -> bool:
        """A running step may finish; nothing new starts."""
        return steer(self._engine, _id(workflow_id), control.PAUSE)

    def resume_workflow(self, workflow_id: WorkflowId) -> bool:
        return steer(self._engine, _id(workflow_id), control.RESUME)

    def cancel_workflow(self, workflow_id: WorkflowId, *, cascade: bool = False) -> bool:
        """Nothing new starts but the cleanup. `cascade` also cancels the workflows that it started."""
        return steer(self._engine, _id(workflow_id), control.CANCEL, cascade=cascade)

    def signal(
        self,
        workflow_id: WorkflowId,
        name: str,
        data: Any = None,
        *,
        question: str | None = None,
        idempotency_key: str | None = None,
        connection: Any = None,
    ) -> None:
        """Send a signal. It is kept until a wait consumes it, unless it is the answer to one question."""
        message = Message.of(self._engine, _id(workflow_id), name, data, idempotency_key, question)
        signal.signal(self._engine, message, connection)

    def approve_workflow(
        self,
        workflow_id: WorkflowId,
        data: Any = None,
        *,
        question: str | None = None,
        step: str | None = None,
        idempotency_key: str | None = None,
    ) -> None:
        """Answer the `question` that the status gave. Leave that out only where no other can be meant."""
        self._answer(APPROVED, workflow_id, data, question, step, idempotency_key)

    def reject_workflow(
        self,
        workflow_id: WorkflowId,
        data: Any = None,
        *,
        question: str | None = None,
        step: str | None = None,
        idempotency_key: str | None = None,
    ) -> None:
        self._answer(REJECTED, workflow_id, data, question, step, idempotency_key)

    def submit_workflow_input(
        self,
        workflow_id: WorkflowId,
        data: Any = None,
        *,
        question: str | None = None,
        step: str | None = None,
        idempotency_key: str | None = None,
    ) -> None:
        self._answer(INPUT, workflow_id, data, question, step, idempotency_key)

    def stream(self, workflow_id: WorkflowId, step: str | None = None, after: int = 0) -> Iterator[Chunk]:
        """The chunks of a streaming step, live and in order, from the one after the `seq` given."""
        return self._reader(workflow_id, step, after).follow()

    def workflow_timeline(
        self,
        workflow_id: WorkflowId,
        *,
        after: int | None = None,
        limit: int = 1_000,
        newest_first: bool = False,
    ) -> list[TimelineEntry]:
        """Every attempt, output, error, wait and signal. For the next page, pass the last id as `after`."""
        after = checks.count(after or 0, "after", least=0, error=InvalidArgument)
        limit = checks.count(limit, "limit", error=InvalidArgument)
        return self._read(timeline.timeline, _id(workflow_id), after, limit, newest_first)

    def workflow_state_at(self, workflow_id: WorkflowId, step: str | int) -> dict[str, Any]:
        """The state as a step, given by name or position, last left it."""
        return self._read(timeline.state_at, _id(workflow_id), step)

    def workflow_outline(self, workflow_id: WorkflowId) -> Outline:
        """The status, how each step stands, and the calls that are allowed now."""
        return self._read(outline.of_workflow, _id(workflow_id))

    def stream_tail(self, workflow_id: WorkflowId, count: int = 500) -> list[Chunk]:
        """The last chunks so far, at most 500, of the workflow's newest stream. It does not wait."""
        count = checks.count(count, "count", error=InvalidArgument)
        return self._read(streams.tail, _id(workflow_id), count)

    def fork_workflow(
        self, workflow_id: WorkflowId, at_step: str | int, *, state: dict[str, Any] | None = None
    ) -> int:
        """Start a new workflow after `at_step`, from the state that it left, with `state` merged in."""
        return fork.fork(self._engine, _id(workflow_id), at_step, state)

    def export_workflow(self, workflow_id: WorkflowId) -> dict[str, Any]:
        """The definition, state and history, ready for `json.dumps`."""
        return self._read(timeline.export, _id(workflow_id))

    def purge(self, older_than: Duration, *, progress: Callable[[int], object] | None = None) -> int:
        """Delete the workflows that finished longer ago than this, and return how many."""
        purged = 0
        for purged in Purge(
            self._engine.database, checks.seconds(older_than, "older_than", error=InvalidArgument)
        ):
            if progress:
                progress(purged)
        return purged

    def count_workflows(
        self, *, status: WorkflowStatus | str | None = None, name: str | None = None
    ) -> dict[WorkflowStatus, int]:
        """How many there are, by status."""
        statuses = (
            [checks.choice(status, WorkflowStatus, "status", error=InvalidArgument)]
            if status is not None
            else WorkflowStatus
        )
        name = None if name is None else checks.name(name, "name", error=InvalidArgument)
        return self._engine.database.read(lambda tx: listing.count(tx, statuses, name))

    def health(self) -> Health:
        """The backlog of each queue, the reconciler's last pass, and the database server's settings."""
        return self._read(health)

    def migrate(self, *, after_restore: bool = False) -> None:
        """Create the tables, or bring them up to this release. `after_restore` also skips the lost ids."""
        self._engine.database.migrate(after_restore=after_restore)

    def run_until_idle(self) -> int:
        """Run every due job in this process, and return how many ran."""
        return self._runtime.run_until_idle()

    @property
    def settings(self) -> Settings:
        return self._engine.settings

    def close(self) -> None:
        """Close this process's idle connections. The next call opens new ones."""
        if runtime := self._parts.get("runtime"):
            runtime.close()

    def _read(self, query: Callable[..., T], *arguments: Any) -> T:
        return self._engine.database.read(lambda tx: query(self._engine, tx, *arguments))

    def _awaiter(self, workflow_id: WorkflowId, timeout: Duration | None) -> Awaiter:
        seconds = None if timeout is None else checks.seconds(timeout, "timeout", error=InvalidArgument)
        return Awaiter(self._engine, _id(workflow_id), seconds, self._runtime.help_along)

    def _reader(self, workflow_id: WorkflowId, step: str | None, after: int) -> Reader:
        after = checks.count(after, "after", least=0, error=InvalidArgument)
        return Reader(self._engine, _id(workflow_id), step, after, self._runtime.help_along)

    def _answer(
        self,
        name: str,
        workflow_id: WorkflowId,
        data: Any,
        question: str | None,
        step: str | None,
        key: str | None,
    ) -> None:
        message = Message.of(self._engine, _id(workflow_id), name, data, key, question)
        signal.answer(self._engine, message, step)

    def _read_settings(self) -> Settings:
        return read_settings(self._keywords, {} if self.app is None else self.app.conf)

    @property
    def _runtime(self) -> Runtime:
        # setdefault picks one winner among racing threads, with no lock for a fork to inherit.
        return self._parts.get("runtime") or self._parts.setdefault(
            "runtime", Runtime(self.app, self._read_settings())
        )

    @property
    def _engine(self) -> Engine:
        return self._runtime.engine


def _id(value: object) -> int:
    if (workflow_id := checks.workflow_id(value)) is None:
        raise not_found(f"{value!r:.80}")
    return workflow_id
