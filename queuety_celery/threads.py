"""Making a blocking call from a coroutine."""

import asyncio
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

from .errors import InvalidArgument
from .store.db.borrowed import Elsewhere, is_djangos

T = TypeVar("T")


async def in_thread(call: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """An async `connection=` belongs to this event loop, so the statements for it come back here."""
    connection = kwargs.get("connection")
    if hasattr(connection, "registry") and callable(connection):  # A scoped session is bound to this task.
        connection = kwargs["connection"] = connection()
    if connection is None:
        return await asyncio.to_thread(call, *args, **kwargs)
    if is_djangos(connection):
        kwargs["connection"] = Elsewhere(_refuse_django)
    elif run_sync := getattr(connection, "run_sync", None):
        loop = asyncio.get_running_loop()
        kwargs["connection"] = Elsewhere(
            lambda use: asyncio.run_coroutine_threadsafe(run_sync(use), loop).result()
        )
    running = asyncio.ensure_future(asyncio.to_thread(call, *args, **kwargs))
    try:
        return await asyncio.shield(running)
    except asyncio.CancelledError:
        # The thread cannot be stopped. Left behind, it would write into the connection's next transaction.
        await asyncio.gather(running, return_exceptions=True)
        raise


def _refuse_django(_: object) -> NoReturn:
    raise InvalidArgument(
        "Django's connection belongs to one thread, so a coroutine cannot share its transaction. "
        "Make the plain call inside transaction.atomic(), in a function run by sync_to_async."
    )
