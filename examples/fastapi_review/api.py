"""A FastAPI app that streams a draft as server-sent events, and takes its approval. From this folder:

    celery -A workflows worker
    uvicorn api:api

    curl --json '{"topic": "heat pumps"}' localhost:8000/articles
    curl -N localhost:8000/articles/1/draft
    curl localhost:8000/articles/1    # Gives the question's id.
    curl --json '{"question": "q5f0c9e27b1d4", "note": "Good to go"}' localhost:8000/articles/1/approval

It needs FastAPI and uvicorn, and the servers in docker-compose.yml or those that the environment names.
It has no login: put yours in front of it.
"""

from collections.abc import AsyncIterable
from typing import Annotated

from fastapi import Body, Depends, FastAPI, Header, HTTPException
from fastapi.sse import EventSourceResponse, ServerSentEvent
from workflows import queuety, review

from queuety_celery import (
    InvalidTransition,
    WorkflowCancelled,
    WorkflowFailed,
    WorkflowNotFound,
    WorkflowState,
)

api = FastAPI()


async def find_article(workflow_id: int) -> WorkflowState:
    try:
        found = await queuety.aio.workflow_status(workflow_id)
    except WorkflowNotFound:
        raise HTTPException(404) from None
    if found.name != "review":  # Other workflows in the database are not this app's to show.
        raise HTTPException(404)
    return found


Article = Annotated[WorkflowState, Depends(find_article)]


@api.post("/articles", status_code=201)
async def start(topic: Annotated[str, Body(embed=True, max_length=200)]):
    return {"id": await review.adispatch({"topic": topic})}


@api.get("/articles/{workflow_id}")
async def show(article: Article):
    return {
        "status": article.status,
        "question": article.question,
        "published": article.state.get("published"),
    }


@api.get("/articles/{workflow_id}/draft", response_class=EventSourceResponse)
async def follow_draft(
    article: Article, last_event_id: Annotated[int, Header(ge=0)] = 0
) -> AsyncIterable[ServerSentEvent]:
    """A browser reconnects by itself, with Last-Event-ID. It should close on the event `end`."""
    try:
        async for chunk in queuety.aio.stream(article.workflow_id, "draft", after=last_event_id):
            yield ServerSentEvent(
                id=str(chunk.seq), event="reset" if chunk.reset else "text", data=chunk.text
            )
    except (WorkflowFailed, WorkflowCancelled):
        yield ServerSentEvent(event="end", data="abandoned")
    else:
        yield ServerSentEvent(event="end", data="complete")


@api.post("/articles/{workflow_id}/approval", status_code=204)
async def approve(
    article: Article,
    question: Annotated[str, Body(min_length=1, max_length=50)],
    note: Annotated[str, Body(max_length=200)],
):
    """The id comes from the page that the reviewer saw. Read afresh here, it could be a later question's."""
    try:
        await queuety.aio.approve_workflow(article.workflow_id, {"note": note}, question=question)
    except InvalidTransition as error:  # A second click, say.
        raise HTTPException(409, str(error)) from None
