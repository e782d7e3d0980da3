"""`doctor`'s checks of the way that hints take: their route, the broker, and the workers at its end."""

import time
from collections.abc import Collection, Iterator
from typing import Any

from celery import Celery
from celery.exceptions import QueueNotFound

from ..broker.connections import SILENT_SECONDS, connect, new_connection
from ..broker.hints import RUN
from ..broker.publisher import Publisher, TaskMessage
from ..broker.routing import route
from ..errors import ConfigurationError
from .exits import explain
from .findings import Finding
from .output import plural

_PROBE_SECONDS = 2 * SILENT_SECONDS  # Enough to fail over from a silent broker.


def check_broker(app: Celery, queues: Collection[str], reply_timeout: float) -> Iterator[Finding]:
    try:
        connection = new_connection(app)
    except Exception as error:
        fix = (
            None if isinstance(error, ConfigurationError) else "Correct broker_url, or install its transport."
        )
        yield Finding("broker", "failed", explain(error), fix)
        return
    address = (
        ", ".join(app.connection_for_write(url).as_uri() for url in connection.alt) or connection.as_uri()
    )
    routes: dict[str, str | None] = {}
    for queue in sorted(queues):
        try:
            target = route(app, RUN, queue).queue
            routes[queue] = target.name if target else None
        except Exception as error:
            yield _unroutable(queue, error)
    if not routes:
        return
    # A health check runs often, so a probe goes behind other messages only once it is known to be consumed.
    publisher, began = Publisher(app, "A probe was not sent"), time.monotonic()
    failure = _probe(publisher, address, routes, only_if_empty=True)
    # The workers' replies take as long over a slow broker as the probes did.
    consumers = [] if failure else list(_consumers(app, routes, reply_timeout + time.monotonic() - began))
    if not failure and all(each.status != "failed" for each in consumers):
        failure = _probe(publisher, address, routes, only_if_empty=False)
    yield failure or Finding("broker", "ok", f"{address} takes hints")
    yield from consumers


def _unroutable(queue: str, error: Exception) -> Finding:
    fix = "Correct task_routes."
    if isinstance(error, QueueNotFound):
        fix = "Add it to task_queues, and start a worker for it. If it is misspelt, correct the code as well."
    return Finding("routes", "failed", f"No hint can be sent to {_named(queue)}: {explain(error)}", fix)


def _probe(
    publisher: Publisher, address: str, queues: Collection[str], only_if_empty: bool
) -> Finding | None:
    """Send each queue a hint that names no job, which a worker drops."""
    probes = [TaskMessage(RUN, {}, queue, only_if_empty=only_if_empty) for queue in queues]
    for queue, delivery in zip(queues, publisher.send_tasks(probes), strict=True):
        if not delivery.tried.wait(_PROBE_SECONDS) or delivery.found_no_broker:
            why = delivery.error or f"it has not answered in {_PROBE_SECONDS:.0f} s"
            fix = "Start it, or correct broker_url. Nothing is lost: work goes on when it is back."
            return Finding("broker", "failed", f"{address} cannot be reached: {why}", fix)
        if delivery.error:
            message = f"{address} did not take a hint for {_named(queue)}: {explain(delivery.error)}"
            return Finding("broker", "failed", message, "Check its permissions, its memory and that queue.")
    return None


def _consumers(app: Celery, routes: dict[str, str | None], reply_timeout: float) -> Iterator[Finding]:
    if not app.conf.worker_enable_remote_control:
        yield Finding("consumers", "skipped", "Workers cannot be asked: worker_enable_remote_control is off")
        return
    if not new_connection(app).supports_exchange_type("fanout"):
        yield Finding("consumers", "skipped", "Workers cannot be asked over this transport")
        return
    try:
        replies = _active_queues(app, reply_timeout)
    except Exception as error:
        yield Finding("consumers", "warning", f"Workers cannot be asked: {explain(error)}")
        return
    if None in routes.values():
        yield Finding("consumers", "skipped", f"The route of {RUN} names an exchange, and no queue")
    for queue in sorted(set(filter(None, routes.values()))):
        if workers := sum(any(each["name"] == queue for each in consumed) for consumed in replies):
            yield Finding("consumers", "ok", f"The queue {queue} has {plural(workers, 'worker')}")
        else:
            fix = f"Start a worker with --queues={queue}. (A busy worker of the solo pool cannot answer.)"
            yield Finding("consumers", "failed", f"No worker says that it consumes the queue {queue}", fix)


def _active_queues(app: Celery, reply_timeout: float) -> list[list[dict[str, Any]]]:
    """Each worker's. `app.control.inspect` would use the app's pool, and wait for ever at a silent URL."""
    with connect(app) as connection:
        mailbox = app.control.mailbox(connection)
        mailbox.producer_pool = None
        replies = mailbox.multi_call("active_queues", timeout=reply_timeout)
    return [queues for reply in replies for queues in reply.values()]


def _named(queue: str) -> str:
    return f"the queue {queue}" if queue else "the default queue"
