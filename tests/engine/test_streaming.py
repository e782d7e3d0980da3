"""Streaming steps and their readers."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from queuety_celery import (
    Chunk,
    InvalidArgument,
    PermanentError,
    StreamingStep,
    WorkflowCancelled,
    WorkflowFailed,
    WorkflowNotFound,
    current_step,
    step,
)
from tests.support import ledger


@step
class Draft(StreamingStep):
    def stream(self, state, existing_chunks):
        ledger.record(existing=existing_chunks)
        yield from state.get("words", [current_step().name, str(state.get("passes", 0))])

    def on_complete(self, chunks, state):
        return {"text": "".join(chunks), "passes": state.get("passes", 0) + 1}


@step
class AsyncDraft(Draft):
    async def stream(self, state, existing_chunks):
        for word in state["words"]:
            yield word


@step(backoff=0)
class Interrupted(Draft):
    def stream(self, state, existing_chunks):
        if state.get("start_over"):
            current_step().reset_stream()
            existing_chunks = []
        for word in "abc"[len(existing_chunks) :]:
            if word == "c" and not ledger.count("interrupted"):
                ledger.record("interrupted")
                raise (PermanentError if state.get("for_good") else OSError)("cut off")
            yield word


@step
class Held(Draft):
    def stream(self, state, existing_chunks):
        yield "before"
        ledger.gate()
        yield "after"


@step
def plain(state):
    return None


@pytest.fixture
def flow(queuety):
    return queuety.workflow("writer")


def texts(chunks):
    return [chunk.text for chunk in chunks]


@pytest.mark.parametrize("handler", [Draft, AsyncDraft])
def test_a_late_reader_gets_every_chunk_as_it_was_yielded(queuety, flow, run, handler):
    words = ["a", "", "\0", "🙂", "a"]

    status = run(flow.then(handler).then(plain), {"words": words})

    assert status.state["text"] == "".join(words)
    assert list(queuety.stream(status.workflow_id)) == [Chunk(n, w, False) for n, w in enumerate(words, 1)]
    assert texts(queuety.stream(status.workflow_id, after=3)) == words[3:]


def test_a_chunk_can_be_read_before_the_generator_resumes(queuety, flow):
    workflow_id = flow.then(plain).then(Held).wait_for_input().dispatch()
    reader = queuety.stream(workflow_id)

    with ThreadPoolExecutor(1) as pool:
        worker = pool.submit(queuety.run_until_idle)
        assert next(reader).text == "before"
        ledger.open_gate()
        assert texts(reader) == ["after"]
        worker.result()


def test_a_retry_goes_on_from_the_chunks_so_far(queuety, flow, run):
    status = run(flow.then(Interrupted))

    assert (status.state["text"], texts(queuety.stream(status.workflow_id))) == ("abc", ["a", "b", "c"])


def test_a_retry_may_start_over(queuety, flow, run):
    status = run(flow.then(Interrupted), {"start_over": True})

    chunks = list(queuety.stream(status.workflow_id))
    assert status.state["text"] == "abc"
    assert [chunk.seq for chunk in chunks] == [1, 2, 3, 4, 5, 6]
    assert ["reset" if chunk.reset else chunk.text for chunk in chunks] == ["a", "b", "reset", "a", "b", "c"]


def test_a_reader_gets_the_chunks_and_then_the_failure(queuety, flow, run):
    workflow_id = run(flow.then(Interrupted), {"for_good": True}).workflow_id
    reader = queuety.stream(workflow_id)
    assert [next(reader).text, next(reader).text] == ["a", "b"]
    with pytest.raises(WorkflowFailed, match="cut off"):
        next(reader)

    queuety.retry_workflow(workflow_id)
    queuety.run_until_idle()

    assert texts(queuety.stream(workflow_id, after=2)) == ["c"]


def test_a_reader_does_not_wait_for_a_cancelled_workflow(queuety, flow):
    workflow_id = flow.then(Draft).dispatch()
    queuety.cancel_workflow(workflow_id)

    with pytest.raises(WorkflowCancelled):
        list(queuety.stream(workflow_id))


def test_each_pass_of_a_loop_starts_empty(queuety, flow, run):
    status = run(flow.then(Draft, "draft").repeat_until("draft", "passes", 3))

    assert [entry.existing for entry in ledger.entries()] == [[], [], []]
    assert list(queuety.stream(status.workflow_id)) == [Chunk(5, "draft", False), Chunk(6, "2", False)]


def test_a_reader_follows_the_named_step_or_else_the_last(queuety, flow, run):
    workflow_id = run(flow.then(Draft, "one").then(Draft, "two").wait_for_input()).workflow_id

    assert texts(queuety.stream(workflow_id, "one")) == ["one", "0"]
    assert texts(queuety.stream(workflow_id)) == ["two", "1"]


def test_a_reader_waits_for_the_next_streaming_step(queuety, flow, run, advance):
    workflow_id = run(flow.then(Draft, "one").delay(60).then(Draft, "two")).workflow_id

    with ThreadPoolExecutor(1) as pool:
        read = pool.submit(texts, queuety.stream(workflow_id))
        advance(seconds=61)
        assert read.result() == ["two", "1"]


@pytest.mark.parametrize("handler", [Draft, plain])
def test_a_workflow_that_streamed_nothing_has_no_chunks(queuety, flow, run, handler):
    assert list(queuety.stream(run(flow.then(handler), {"words": []}).workflow_id)) == []


def test_a_chunk_that_is_no_string_fails_the_step_at_once(flow, run):
    status = run(flow.then(Draft), {"words": [7]})

    assert (status.status, ledger.count()) == ("failed", 1)
    assert "strings" in status.error.message


def test_an_unknown_workflow_or_step_is_refused(queuety, flow):
    with pytest.raises(WorkflowNotFound):
        list(queuety.stream(987654321))
    with pytest.raises(InvalidArgument, match="draft"):
        list(queuety.stream(flow.then(Draft, "draft").dispatch(), "darft"))


READ = """
import sys
from queuety_celery import Queuety

queuety = Queuety(database_url=sys.argv[1])
for workflow_id in sys.argv[2:]:
    for chunk in queuety.stream(workflow_id):
        print(chunk.text, flush=True)
"""


def test_a_process_that_knows_no_handler_reads_finished_and_live_streams(queuety, flow, run, database_url):
    earlier = run(flow.then(Draft).wait_for_input().then(plain), {"words": ["earlier"]}).workflow_id
    live = flow.then(plain).then(Held).wait_for_input().dispatch()
    command = [sys.executable, "-c", READ, database_url, str(earlier), str(live)]

    with (
        subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as reader,
        ThreadPoolExecutor(1) as pool,
    ):
        try:
            assert reader.stdout.readline() == "earlier\n"
            pool.submit(queuety.run_until_idle)
            assert reader.stdout.readline() == "before\n"
            ledger.open_gate()
            assert (reader.stdout.read(), reader.wait()) == ("after\n", 0)
        finally:
            reader.kill()
