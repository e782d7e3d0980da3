"""One execution of a Celery task as a step: its arguments, its own retries and limits, and its result."""

import uuid
from collections.abc import Callable
from contextlib import nullcontext
from datetime import UTC, datetime
from typing import Any, NoReturn

from celery.exceptions import Ignore, Reject, Retry, SoftTimeLimitExceeded
from celery.utils.time import maybe_make_aware

from ...errors import RetryLater, StepError
from ...worker.attempt import Attempt
from ...worker.handlers import raised
from ...worker.handlers.call import OwnRetry, alarm
from ...worker.handlers.context import StepContext
from ..facts import WorkerFacts
from ..traced_call import TracedCall, intercept
from . import canvas, groups, serializing, values
from .adapter import TaskHandler
from .values import Bound

_REQUEUE_SECONDS = 1


class TaskCall(TracedCall):
    def __init__(self, attempt: Attempt, handler: TaskHandler, facts: WorkerFacts) -> None:
        self.attempt = attempt
        self.task, self._ref = task, ref = handler.task, handler.ref
        self._running = running = attempt.running
        self._step = StepContext(running)
        self._retry: Retry | None = None
        self.id = str(uuid.uuid5(uuid.NAMESPACE_OID, self._step.key))
        texts = ref.bound or "{}", *(attempt.claim.arguments or ())
        fixed, state, *given = (attempt.revive(serializing.text_for(task, text)) for text in texts)
        bound = Bound(**fixed)
        if ref.calling == "by_name":
            args, kwargs = values.arguments(task, ref, bound, state, given)
        else:
            args, kwargs = canvas.arguments(task, ref, bound, state, running)
        self.args = tuple(serializing.delivered(task, each) for each in args)
        self.kwargs = {name: serializing.delivered(task, each) for name, each in kwargs.items()}
        soft = bound.soft_time_limit or task.soft_time_limit or facts.soft_time_limit
        self._limits = running.options.timeout, soft or task.app.conf.task_soft_time_limit
        self.request = {"retries": running.job.retries, "timelimit": self._limits}
        intercept(task, "retry", "update_state", "replace")

    def invoke(self, own: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        hard, soft = self._limits
        limit = alarm(soft, SoftTimeLimitExceeded) if soft and (not hard or soft < hard) else nullcontext()
        try:
            with groups.unwrapping_instructions(), limit:
                self.task.before_start(self.id, args, kwargs)
                self.result = own(*args, **kwargs)
        except Ignore as ignore:
            output, self.instruction = values.ignored(self._ref, self._running), ignore
            return output
        except Reject as reject:
            self.instruction = reject
            if reject.requeue:
                raise RetryLater(_REQUEUE_SECONDS) from reject
            raise
        except Retry as retry:
            self._retry = retry
        if self._retry:  # Raised, or asked for with throw=False.
            raise self._granted(self._retry)
        return values.output(self.task, self._ref, self._running, self.result)

    def _granted(self, retry: Retry) -> BaseException:
        """What the task's wish to be retried comes to."""
        cause = retry.exc if isinstance(retry.exc, Exception) else retry
        capped = self._ref.options.max_attempts and self._running.last_attempt
        # autoretry_for=(Exception,) catches our own exceptions too.
        if capped or raised.permanent(cause) is not None or raised.only_postpones(cause):
            return cause
        self.instruction = retry
        return OwnRetry(cause, _seconds_until(retry.when))

    # Each of these stands in for the task's method of that name, which comes as `own`.

    def retry(
        self, own: Callable[..., Retry], args: Any = None, kwargs: Any = None, *more: Any, **options: Any
    ) -> Retry:
        request = self.task.request
        if (args is not None and tuple(args) != tuple(request.args)) or kwargs not in (None, request.kwargs):
            raise StepError(
                f"{self.task.name} called self.retry with other arguments, but a step's arguments come "
                "from the state. Return the new values, and go round with repeat_until."
            )
        self._retry = super().retry(own, args, kwargs, *more, **options)
        return self._retry

    def update_state(
        self,
        own: Callable[..., None],
        task_id: str | None = None,
        state: str | None = None,
        meta: Any = None,
        **options: Any,
    ) -> None:
        if task_id not in (None, self.id):
            own(task_id, state, meta, **options)
        elif isinstance(meta, dict):
            self._step.progress(**{str(key): _for_display(value) for key, value in meta.items()})
        else:
            self._step.progress(state=state, meta=_for_display(meta))

    def replace(self, own: Callable[..., Any], sig: Any) -> NoReturn:
        raise StepError(
            f"{self.task.name} called self.replace, which a step cannot do: the replacement would run "
            "outside the workflow. Make it a step of its own, or use for_each or run_workflow."
        )


def _for_display(meta: Any) -> Any:
    """No task receives progress as an argument, so it need not be exact."""
    return serializing.storable("json", meta)


def _seconds_until(when: float | datetime | None) -> float:
    if isinstance(when, datetime):
        return max(float((maybe_make_aware(when) - datetime.now(UTC)).total_seconds()), 0)
    return max(float(when or 0), 0)
