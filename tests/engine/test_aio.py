"""`queuety.aio` and `adispatch`."""

import asyncio
import contextlib

import pytest
from sqlalchemy import make_url
from sqlalchemy.ext.asyncio import AsyncSession, async_scoped_session, async_sessionmaker, create_async_engine

from queuety_celery import QueuetyError, StreamingStep, WorkflowNotFound, step
from tests.engine.test_transactions import django_caller, ids


@step
class Spell(StreamingStep):
    def stream(self, state, existing_chunks):
        yield from "abc"

    def on_complete(self, chunks, state):
        return {"word": "".join(chunks)}


@pytest.fixture
def flow(queuety):
    queuety.list_workflows()
    return queuety.workflow("w").wait_for_signal("go")


@contextlib.asynccontextmanager
async def connect(database_url, kind="connection"):
    url = make_url(database_url)
    engine = create_async_engine(
        url.set(drivername="mysql+aiomysql" if url.host else "sqlite+aiosqlite", query={})
    )
    if kind == "connection":
        connection = await engine.connect()
    elif kind == "session":
        connection = AsyncSession(engine)
    else:
        connection = async_scoped_session(async_sessionmaker(engine), asyncio.current_task)
    try:
        yield connection
    finally:
        await connection.close()
        await engine.dispose()


def test_waiting_leaves_the_event_loop_free(queuety):
    async def main():
        workflow_id = await queuety.workflow("w").wait_for_approval().then(Spell).adispatch()

        async def read():
            return [chunk.text async for chunk in queuety.aio.stream(workflow_id)]

        waiting = asyncio.gather(queuety.aio.result(workflow_id, timeout=30), read())
        with pytest.raises(TimeoutError):
            await queuety.aio.result(workflow_id, timeout=0.02)
        await queuety.aio.approve_workflow(workflow_id)
        await queuety.aio.run_until_idle()
        return await waiting

    assert asyncio.run(main()) == [{"approval": {}, "word": "abc"}, ["a", "b", "c"]]


def test_errors_are_those_of_the_plain_call(queuety):
    with pytest.raises(WorkflowNotFound):
        asyncio.run(queuety.aio.workflow_status(404))
    assert not hasattr(queuety.aio, "no_such_call")


@pytest.mark.parametrize("kind", ["connection", "session", "scoped"])
def test_only_what_an_async_transaction_commits_exists(queuety, flow, database_url, kind):
    async def main():
        async with connect(database_url, kind) as connection:
            await flow.adispatch_many([{}, {}], connection=connection)
            await connection.rollback()
            workflow_id = await flow.adispatch({"n": "😀"}, idempotency_key="k", connection=connection)
            await queuety.aio.signal(workflow_id, "go", connection=connection)
            assert await queuety.aio.list_workflows() == []
            await connection.commit()
            return workflow_id

    workflow_id = asyncio.run(main())
    queuety.run_until_idle()

    assert ids(queuety) == [workflow_id]
    assert queuety.result(workflow_id, timeout=0) == {"n": "😀", "go": {}}


def test_a_cancelled_dispatch_stays_out_of_the_next_transaction(queuety, flow, database_url):
    async def main():
        async with connect(database_url) as connection:
            dispatching = asyncio.create_task(flow.adispatch(connection=connection))
            await asyncio.sleep(0)
            dispatching.cancel()
            with pytest.raises(asyncio.CancelledError):
                await dispatching
            await connection.rollback()
            await asyncio.get_running_loop().shutdown_default_executor()
            await connection.commit()

    asyncio.run(main())
    assert ids(queuety) == []


def test_a_connection_of_the_wrong_sort_is_refused(flow, database_url):
    async def main():
        async with connect(database_url) as connection:
            flow.dispatch(connection=connection)

    with pytest.raises(QueuetyError, match="adispatch"):
        asyncio.run(main())
    with django_caller(database_url) as caller, pytest.raises(QueuetyError, match="sync_to_async"):
        asyncio.run(flow.adispatch(connection=caller.connection))
