"""Calls to the database, kept off Flower's event loop and out of Flower's threads."""

import asyncio
import logging
import math
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial
from typing import Any, Generic, TypeVar

from ..client import Queuety
from ..errors import DatabaseUnavailable
from ..store.tables.workflows import WorkflowStatus

log = logging.getLogger("queuety_celery")
T = TypeVar("T")

_PATIENCE = 15


class Reading(Generic[T]):
    """A costly figure. One query for it runs at a time, and the longer that takes, the longer it is kept."""

    def __init__(self, executor: ThreadPoolExecutor, read: Callable[[], T]) -> None:
        self._executor, self._read = executor, read
        self._value: T | None = None
        self._read_at = self._good_until = -math.inf
        self._query: asyncio.Future[None] | None = None

    @property
    def age(self) -> float:
        return time.monotonic() - self._read_at

    async def latest(self, patience: float) -> T | None:
        """A fresh value if one comes within `patience` seconds, else the last one, if any."""
        if time.monotonic() >= self._good_until:
            if not self._query or self._query.done():
                self._query = asyncio.wrap_future(self._executor.submit(self._refresh))
            await asyncio.wait([self._query], timeout=patience)
        return self._value

    def _refresh(self) -> None:
        began = time.monotonic()
        try:
            self._value = self._read()
        except Exception as error:
            log.warning("Flower could not read its figures on workflows: %s", error)
        else:
            self._read_at = time.monotonic()
            cost = self._read_at - began
            self._good_until = self._read_at + (min(20 * cost, 10) if cost > 0.05 else 0)


class Gateway:
    def __init__(self, queuety: Queuety) -> None:
        self.queuety = queuety
        self._pages = ThreadPoolExecutor(4, "queuety-pages")
        # Apart, so that counting a large table never makes a page wait for a thread.
        self._figures = ThreadPoolExecutor(2, "queuety-figures")
        self.health = Reading(self._figures, queuety.health)
        self.counts = lru_cache(32)(self._counts)

    async def call(self, function: Callable[..., T], *arguments: Any, **options: Any) -> T:
        running = asyncio.wrap_future(self._pages.submit(function, *arguments, **options))
        try:
            # Giving up also withdraws a call that has not started, so none pile up.
            return await asyncio.wait_for(running, _PATIENCE)
        except TimeoutError:
            raise DatabaseUnavailable(
                f"The database has not answered in {_PATIENCE} s. "
                "If you asked for a change, look whether it was made before you ask again."
            ) from None

    def _counts(self, name: str | None) -> Reading[dict[WorkflowStatus, int]]:
        return Reading(self._figures, partial(self.queuety.count_workflows, name=name))
