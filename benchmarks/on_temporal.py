"""Temporal's development server on a SQLite file, with Python workers outside the sandbox."""

import asyncio
import sys
import uuid
from datetime import timedelta

from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

from benchmarks import load
from benchmarks.figures import WORKERS


@activity.defn
async def step(state: dict, i: int, last: bool) -> dict:
    if last:
        load.done()
    return {f"k{i}": i}


def run_step(state, i, last):
    return workflow.execute_activity(step, args=[state, i, last], start_to_close_timeout=timedelta(minutes=5))


@workflow.defn
class Chain:
    @workflow.run
    async def run(self, steps: int) -> dict:
        state = {"user": 1}
        for i in range(steps):
            state.update(await run_step(state, i, i == steps - 1))
        return state


@workflow.defn
class FanOut:
    @workflow.run
    async def run(self, items: int) -> None:
        await asyncio.gather(*[run_step({}, i, False) for i in range(items)])
        await run_step({}, items, True)


async def serve():
    await Worker(
        await Client.connect(load.DATABASE),
        task_queue="q",
        workflows=[Chain, FanOut],
        activities=[step],
        workflow_runner=UnsandboxedWorkflowRunner(),
    ).run()


def measure():
    run = asyncio.new_event_loop().run_until_complete
    client = run(Client.connect(load.DATABASE))

    def start(definition, size):
        run(client.start_workflow(definition.run, size, id=uuid.uuid4().hex, task_queue="q"))

    load.measure(
        [[sys.executable, "-m", "benchmarks.on_temporal", "worker"]] * WORKERS,
        chain=lambda steps: start(Chain, steps),
        fan_out=lambda items: start(FanOut, items),
    )


if __name__ == "__main__":
    if len(sys.argv) > 1:
        asyncio.run(serve())
    else:
        measure()
