"""`queuety.aio`: every call of the client, for coroutines."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from typing import Any

from .definition.checks import Duration
from .queries.results import Awaiter
from .queries.streams import Reader
from .store.tables.chunks import Chunk
from .threads import in_thread


class AsyncCalls:
    """Runs each call in a thread. The two that wait hold no thread meanwhile, and can be cancelled."""

    def __init__(
        self, client: object, awaiter: Callable[..., Awaiter], reader: Callable[..., Reader]
    ) -> None:
        self._client = client
        self._awaiter = awaiter
        self._reader = reader

    def __getattr__(self, name: str) -> Callable[..., Awaitable[Any]]:
        if name.startswith("_") or not callable(call := getattr(self._client, name)):
            raise AttributeError(f"queuety.aio has no call {name!r}")
        return partial(in_thread, call)

    async def result(self, workflow_id: int | str, timeout: Duration | None = None) -> dict[str, Any]:
        awaiter = self._awaiter(workflow_id, timeout)
        while (state := await in_thread(awaiter.poll)) is None:
            await asyncio.sleep(awaiter.interval)
        return state

    async def stream(
        self, workflow_id: int | str, step: str | None = None, after: int = 0
    ) -> AsyncIterator[Chunk]:
        reader = self._reader(workflow_id, step, after)
        while (chunks := await in_thread(reader.poll)) is not None:
            for chunk in chunks:
                yield chunk
            if not chunks:
                await asyncio.sleep(reader.interval)
