"""Async steps that harm the event loop which they share, and steps that need it to work."""

import asyncio
import contextlib
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from queuety_celery import StreamingStep, step
from tests.support import ledger

kept = {}


def hold():
    """Block until the test opens the gate "release", or ends."""
    ledger.note("holding")
    ledger.gate("release")


async def block():
    hold()


async def block_in_a_child():
    await asyncio.gather(block())


async def block_in_the_background():
    kept["task"] = asyncio.create_task(block())


async def block_when_cancelled():
    with contextlib.suppress(asyncio.CancelledError):
        await asyncio.Event().wait()
    hold()


async def block_again_and_again():
    released = asyncio.ensure_future(asyncio.to_thread(hold))
    while not released.done():
        time.sleep(0.3)
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.sleep(0.001)


async def swallow_cancellation():
    with contextlib.suppress(asyncio.CancelledError):
        await asyncio.Event().wait()
    await asyncio.to_thread(hold)


async def stop():
    asyncio.get_running_loop().stop()


async def close():
    loop = asyncio.get_running_loop()
    loop.stop()
    loop.close()


async def exit_in_a_callback():
    asyncio.get_running_loop().call_soon(sys.exit)


async def interrupt():
    raise KeyboardInterrupt


async def interrupt_in_a_child():
    await asyncio.gather(interrupt())


async def cancel_all_tasks():
    for task in asyncio.all_tasks():
        task.cancel()


async def shut_down_the_executor():
    await asyncio.get_running_loop().shutdown_default_executor()


async def replace_the_executor():
    with ThreadPoolExecutor() as executor:
        asyncio.get_running_loop().set_default_executor(executor)


async def fill_the_executor():
    kept["calls"] = [asyncio.get_running_loop().run_in_executor(None, hold) for _ in range(33)]


BLOCKING = [block, block_in_a_child, block_in_the_background, block_when_cancelled, block_again_and_again]
OTHERS = [
    swallow_cancellation,
    stop,
    close,
    exit_in_a_callback,
    interrupt,
    interrupt_in_a_child,
    cancel_all_tasks,
    shut_down_the_executor,
    replace_the_executor,
    fill_the_executor,
]


@step(timeout=0.2, max_attempts=1)
async def harm(state):
    await globals()[state["how"]]()


@step(timeout=0.2, max_attempts=1)
class HarmInAStream(StreamingStep):
    async def stream(self, state, existing_chunks):
        yield await harm(state) or ""


@step(timeout=1, max_attempts=1)
class Bystander(StreamingStep):
    """It needs timers, threads and many turns of the loop."""

    async def stream(self, state, existing_chunks):
        for word in ("still", "works"):
            await asyncio.sleep(0.001)
            yield await asyncio.to_thread(str, word)

    def on_complete(self, chunks, state):
        return {"said": " ".join(chunks)}


@step(timeout=5, max_attempts=1)
async def connect(state):
    near, kept["far"] = socket.socketpair()
    kept["streams"] = await asyncio.open_connection(sock=near)


@step(timeout=5, max_attempts=1)
async def use_the_connection(state):
    asyncio.get_running_loop().call_soon(kept["far"].send, b"pong\n")
    return {"heard": (await kept["streams"][0].readline()).decode().strip()}
