"""A multi-tenant shop: its steps, tasks and signal receivers. Importing this connects nothing.

The tenant and the request's id go into headers at `before_task_publish`, and come out at `task_prerun`.
Every handler, signal receiver and hook of the base class writes what it sees to the ledger.
"""

import contextlib
import functools
import os
import threading
from contextvars import ContextVar

from celery import Task, current_task, signals
from sqlalchemy import create_engine, text
from sqlalchemy.orm import scoped_session, sessionmaker

from queuety_celery import PermanentError, current_step, step
from tests.support import ledger

tenant = ContextVar("tenant", default=None)
request_id = ContextVar("request_id", default=None)
scratch = ContextVar("scratch", default=None)  # Handlers set it, and nothing resets it.
set_at_import = ContextVar("set_at_import", default=False)
set_at_process_init = ContextVar("set_at_process_init", default=False)
this_thread = threading.local()

CREATE_ORDERS = "CREATE TABLE orders (number INT PRIMARY KEY)"


class OutOfStock(Exception):
    pass


@contextlib.contextmanager
def acting_for(name, request=None):
    """What the shop's web framework does around a request."""
    tokens = tenant.set(name), request_id.set(request)
    try:
        yield
    finally:
        tenant.reset(tokens[0])
        request_id.reset(tokens[1])


def context():
    return {"tenant": tenant.get(), "request_id": request_id.get(), "scratch": scratch.get()}


def describe(task):
    request = task.request
    return {
        "task": task.name,
        "header": request.get("tenant"),
        "headers": {name: (request.headers or {}).get(name) for name in ("tenant", "request_id")},
        "is_eager": bool(request.is_eager),
        "retries": request.retries,
    }


def observe(**data):
    """In a handler: record all that it can see, and leave a context variable behind."""
    running = current_step()
    ledger.record(
        "handler",
        step=running.name,
        thread_tenant=getattr(this_thread, "tenant", None),
        start_up=[set_at_import.get(), set_at_process_init.get()],
        **context(),
        **(describe(current_task) if current_task else {}),
        **data,
    )
    scratch.set(f"left by workflow {running.workflow_id}")


def handlers(workflow_id=None):
    return ledger.entries("handler", workflow_id)


# Steps


@step
def look(state):
    observe(state=state)
    return {"looks": state.get("looks", 0) + 1}


@step
def look_too(state):
    observe(state=state)
    return {"looked": True}


@step
async def look_async(state):
    observe(state=state)


@step(backoff=0)
def flaky(state):
    observe(state=state)
    if current_step().attempt < 3:
        raise ConnectionError("The reply was lost")


@step(max_attempts=2, backoff=0)
def broken(state):
    observe(state=state)
    raise OutOfStock(f"Order {state.get('number')} cannot be filled")


@step
def refuse(state):
    observe(state=state)
    raise PermanentError(f"Order {state.get('number')} is refused")


@step
def clean_up(state):
    error = current_step().error
    observe(state=state, error=error and error.type)


@step(backoff=0)
def each(state, item):
    """An item says how many of its attempts fail."""
    observe(item=item)
    if current_step().attempt <= item.get("failures", 0):
        raise OutOfStock(f"Item {current_step().index} is out of stock")
    return current_step().index


@step
def count_items(state, outcome):
    observe(total=outcome["total"])
    return {"items_seen": outcome["total"]}


# The session that the shop removes after every task


@functools.cache
def engine():
    return create_engine(os.environ["QUEUETY_DATABASE_URL"].replace("mysql:", "mysql+pymysql:"))


session = scoped_session(lambda: sessionmaker(engine())())


def insert_order(session, number):
    """Every tenth order fails between its INSERT and its COMMIT."""
    session.execute(text("INSERT INTO orders VALUES (:number)"), {"number": number})
    if number % 10 == 5:
        raise PermanentError(f"Order {number} is refused")
    session.commit()


@step
def save_order(state):
    insert_order(session, state["number"])


# Celery tasks


def add_tasks(app):
    task = functools.partial(app.task, shared=False)
    retrying = {"autoretry_for": (ConnectionError,), "default_retry_delay": 0}

    @task(name="shop.price")
    def price(number=0):
        observe(number=number)
        return {"price": 20 * number}

    @task(name="shop.flaky", bind=True, **retrying)
    def flaky(self, number=0):
        observe(number=number)
        if self.request.retries < 2:
            raise ConnectionError("The reply was lost")

    @task(name="shop.broken", max_retries=1, **retrying)
    def broken(number=0):
        observe(number=number)
        raise ConnectionError(f"Order {number} cannot be sent")

    @task(name="shop.each")
    def each(item):
        observe(item=item)

    @task(name="shop.save_order")
    def save_order(number):
        insert_order(session, number)

    @task(name="shop.ordinary", bind=True)
    def ordinary(self):
        """Never a step."""
        ledger.note("ordinary", **context(), **describe(self))
        scratch.set("left by an ordinary task")


class ShopTask(Task):
    def __call__(self, *args, **kwargs):
        _note("__call__", self, self.request.id)
        return super().__call__(*args, **kwargs)

    def before_start(self, task_id, args, kwargs):
        _note("before_start", self, task_id)

    def on_success(self, retval, task_id, args, kwargs):
        _note("on_success", self, task_id)

    def on_retry(self, exc, task_id, args, kwargs, einfo):
        _note("on_retry", self, task_id, exception=type(exc).__name__)

    def on_failure(self, exc, task_id, args, kwargs, einfo):
        _note("on_failure", self, task_id, exception=type(exc).__name__)

    def after_return(self, status, retval, task_id, args, kwargs, einfo):
        _note("after_return", self, task_id, status=status)


# Signals


def _note(label, task, task_id, **data):
    ledger.note(label, task_id=task_id, **context(), **describe(task), **data)


def before_task_publish(sender, headers, **_):
    ledger.note("before_task_publish", task=sender)
    for variable in tenant, request_id:
        if variable.get() is not None:
            headers[variable.name] = variable.get()


def after_task_publish(sender, **_):
    ledger.note("after_task_publish", task=sender)


def task_received(request, **_):
    ledger.note("task_received", task=request.type)


def task_prerun(task, task_id, args, kwargs, **_):
    before = context()
    tenant.set(task.request.get("tenant"))
    request_id.set(task.request.get("request_id"))
    this_thread.tenant = tenant.get()
    _note("task_prerun", task, task_id, args=list(args), kwargs=kwargs, before=before)


def task_success(sender, result, **_):
    _note("task_success", sender, sender.request.id, result=result)


def task_retry(sender, request, **_):
    _note("task_retry", sender, request.id)


def task_failure(sender, task_id, exception, einfo, **_):
    error = {"exception": type(exception).__name__, "message": str(exception), "traceback": str(einfo)}
    _note("task_failure", sender, task_id, **error)


def task_postrun(task, task_id, state, **_):
    session.remove()
    _note("task_postrun", task, task_id, status=state)


def worker_process_init(**_):
    set_at_process_init.set(True)


PUBLISHING = [before_task_publish, after_task_publish]
WORKING = [task_received, task_prerun, task_success, task_retry, task_failure, task_postrun]


def connect(receivers):
    for receiver in receivers:
        getattr(signals, receiver.__name__).connect(receiver)


@contextlib.contextmanager
def publishing():
    """Make this process the shop's web process, for a while."""
    connect(PUBLISHING)
    try:
        yield
    finally:
        for receiver in PUBLISHING:
            getattr(signals, receiver.__name__).disconnect(receiver)
