"""One execution of a Celery task inside an attempt, with the request, hooks and signals that it expects."""

import logging
import time
import traceback
import uuid
from collections.abc import Callable
from contextlib import nullcontext
from datetime import UTC, datetime
from functools import partial
from typing import Any, NoReturn

from billiard.einfo import ExceptionInfo
from celery import Task, signals, states
from celery._state import _task_stack
from celery.app.task import Context
from celery.exceptions import Ignore, Reject, Retry, SoftTimeLimitExceeded
from celery.utils.nodenames import gethostname
from celery.utils.time import maybe_make_aware

from ...definition.model import HandlerRef
from ...errors import PermanentError, RetryLater, StepError
from ...worker.handlers.call import OwnRetry, alarm
from ...worker.handlers.context import StepContext
from ...worker.handlers.running import Running

log = logging.getLogger("queuety_celery")

_REQUEUE_SECONDS = 1


class TaskRequest:
    def __init__(
        self, task: Task, ref: HandlerRef, running: Running, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self._task = task
        self._running = running
        self._step = StepContext(running)
        self._args = args
        self._kwargs = kwargs
        self._id = str(uuid.uuid5(uuid.NAMESPACE_OID, self._step.key))
        self._may_retry = not (ref.options.max_attempts and running.last_attempt)
        self._retry: Retry | None = None
        self._state: str | None = None
        self._result: Any = None

    def run(self, soft_limit: float | None) -> Any:
        task = self._task
        soft_limit = soft_limit or task.soft_time_limit or task.app.conf.task_soft_time_limit
        about = {"task_id": self._id, "task": task, "args": self._args, "kwargs": self._kwargs}
        _intercept(task)
        outer = _task_stack.top
        _task_stack.push(task)
        task.request_stack.push(self._context(outer, soft_limit))
        try:
            signals.task_prerun.send(sender=task, **about)
            task.app.loader.on_task_init(self._id, task)
            return self._trace(soft_limit)
        finally:
            try:
                signals.task_postrun.send(sender=task, **about, retval=self._result, state=self._state)
            finally:
                task.pop_request()
                _task_stack.pop()

    def _context(self, outer: Task | None, soft_limit: float | None) -> Context:
        carrier = outer.request if outer else Context()
        return Context(
            id=self._id,
            task=self._task.name,
            args=self._args,
            kwargs=self._kwargs,
            retries=self._running.job.retries,
            called_directly=False,
            is_eager=True,  # So that retry() raises, and publishes nothing.
            hostname=carrier.hostname or gethostname(),
            parent_id=carrier.id,
            root_id=carrier.root_id or self._id,
            delivery_info=dict(carrier.delivery_info or {}),
            timelimit=(self._running.options.timeout, soft_limit),
            headers={},
            queuety=self,
        )

    def _trace(self, soft_limit: float | None) -> Any:
        task, began, hard_limit = self._task, time.monotonic(), self._running.options.timeout
        soft = soft_limit and (not hard_limit or soft_limit < hard_limit)
        try:
            with alarm(soft_limit, SoftTimeLimitExceeded) if soft_limit and soft else nullcontext():
                task.before_start(self._id, self._args, self._kwargs)
                value = task(*self._args, **self._kwargs)
            if self._retry:  # With throw=False.
                raise self._retry
        except Exception as error:
            self._raised(error)
        self._state, self._result = states.SUCCESS, value
        self._hook(task.on_success, value)
        signals.task_success.send(sender=task, result=value, runtime=time.monotonic() - began)
        self._after_return()
        return value

    def _raised(self, error: Exception) -> NoReturn:
        self._result = error
        if isinstance(error, Ignore | Reject):
            self._state = states.IGNORED if isinstance(error, Ignore) else states.REJECTED
            raise RetryLater(_REQUEUE_SECONDS) if getattr(error, "requeue", False) else error
        if isinstance(error, Retry):
            cause = error.exc if isinstance(error.exc, Exception) else error
            # autoretry_for=(Exception,) catches our own two as well.
            if self._may_retry and not isinstance(cause, PermanentError | RetryLater):
                self._retried(error)
                raise OwnRetry(cause, _seconds_until(error.when))
            error = cause
        if isinstance(error, RetryLater) or self._running.will_retry(error):
            self._retried(Retry(exc=error))
        else:
            self._failed(error)
        raise error

    def _retried(self, retry: Retry) -> None:
        task, info = self._task, ExceptionInfo()
        self._state, self._result = states.RETRY, retry
        self._hook(task.on_retry, retry.exc, info)
        signals.task_retry.send(sender=task, request=task.request, reason=retry, einfo=info)

    def _failed(self, error: Exception) -> None:
        task, info = self._task, ExceptionInfo()
        self._state, self._result = states.FAILURE, error
        self._hook(task.on_failure, error, info)
        signals.task_failure.send(
            sender=task,
            task_id=self._id,
            exception=error,
            args=self._args,
            kwargs=self._kwargs,
            traceback=error.__traceback__,
            einfo=info,
        )
        self._after_return()

    def _after_return(self) -> None:
        self._hook(partial(self._task.after_return, self._state), self._result, None)

    def _hook(self, hook: Callable[..., Any], outcome: Any, *info: Any) -> None:
        try:
            hook(outcome, self._id, self._args, self._kwargs, *info)
        except Exception:  # As in Celery, the outcome stands.
            log.error("A hook of %s[%s] failed: %r", self._task.name, self._id, traceback.format_exc())

    # Each of these stands in for the task's method of that name, which comes as `own`.

    def retry(
        self, own: Callable[..., Retry], args: Any = None, kwargs: Any = None, *more: Any, **options: Any
    ) -> Retry:
        request = self._task.request
        if (args is not None and tuple(args) != tuple(request.args)) or kwargs not in (None, request.kwargs):
            raise StepError(
                f"{self._task.name} called self.retry with other arguments, but a step's arguments come "
                "from the state. Return the new values, and go round with repeat_until."
            )
        self._retry = own(args, kwargs, *more, **options)
        return self._retry

    def update_state(
        self,
        own: Callable[..., None],
        task_id: str | None = None,
        state: str | None = None,
        meta: Any = None,
        **options: Any,
    ) -> None:
        if task_id not in (None, self._id):
            own(task_id, state, meta, **options)
        elif isinstance(meta, dict):
            self._step.progress(**{str(key): value for key, value in meta.items()})
        else:
            self._step.progress(state=state, meta=meta)

    def replace(self, own: Callable[..., Any], sig: Any) -> NoReturn:
        raise StepError(
            f"{self._task.name} called self.replace, which a step cannot do: the replacement would run "
            "outside the workflow. Make it a step of its own, or use for_each or run_workflow."
        )


def _intercept(task: Task) -> None:
    """Divert three methods while the task runs as a step. At any other time they are as they were."""
    for name in ("retry", "update_state", "replace"):
        if getattr(own := getattr(task, name), "func", None) is not _divert:
            setattr(task, name, partial(_divert, task, name, own))


def _divert(task: Task, name: str, own: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    request = getattr(task.request, "queuety", None)
    return getattr(request, name)(own, *args, **kwargs) if request else own(*args, **kwargs)


def _seconds_until(when: float | datetime | None) -> float:
    if isinstance(when, datetime):
        return max(float((maybe_make_aware(when) - datetime.now(UTC)).total_seconds()), 0)
    return max(float(when or 0), 0)
