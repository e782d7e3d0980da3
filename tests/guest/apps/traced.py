"""OpenTelemetry, set up as opentelemetry-instrumentation-celery says. Spans go to the ledger."""

from celery.signals import worker_process_init
from opentelemetry import trace
from opentelemetry.instrumentation.celery import CeleryInstrumentor
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor, SpanExporter, SpanExportResult

from queuety_celery import Queuety
from tests.guest import journey, shop
from tests.guest.support import make_app
from tests.support import ledger


class LedgerExporter(SpanExporter):
    def export(self, spans):
        for span in spans:
            ledger.note(
                "span",
                name=span.name,
                trace_id=f"{span.context.trace_id:x}",
                span_id=span.context.span_id,
                parent_id=span.parent and span.parent.span_id,
                status=span.status.status_code.name,
                exceptions=[event.attributes["exception.type"] for event in span.events],
            )
        return SpanExportResult.SUCCESS


@worker_process_init.connect(weak=False)
def start_web(**_):
    provider = TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(LedgerExporter()))
    trace.set_tracer_provider(provider)
    CeleryInstrumentor().instrument()


app = make_app("shop")
queuety = Queuety(app)
shop.add_tasks(app)
tracer = trace.get_tracer("shop")

flow = journey.define(app, queuety, lambda stop: tracer.start_span(f"visit {stop}").end())


def _request(call):
    """Return the call's result and the id of the trace that it was made in."""
    with tracer.start_as_current_span("request") as span:
        result = call()
        assert trace.get_current_span() is span
        return result, f"{span.get_span_context().trace_id:x}"


def send_ordinary_task():
    return _request(lambda: app.tasks["host.task"].delay().id)


def dispatch(handler):
    return _request(queuety.workflow("order").then(handler).dispatch)


def dispatch_journey():
    return _request(flow.dispatch)


def approve(workflow_id):
    return _request(lambda: queuety.approve_workflow(workflow_id))[1]
