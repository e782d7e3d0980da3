"""The tab as a person uses it: in Chromium, behind a login and a URL prefix, with a real worker."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from queuety_celery import PermanentError, StreamingStep, step
from tests.flower.server import BASIC_AUTH, LOGIN, Flower
from tests.support import ledger
from tests.support.waiting import wait_until

BROWSERS = (
    *("chromium", "chromium-browser", "google-chrome"),
    "/Applications/Google Chrome.app/Contents/MacOS/Google Chrome",
)
OFFLINE = [
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
MARKUP = "\"'></pre><em class=injected>&amp;</em>"

expect.set_options(timeout=30_000)


@step
def ship(state):
    return {"shipped": True}


@step(max_attempts=2, backoff=0)
def charge(state):
    ledger.record()
    if ledger.count("charge") <= state["failures"]:
        raise ConnectionError("the gateway is down")


@step
def resize(state, item):
    if item == "last":
        ledger.gate()


@step
class Draft(StreamingStep):
    def stream(self, state, existing_chunks):
        yield state["opening"]
        ledger.gate()
        yield " and the end"

    def on_complete(self, chunks, state):
        return {}


@step
def refuse(state):
    raise PermanentError(MARKUP)


@pytest.fixture(scope="module")
def shop(make_module_cluster):
    cluster = make_module_cluster()
    cluster.start_worker(pool="threads", wait=False)
    cluster.flower = Flower(cluster, BASIC_AUTH, prefix="/back-office").ready()
    return cluster


@pytest.fixture(scope="module")
def browser():
    program = next(filter(None, map(shutil.which, BROWSERS)), None)
    assert program, "Chromium is missing. Run `make browser`."
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--disable-gpu", *OFFLINE])


@pytest.fixture
def page(browser, shop):
    """It fails the test on a script error, a missing file, or a request to anywhere but Flower."""
    login = dict(zip(("username", "password"), LOGIN, strict=True))
    with browser.new_context(base_url=f"{shop.flower.url}/", http_credentials=login) as context:
        page, faults = context.new_page(), []
        page.on("pageerror", lambda error: faults.append(error))
        page.on(
            "request", lambda sent: sent.url.startswith((shop.flower.url, "data:")) or faults.append(sent)
        )
        page.on("response", lambda answer: answer.status in (404, 500) and faults.append(answer))
        yield page
    assert not faults


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def test_a_waiting_workflow_is_found_approved_and_seen_to_complete(shop, page):
    order = shop.queuety.workflow("order")
    other = shop.queuety.workflow("refund").wait_for_approval().dispatch()
    finished = order.then(ship).dispatch()
    waiting = order.wait_for_approval().then(ship).dispatch()
    wait_until(lambda: not shop.queuety.list_workflows(status="running"), "the worker to do all it can")

    page.goto("tasks")
    page.get_by_role("link", name="Workflows").click()
    expect(page.locator(f"#workflow-{other}, #workflow-{finished}, #workflow-{waiting}")).to_have_count(3)
    page.get_by_label("Name").fill("order")
    press(page, "Filter")
    expect(page.locator("tbody tr")).to_have_count(2)
    page.get_by_role("link", name="Waiting for signal 1").click()
    expect(page.locator("tbody tr")).to_have_count(1)
    page.get_by_role("link", name=f"#{waiting}").click()

    page.get_by_label("Answer data").fill('{"by": finance}')
    press(page, "Approve")
    expect(page.get_by_role("alert")).to_contain_text("line 1 column 8")
    page.get_by_label("Answer data").fill('{"by": "finance"}')
    press(page, "Approve")
    expect(page.locator("#status")).to_have_text("Completed")
    expect(page.locator("#steps .wf-done")).to_have_count(2)
    expect(page.locator("#live button, #notice:visible, #live[data-refresh-seconds]")).to_have_count(0)
    assert shop.queuety.result(waiting) == {"approval": {"by": "finance"}, "shipped": True}


def test_the_second_click_of_a_double_click_does_not_approve_the_next_question(shop, page):
    workflow_id = shop.queuety.workflow("two").wait_for_approval("a").wait_for_approval("b").dispatch()
    wait_until(lambda: shop.queuety.workflow_status(workflow_id).question, "the first question")
    page.goto(f"workflows/{workflow_id}")
    press(page, "Approve")
    wait_until(lambda: shop.queuety.workflow_status(workflow_id).state, "the second question")
    expect(page.locator("#wait")).to_contain_text(shop.queuety.workflow_status(workflow_id).question)

    page.get_by_role("button", name="Approve").hover()
    page.mouse.down(click_count=2)
    page.mouse.up(click_count=2)
    page.get_by_label("Answer data").fill('"meant"')
    press(page, "Approve")

    assert shop.queuety.result(workflow_id, timeout=30) == {"a": {}, "b": "meant"}


def test_a_failure_shows_its_traceback_and_can_be_retried(shop, page):
    workflow_id = shop.queuety.workflow("payment").then(charge).dispatch({"failures": 2})
    page.goto(f"workflows?id={workflow_id}")
    expect(page.locator("#error")).to_contain_text("Failed at charge, after 2 attempts")
    expect(page.locator("#error .detail-code")).to_contain_text(
        'raise ConnectionError("the gateway is down")'
    )
    press(page, "Retry")
    expect(page.locator("#status")).to_have_text("Completed")
    expect(page.locator("#error")).to_have_count(0)


def test_refreshing_shows_progress_and_leaves_what_the_reader_is_doing(shop, page):
    flow = shop.queuety.workflow("album").then(charge).for_each("images", resize).wait_for_signal("printed")
    workflow_id = flow.dispatch({"failures": 1, "images": ["first", "second", "last"]})
    page.goto(f"workflows/{workflow_id}")
    expect(page.locator("#progress")).to_contain_text("2 of 3 succeeded")
    attempt = page.locator("#timeline .wf-attempt_failed")
    attempt.locator("summary").click()
    page.get_by_label("Signal name").press_sequentially("prin")

    ledger.open_gate()
    expect(page.locator("#wait")).to_contain_text("printed")
    expect(attempt.get_by_text("Traceback")).to_be_visible()
    page.keyboard.type("ted\n")
    expect(page.locator("#status")).to_have_text("Completed")


def test_a_stream_grows_on_the_page(shop, page):
    workflow_id = shop.queuety.workflow("essay").then(Draft).dispatch({"opening": MARKUP})
    page.goto(f"workflows/{workflow_id}")
    expect(page.locator("#stream pre")).to_have_text(MARKUP)
    ledger.open_gate()
    expect(page.locator("#stream pre")).to_have_text(f"{MARKUP} and the end")


def test_links_lead_to_a_child_and_back_and_the_buttons_steer(shop, page):
    child = shop.queuety.workflow("child").wait_for_signal("never")
    parent = shop.queuety.workflow("parent").parallel([child, ship]).dispatch()
    page.goto(f"workflows/{parent}")
    expect(page.locator("#progress")).to_contain_text("1 of 2 succeeded")
    page.locator("#children").get_by_role("link", name="child").click()
    press(page, "Pause")
    expect(page.locator("#status")).to_have_text("Paused")
    press(page, "Resume")
    expect(page.locator("#status")).to_have_text("Waiting for signal")
    page.get_by_role("link", name=f"#{parent}").click()
    expect(page.locator("h1")).to_contain_text("parent")

    page.once("dialog", lambda dialog: dialog.dismiss())
    press(page, "Cancel")
    assert shop.queuety.workflow_status(parent).finished_at is None
    page.once("dialog", lambda dialog: dialog.accept())
    press(page, "Cancel")
    expect(page.locator("#status")).to_have_text("Cancelled")


def test_html_is_shown_as_text(shop, page):
    flow = shop.queuety.workflow(MARKUP).wait_for_signal(MARKUP, name=MARKUP).then(refuse)
    workflow_id = flow.dispatch({MARKUP: "&lt;<em class=injected>"}, idempotency_key=MARKUP)

    def shows(*places):
        for place in places:
            expect(page.locator(place)).to_contain_text(MARKUP)
        expect(page.locator(".injected")).to_have_count(0)

    page.goto(f"workflows/{workflow_id}")
    shows("h1", "#steps", "#wait", "#state")
    expect(page.locator("#state dd")).to_have_text('"&lt;<em class=injected>"')
    page.get_by_label("Signal name").fill(MARKUP)
    page.get_by_label("Signal data").fill('"<em class=injected>"')
    press(page, "Send signal")
    shows("#error .wf-message", "#error .detail-code", "#timeline .wf-signal")

    page.goto("workflows")
    page.get_by_label("Name").fill(MARKUP)
    press(page, "Filter")
    expect(page.locator("tbody tr")).to_have_count(1)
    expect(page.get_by_label("Name")).to_have_value(MARKUP)
    shows("tbody .wf-error")
    page.goto(f"workflows?status={MARKUP.replace('&', '')}")
    expect(page.locator("#refusal")).to_contain_text("<em class=injected>")
