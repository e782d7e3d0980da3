"""Where one of our tasks goes, by the rules that Celery has for any task."""

from typing import Any, NamedTuple

from celery import Celery
from kombu.common import Broadcast
from kombu.entity import Queue

_DESTINATION = ("queue", "exchange", "exchange_type", "routing_key")
_NOT_PROPERTIES = (*_DESTINATION, "headers", "retry", "retry_policy")


class Route(NamedTuple):
    queue: Queue | None  # None if only the broker knows where the exchange leads.
    options: dict[str, Any]  # For `Producer.publish`.


def route(app: Celery, name: str, queue_name: str) -> Route:
    """Raises Celery's `QueueNotFound` for a queue that the app neither has nor may create."""
    router = app.amqp.router
    found = router.route({}, name, task_type=app.tasks.get(name) if app.finalized else None)
    options = {key: value for key, value in found.items() if key not in _NOT_PROPERTIES and value is not None}
    if queue_name and queue_name != getattr(found.get("queue"), "name", None):
        # Afresh, since the route's exchange and routing key would lead to the route's own queue.
        found = router.expand_destination(queue_name)
    queue, exchange, key = found.get("queue"), found.get("exchange"), found.get("routing_key")
    if queue is None and exchange is None:
        queue = app.amqp.default_queue
    declare = [queue] if queue and not isinstance(queue, Broadcast) else []
    if queue and not (exchange and key) and found.get("exchange_type", queue.exchange.type) == "direct":
        exchange, key = "", queue.name
    elif queue and exchange is None:
        exchange = queue.exchange.name or app.amqp.default_exchange
        key = key or queue.routing_key or app.conf.task_default_routing_key
    elif not (queue and _is_bound(queue, exchange, key)):
        queue = next((each for each in app.amqp.queues.values() if _is_bound(each, exchange, key)), queue)
    return Route(queue, {"declare": declare, **options, "exchange": exchange, "routing_key": key})


def _is_bound(queue: Queue, exchange: Any, key: str | None) -> bool:
    return bool((queue.exchange.name, queue.routing_key) == (getattr(exchange, "name", exchange), key))
