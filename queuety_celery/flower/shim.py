"""Puts the tab into Flower, which has no plugin API."""

import functools
import logging
import re
import sys
from pathlib import Path
from typing import Any

from ..client import Queuety

log = logging.getLogger("queuety_celery")

_BROKER_TAB = re.compile(r'<li class="nav-item">\s*<a [^>]*active_tab == \'broker\'.*?</li>', re.DOTALL)


def watch_for_flower() -> None:
    """Have the tab added when Flower starts, by which time the app and its modules are loaded.

    The `celery` command imports Flower before it imports any app, so nothing is imported here.
    """
    flower: Any = getattr(sys.modules.get("flower.app"), "Flower", None)
    if not (start := getattr(flower, "start", None)):
        return

    @functools.wraps(start)
    def start_with_tab(server: Any, *arguments: Any, **options: Any) -> Any:
        try:
            _add_tab(server)
        except Exception as error:
            log.warning("Flower runs without the Workflows tab, which is made for Flower 2.2: %r", error)
        return start(server, *arguments, **options)

    flower.start = start_with_tab


def _add_tab(server: Any) -> None:
    """All that can fail comes before the first change to the server."""
    from tornado.template import DictLoader

    from .handlers import routes

    folders = Path(server.settings["template_path"]), Path(__file__).with_name("templates")
    sources = {file.name: file.read_text("utf-8") for folder in folders for file in folder.glob("*.html")}
    if not (broker := _BROKER_TAB.search(sources["navbar.html"])):
        raise LookupError("its navigation bar has another form")
    tab = broker[0].replace("broker", "workflows").replace("Broker", "Workflows")
    sources["navbar.html"] = sources["navbar.html"].replace(broker[0], tab + broker[0])
    templates = DictLoader(sources)
    for name in "navbar.html", "workflows.html", "workflow.html":
        templates.load(name)

    prefix = f"/{server.options.url_prefix or ''}/".replace("//", "/").rstrip("/")
    # Tornado tries these before Flower's own routes, which end in a catch-all.
    server.add_handlers(".*", routes(Queuety.of(server.capp), prefix, read_only=server.options.read_only))
    server.settings["template_loader"] = templates
