"""The tab's routes: two pages, the export, the buttons' calls, and /metrics."""

import asyncio
import json
import re
from collections.abc import Callable
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

from flower.views import BaseHandler
from flower.views.monitor import Metrics
from tornado.routing import URLSpec
from tornado.web import HTTPError, RequestHandler, StaticFileHandler, authenticated

from .. import codec
from ..client import Queuety
from ..errors import (
    ConfigurationError,
    DatabaseUnavailable,
    InvalidArgument,
    InvalidTransition,
    QueuetyError,
    WorkflowNotFound,
)
from ..store.tables.workflows import WorkflowStatus
from . import display, metrics, page
from .gateway import Gateway

_PAGE_SIZE = 50
_COUNT_PATIENCE = 0.15
_STATIC = str(Path(__file__).with_name("static"))
_HTTP_STATUS = {
    WorkflowNotFound: 404,
    InvalidTransition: 409,
    DatabaseUnavailable: 503,
    ConfigurationError: 503,
}


def routes(queuety: Queuety, prefix: str, *, read_only: bool) -> list[URLSpec]:
    gateway, root = Gateway(queuety), re.escape(prefix)
    shared = {"gateway": gateway, "read_only": read_only}
    return [
        URLSpec(rf"{root}/workflows", ListView, shared, name="workflows"),
        URLSpec(
            rf"{root}/workflows/static/(.*)", StaticFileHandler, {"path": _STATIC}, name="workflows_static"
        ),
        URLSpec(rf"{root}/workflows/([^/]+)", WorkflowView, shared, name="workflow"),
        URLSpec(rf"{root}/workflows/([^/]+)/export", ExportView, shared),
        URLSpec(rf"{root}/workflows/([^/]+)/([a-z]+)", ActionView, shared),
        URLSpec(rf"{root}/metrics", MetricsView, {"gateway": gateway}),
    ]


class TabHandler(BaseHandler):  # type: ignore[misc]
    def initialize(self, gateway: Gateway, read_only: bool) -> None:
        self.gateway, self.queuety, self.read_only = gateway, gateway.queuety, read_only

    def set_default_headers(self) -> None:
        super().set_default_headers()
        self.clear_header("Access-Control-Allow-Origin")  # No other site may read a state or a token.
        self.set_header("Cache-Control", "no-store")

    def prepare(self) -> None:
        options = self.application.options
        if not (options.basic_auth or options.auth or self.unauthenticated_api):
            self.refuse(
                401,
                "The Workflows tab is shut, because Flower has no login. Start Flower with --basic-auth "
                "or --auth, or set FLOWER_UNAUTHENTICATED_API=true to open it to all who can reach it.",
            )

    def check_xsrf_cookie(self) -> None:
        super().check_xsrf_cookie()
        RequestHandler.check_xsrf_cookie(self)  # Flower asks for the token only under OAuth.

    def log_exception(self, kind: Any, error: Any, traceback: Any) -> None:
        if not isinstance(error, QueuetyError):
            super().log_exception(kind, error, traceback)

    def write_error(self, status_code: int, **details: Any) -> None:
        _, error, _ = details.get("exc_info", (None, None, None))
        if isinstance(error, QueuetyError):
            self.refuse(_HTTP_STATUS.get(type(error), 400), str(error))
        elif status_code == 403:
            self.refuse(403, f"{error.get_message() or 'You are not logged in'}. Reload the page.")
        else:
            super().write_error(status_code, **details)

    def refuse(self, status_code: int, message: str) -> None:
        self.set_status(status_code)
        self.render("workflows_layout.html", refusal=display.clip(message, 2_000))

    def field(self, name: str) -> str | None:
        """As it was typed: Flower's own `get_argument` escapes."""
        return next(iter(self.get_arguments(name)), None) or None

    def get_template_namespace(self) -> dict[str, Any]:
        return {
            **super().get_template_namespace(),
            "display": display,
            "limits": page,
            "read_only": self.read_only,
            "refusal": None,
            "asset": self._asset,
            "clock": self._clock,
        }

    def _asset(self, name: str) -> str:
        version = StaticFileHandler.get_version({"static_path": _STATIC}, name)
        return f"{self.reverse_url('workflows_static', name)}?v={version}"

    def _clock(self, moment: datetime, form: str = "%Y-%m-%d %H:%M:%S %Z") -> str:
        return moment.astimezone(self.capp.timezone).strftime(form)


class ListView(TabHandler):
    @authenticated
    async def get(self) -> None:
        if workflow_id := self.field("id"):
            self.redirect(self.reverse_url("workflow", workflow_id.lstrip("#")))
            return
        filters = {name: self.field(name) for name in ("status", "name", "idempotency_key", "parent")}
        before = self.field("before")
        workflows, counts = await asyncio.gather(
            self.gateway.call(self.queuety.list_workflows, **filters, before=before, limit=_PAGE_SIZE + 1),
            self._counts(filters),
        )

        def link(**changes: object) -> str:
            query = urlencode({name: value for name, value in (filters | changes).items() if value})
            return f"{self.reverse_url('workflows')}?{query}".rstrip("?")

        self.render(
            "workflows.html",
            workflows=workflows[:_PAGE_SIZE],
            has_older=len(workflows) > _PAGE_SIZE,
            has_newer=bool(before),
            statuses=WorkflowStatus,
            counts=counts,
            filters=filters,
            link=link,
        )

    async def _counts(self, filters: dict[str, str | None]) -> dict[WorkflowStatus, int] | None:
        if filters["idempotency_key"] or filters["parent"]:
            return None
        return await self.gateway.counts(filters["name"]).latest(_COUNT_PATIENCE)


class WorkflowView(TabHandler):
    @authenticated
    async def get(self, workflow_id: str) -> None:
        older_than = self.get_argument("older_than", type=int)
        shown = await self.gateway.call(page.load, self.queuety, workflow_id, older_than)
        self.render("workflow.html", page=shown, workflow=shown.workflow, has_newer=bool(older_than))


class ExportView(TabHandler):
    @authenticated
    async def get(self, workflow_id: str) -> None:
        document = await self.gateway.call(lambda: json.dumps(self.queuety.export_workflow(workflow_id)))
        self.set_header("Content-Type", "application/json")
        self.set_header("Content-Disposition", f'attachment; filename="workflow-{int(workflow_id)}.json"')
        self.write(document)


class ActionView(TabHandler):
    @authenticated
    async def post(self, workflow_id: str, action: str) -> None:
        if self.read_only:
            self.refuse(403, "Flower was started with --read-only, so it changes no workflow.")
            return
        await self.gateway.call(self._call_for(action), workflow_id)
        self.redirect(self.reverse_url("workflow", workflow_id), status=303)

    def _call_for(self, action: str) -> Callable[[str], object]:
        queuety, data = self.queuety, self._data()
        answer = {"data": data, "question": self.field("question"), "step": self.field("step")}
        calls: dict[str, Callable[[str], object]] = {
            "pause": queuety.pause_workflow,
            "resume": queuety.resume_workflow,
            "retry": queuety.retry_workflow,
            "cancel": partial(queuety.cancel_workflow, cascade=bool(self.field("cascade"))),
            "approve": partial(queuety.approve_workflow, **answer),
            "reject": partial(queuety.reject_workflow, **answer),
            "input": partial(queuety.submit_workflow_input, **answer),
            "signal": partial(queuety.signal, name=self.field("name") or "", data=data),
        }
        if action not in calls:
            raise HTTPError(404)
        return calls[action]

    def _data(self) -> Any:
        try:
            return codec.parse_typed(self.field("data") or "null", "the form")
        except json.JSONDecodeError as error:
            raise InvalidArgument(f"The data is not JSON. {error}. Put text in double quotes.") from None


class MetricsView(Metrics):  # type: ignore[misc]
    def initialize(self, gateway: Gateway) -> None:
        self.gateway = gateway

    async def get(self) -> None:
        self.write(await metrics.exposition(self.gateway))
        await super().get()
