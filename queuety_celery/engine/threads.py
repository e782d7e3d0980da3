"""Making a blocking call from a coroutine."""

import asyncio
from collections.abc import Callable
from typing import Any, TypeVar

from ..store.borrowed import Elsewhere

T = TypeVar("T")


async def in_thread(call: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """An async `connection=` belongs to this event loop, so the statements for it come back here."""
    connection = kwargs.get("connection")
    if hasattr(connection, "registry") and callable(connection):  # A scoped session is bound to this task.
        connection = kwargs["connection"] = connection()
    if run_sync := getattr(connection, "run_sync", None):
        loop = asyncio.get_running_loop()
        kwargs["connection"] = Elsewhere(
            lambda use: asyncio.run_coroutine_threadsafe(run_sync(use), loop).result()
        )
    return await asyncio.to_thread(call, *args, **kwargs)
