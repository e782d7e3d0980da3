"""Running an attempt as a Celery task of its own, with its workflow's headers and its own events."""

from contextlib import suppress
from functools import partial
from typing import Any

from celery import Celery

from .. import codec
from ..engine.outcomes import Raised, Returned
from ..errors import Failure, QueuetyError, UnstorableValue
from ..store.tables.jobs import Job
from ..worker.attempt import Attempt
from ..worker.handlers.running import CURRENT
from ..worker.sets import Claim
from . import exceptions
from .events import Events, attempt_id
from .facts import WorkerFacts
from .hints import RUN
from .tasks.adapter import TaskHandler
from .tasks.request import TaskCall
from .traced_call import StepCall, TracedCall
from .traced_task import tracer_for


class Tracer:
    def __init__(self, app: Celery, events: Events) -> None:
        self._app = app
        self._events = events
        self._queue_names: dict[str, Any] = {}

    def trace(self, attempt: Attempt, facts: WorkerFacts) -> None:
        claim, target = attempt.claim, attempt.running.handler.target
        CURRENT.set(attempt.running)
        headers: dict[str, Any] = {}
        try:
            if text := claim.headers:
                headers = attempt.revive(
                    codec.flattened_text(text) if isinstance(target, TaskHandler) else text
                )
            if isinstance(target, TaskHandler):
                call: TracedCall = TaskCall(attempt, target, facts)
            else:
                call = StepCall(self._app, claim.job, attempt, attempt.call_handler)
        except Exception as error:  # Its headers or its arguments cannot be had, so the handler must not run.
            call = StepCall(self._app, claim.job, attempt, partial(_raise, error))
        shown = facts.sends_events and call.task.send_events
        if shown:
            self._show_start(call, claim.job, facts)
        outside = self._run(call, claim.job.queue, headers, facts)
        if attempt.event is None:  # The tracer failed before it came to the call.
            attempt.failed(outside or QueuetyError("Celery's tracer did not run the step."))
        if shown:
            self._show_end(claim.job, attempt.event, facts)

    def report(self, claim: Claim, failure: Failure, facts: WorkerFacts) -> None:
        call = StepCall(self._app, claim.job, None, partial(_raise, exceptions.rebuild(failure)))
        if facts.sends_events:
            self._show_start(call, claim.job, facts)
        headers = {}
        with suppress(UnstorableValue):  # That may be the very failure to report.
            headers = codec.revive(claim.headers or "{}")
        self._run(call, claim.job.queue, headers, facts)
        if facts.sends_events:
            self._show_end(claim.job, Raised(claim.job, failure), facts)

    def _run(
        self, call: TracedCall, queue: str, headers: dict[str, Any], facts: WorkerFacts
    ) -> BaseException | None:
        """Returns the error that the tracer has seen."""
        if queue not in self._queue_names:
            route = self._app.amqp.router.route({}, RUN) if not queue else {}
            self._queue_names[queue] = queue or getattr(route.get("queue"), "name", route.get("routing_key"))
        delivery = {
            "exchange": "",
            "routing_key": self._queue_names[queue],
            "priority": 0,
            "redelivered": False,
        }
        request = {
            "headers": dict(headers),  # As on Celery, a header of this name takes the place of them all.
            **headers,
            **call.request,
            "id": call.id,
            "root_id": call.id,
            "correlation_id": call.id,
            "task": call.task.name,
            "hostname": facts.hostname,
            "is_eager": not facts.pid,
            "ignore_result": True,
            "delivery_info": delivery,
            "queuety": call,
        }
        try:
            info = tracer_for(call.task)(call.id, call.args, call.kwargs, request).info
        except Exception as error:  # A hook's Reject or MemoryError. The attempt's outcome stands.
            return error
        return info.retval if info else None

    def _show_start(self, call: TracedCall, job: Job, facts: WorkerFacts) -> None:
        about = facts.hostname, attempt_id(job.workflow_id, job.slot, job.token)
        ids = f"(workflow_id={job.workflow_id}, step={job.label!r}, index={job.index}, task_id={call.id!r})"
        retries = max(job.attempts - 1, 0)
        self._events.add("received", *about, name=call.task.name, args=ids, kwargs="{}", retries=retries)
        self._events.add("started", *about)
        if not job.shared:  # It may take long, and may hold the GIL meanwhile.
            self._events.flush()

    def _show_end(self, job: Job, event: object, facts: WorkerFacts) -> None:
        about = facts.hostname, attempt_id(job.workflow_id, job.slot, job.token)
        if isinstance(event, Returned):
            self._events.add("succeeded", *about, result="None", runtime=event.seconds)
        elif isinstance(event, Raised):
            failure, kind = event.failure, "failed" if event.retry_in is None else "retried"
            exception = f"{failure.type}({failure.message!r})"
            self._events.add(kind, *about, exception=exception, traceback=failure.traceback or str(failure))
        else:
            self._events.add("retried", *about, exception="Postponed", traceback=None)


def _raise(error: Exception) -> None:
    raise error
