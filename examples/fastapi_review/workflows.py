"""The Celery app and the workflow: draft an article, wait for approval, publish."""

import asyncio
import os

from celery import Celery

from queuety_celery import Queuety, StreamingStep, step

app = Celery("review", broker=os.environ.get("REDIS_URL", "redis://127.0.0.1:6379/0"))
app.conf.queuety_database_url = os.environ.get(
    "DATABASE_URL", "mysql://queuety:queuety@127.0.0.1:3306/queuety"
)
queuety = Queuety(app)


@step
class Draft(StreamingStep):
    async def stream(self, state, existing_chunks):
        # In place of a language model. After a crash, it goes on from the words already stored.
        words = f"Here is all that you need to know about {state['topic']}.".split(" ")
        for word in words[len(existing_chunks) :]:
            await asyncio.sleep(0.05)
            yield f"{word} "

    def on_complete(self, chunks, state):
        return {"draft": "".join(chunks).strip()}


@step
def publish(state):
    return {"published": state["draft"]}


review = (
    queuety.workflow("review").then(Draft, "draft").wait_for_approval(result_key="approval").then(publish)
)
