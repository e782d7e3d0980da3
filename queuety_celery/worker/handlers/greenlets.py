"""An event loop under gevent, where a thread is a greenlet."""

import asyncio
import sys
from typing import Any


def hide_loop_from_others() -> None:
    """If this thread is a greenlet, swap the running loop at each switch into or out of it.

    asyncio keeps it per native thread. Every other task would see ours, and then `asyncio.run` and
    Django's ORM would refuse to work.
    """
    greenlet = sys.modules.get("greenlet")
    if not (greenlet and greenlet.getcurrent().parent):
        return
    home = greenlet.getcurrent()
    hidden = _swap(None, None)

    def at_home(place: Any) -> bool:
        while place is not None and place is not home:  # Async SQLAlchemy works in child greenlets.
            place = place.parent
        return place is home

    def on_switch(event: str, places: tuple[Any, Any]) -> None:
        nonlocal hidden
        if at_home(places[0]) != at_home(places[1]):
            hidden = _swap(*hidden)
        if earlier_tracer:
            earlier_tracer(event, places)

    earlier_tracer = greenlet.settrace(on_switch)


def _swap(loop: Any, task: Any) -> tuple[Any, Any]:
    """Make these the running ones, and return those that were. Before 3.14 a task is kept with its loop."""
    tasks: Any = asyncio.tasks
    earlier_loop, earlier_task = asyncio._get_running_loop(), None
    if sys.version_info >= (3, 14) and earlier_loop:
        earlier_task = tasks._swap_current_task(earlier_loop, None)
    asyncio._set_running_loop(loop)
    if sys.version_info >= (3, 14) and loop:
        tasks._swap_current_task(loop, task)
    return earlier_loop, earlier_task
