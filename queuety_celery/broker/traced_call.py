"""What happens inside the traced call: the attempt is made, and its outcome put in Celery's terms."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

from celery import Celery, Task
from celery.exceptions import Ignore, Retry, TaskPredicate

from ..engine.outcomes import HandedBack, Raised
from ..errors import StepError
from ..store.tables.jobs import Job
from ..worker.attempt import Attempt
from . import exceptions
from .events import attempt_id


class TracedCall(ABC):
    attempt: Attempt | None  # None for the report of a failure.
    task: Task
    id: str
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any]
    request: dict[str, Any]  # What its request has beyond the usual.
    result: Any = None  # For Celery's log and signals.
    instruction: Exception | None = None  # The task's own Ignore, Reject or Retry.

    @abstractmethod
    def invoke(self, own: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Call the task as `own`, and return the step's output."""

    def inside(self, own: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not (attempt := self.attempt):
            return self.invoke(own, args, kwargs)
        if (error := attempt.guard(partial(self.invoke, own, args, kwargs))) is None:
            if self.instruction:
                raise self.instruction
            return self.result
        event = attempt.event
        if isinstance(event, HandedBack):
            raise self.instruction or Retry(exc=error, when=event.delay) from error
        assert isinstance(event, Raised)
        if event.retry_in is not None:
            raise self.instruction or Retry(exc=error, when=event.retry_in) from error
        if attempt.committed or error is self.instruction:  # A job of its own reports this failure.
            raise self.instruction or Ignore()
        event.reported = True
        if isinstance(error, Exception) and not isinstance(error, TaskPredicate):
            raise error
        raise exceptions.rebuild(event.failure) from error

    def retry(self, own: Callable[..., Retry], *args: Any, **options: Any) -> Retry:
        """In place of `task.retry`, which publishes a message unless the request is eager."""
        request = self.task.request
        was_eager, request.is_eager = request.is_eager, True
        try:
            return own(*args, **options)
        finally:
            request.is_eager = was_eager


class StepCall(TracedCall):
    """A `@step`. Its arguments are ids and its result is None, since both reach logs and error trackers."""

    def __init__(self, app: Celery, job: Job, attempt: Attempt | None, handler: Callable[[], Any]) -> None:
        self.attempt = attempt
        self.task = _stand_in(app, job.label)
        self.id = attempt_id(job.workflow_id, job.slot, job.token)
        self.kwargs = {"workflow_id": job.workflow_id} | ({"index": job.slot} if job.slot >= 0 else {})
        self.request = {"retries": max(job.attempts - 1, 0)}
        self._handler = handler
        self._outcome: tuple[Any, BaseException | None] | None = None

    def invoke(self, own: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.task.before_start(self.id, args, kwargs)
        own(*args, **kwargs)
        if self._outcome is None:
            raise StepError(f"The app's task class did not run {self.task.name}: its __call__ must call run.")
        value, error = self._outcome
        if error is not None:  # The base class has swallowed it, but the step has not succeeded.
            raise error
        return value

    def body(self) -> None:
        try:
            self._outcome = self._handler(), None
        except BaseException as error:
            self._outcome = None, error
            raise


@lru_cache(maxsize=1024)
def _stand_in(app: Celery, name: str) -> Task:
    """A task on the app's base class. It is not registered, so no message can name it."""

    def run(self: Task, *_: Any, **__: Any) -> None:
        self.request.queuety.body()

    task = type("Step", (app.Task,), {"name": name, "run": run, "typing": False, "__module__": __name__})()
    task.bind(app)
    intercept(task, "retry")
    return task


def intercept(task: Task, *names: str) -> None:
    """Divert these methods to the `TracedCall` while the task runs as a step, and only then."""
    for name in names:
        if getattr(own := getattr(task, name), "func", None) is not _divert:
            setattr(task, name, partial(_divert, task, name, own))


def _divert(task: Task, name: str, own: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    call = getattr(task.request, "queuety", None)
    return getattr(call, name)(own, *args, **kwargs) if call else own(*args, **kwargs)
