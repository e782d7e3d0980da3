"""Running a streaming step."""

import asyncio
import inspect
from collections.abc import AsyncIterator
from contextlib import closing
from typing import Any

from ... import codec
from ...definition.streaming import StreamingStep
from ...errors import QueuetyError, StepError
from ...store.db.database import FOR_EVER
from ...store.tables import chunks
from ...store.tables.chunks import Chunk, Stream
from ...store.tables.jobs import Role
from .running import CURRENT, Running


class Recorder:
    """Stores one pass's chunks, each under the attempt's lease."""

    def __init__(self, running: Running) -> None:
        self._running = running
        job = running.job
        self._stream = Stream(job.workflow_id, job.step_seq)
        self.texts: list[str] = []
        for chunk in running.engine.database.read(
            lambda tx: list(chunks.scan(tx, self._stream)), patience=FOR_EVER
        ):
            self._note(chunk)
        self._seq = running.engine.database.read(
            lambda tx: chunks.last_seq(tx, job.workflow_id), patience=FOR_EVER
        )

    def add(self, text: object) -> None:
        if not (isinstance(text, str) and isinstance(plain := codec.prepare(text, "chunk"), str)):
            raise StepError(f"stream() must yield strings, not {type(text).__name__}.")
        codec.dumps_within(plain, self._running.engine.settings.max_state_bytes, "A chunk")
        self._store(Chunk(self._seq + 1, plain, False))

    def reset(self) -> None:
        if self.texts:
            self._store(Chunk(self._seq + 1, "", True))

    def _store(self, chunk: Chunk) -> None:
        position = self._running.job.position
        if not self._running.write(lambda tx: chunks.add(tx, self._stream, position, chunk)):
            raise QueuetyError("This attempt has lost its lease, so its stream ends here.")
        self._note(chunk)

    def _note(self, chunk: Chunk) -> None:
        self._seq = chunk.seq
        if chunk.reset:
            self.texts.clear()
        else:
            self.texts.append(chunk.text)


def run(step: StreamingStep, state: dict[str, Any], *_: Any) -> Any:
    """The step's output, or a coroutine that gives it."""
    running = CURRENT.get()
    if running.job.role is not Role.STEP:
        raise StepError(f"{type(step).__name__} streams, so it must be a step of its own: use then().")
    recorder = Recorder(running)
    running.reset_stream = recorder.reset
    source: Any = step.stream(state, list(recorder.texts))
    if isinstance(source, AsyncIterator):
        return _run_async(step, state, source, recorder)
    with closing(_each(source)) as texts:
        for text in texts:
            recorder.add(text)
    return step.on_complete(list(recorder.texts), state)


def _each(source: Any) -> Any:
    yield from source


async def _run_async(step: StreamingStep, state: dict[str, Any], source: Any, recorder: Recorder) -> Any:
    try:
        async for text in source:
            await asyncio.to_thread(recorder.add, text)
    finally:
        if inspect.isasyncgen(source):
            await source.aclose()
    output = step.on_complete(list(recorder.texts), state)
    return await output if inspect.isawaitable(output) else output
