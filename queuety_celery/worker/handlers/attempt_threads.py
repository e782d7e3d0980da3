"""The threads in which a coroutine makes its blocking calls.

Each attempt has its own, so that it can neither fill another's nor shut them down. Tasks that outlive their
attempts, such as a client's, share a few. Django keeps a connection in each thread, and Celery closes only
the one in the task's thread, so the others are closed here.
"""

import sys
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from ...processes import PerProcess

_NAME = "queuety-asyncio"


@dataclass(slots=True)
class _Threads:
    executor: Executor | None = None  # Made when first needed.


_threads: ContextVar[_Threads] = ContextVar("queuety_threads")
_shared = PerProcess(lambda: ThreadPoolExecutor(thread_name_prefix=_NAME))
_shared_thread_sensitive = PerProcess(lambda: ThreadPoolExecutor(1, _NAME))


def install(loop: Any) -> None:
    """Make `loop`'s default executor, which is behind `to_thread` and DNS, that of the calling attempt."""
    run_in_executor = loop.run_in_executor
    of_no_attempt = _Threads()

    def run(executor: Executor | None, func: Callable[..., Any], *args: Any) -> Any:
        if executor is None:
            threads = _threads.get(of_no_attempt)
            executor = threads.executor = threads.executor or ThreadPoolExecutor(thread_name_prefix=_NAME)
        elif executor is not _shared_thread_sensitive.get():
            return run_in_executor(executor, func, *args)
        return run_in_executor(executor, _call, func, *args)

    def set_default(executor: Executor) -> None:
        _threads.get(of_no_attempt).executor = executor

    loop.run_in_executor, loop.set_default_executor = run, set_default


@contextmanager
def own() -> Iterator[None]:
    """Give the current task, and the tasks that it starts, threads of their own."""
    _threads.set(threads := _Threads())
    # Django's async ORM works through `sync_to_async`, which has one thread for each such context.
    # `async with` would keep an outer one, whose thread in eager mode is the one that waits for this attempt.
    if asgiref := sys.modules.get("asgiref.sync"):
        asgiref.SyncToAsync.thread_sensitive_context.set(context := asgiref.ThreadSensitiveContext())
    try:
        yield
    finally:
        # An executor that is dropped ends its threads once their work is done.
        threads.executor = _shared.get()
        if asgiref:
            executors = asgiref.SyncToAsync.context_to_thread_executor
            if executor := executors.get(context):
                executor.submit(_close_django_connections)
            executors[context] = _shared_thread_sensitive.get()


def _call(func: Callable[..., Any], *args: Any) -> Any:
    try:
        return func(*args)
    finally:
        _close_django_connections()


def _close_django_connections() -> None:
    if django_db := sys.modules.get("django.db"):
        with suppress(Exception):  # Django may have no settings. The call's own outcome must stand.
            django_db.connections.close_all()
