"""Everything that is printed passes through here, so that users' text stays text."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields, is_dataclass
from datetime import UTC, datetime
from enum import Enum
from time import monotonic
from typing import Any

import click
import msgspec
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from .. import codec

out = Console(markup=False, emoji=False, highlight=False)
err = Console(markup=False, emoji=False, highlight=False, stderr=True)

# Controls, line separators, whatever reorders text or hides in it, and halves of surrogate pairs.
_UNSAFE = re.compile(
    r"[\x00-\x1f\x7f-\x9f\u061c\u200b\u200e\u200f\u2028-\u202e\u2060-\u2069\ufeff\ud800-\udfff]"
)
_PASSWORD = re.compile(r"(://[^:/\s]*:)\S+(?=@)|((?:password|passwd)=)[^&\s]+", re.IGNORECASE)
_STYLES = {
    **dict.fromkeys(("completed", "done", "step_completed", "ok"), "green"),
    **dict.fromkeys(("failed", "attempt_failed", "cleanup_failed", "lease_lost"), "bold red"),
    **dict.fromkeys(("waiting", "waiting_for_signal", "waiting_for_workflows", "warning"), "yellow"),
    **dict.fromkeys(("paused", "cancelled", "compensated"), "magenta"),
    **dict.fromkeys(("pending", "skipped"), "dim"),
    "running": "cyan",
}
_SECONDS_BETWEEN_REPORTS = 2


def visible(value: object) -> str:
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], str(value))


def without_passwords(message: str) -> str:
    return _PASSWORD.sub(r"\1\2***", message)


def line(*parts: str | Text | tuple[str, str]) -> Text:
    """Join strings, (string, style) pairs and other lines."""
    text = Text()
    for part in parts:
        if isinstance(part, Text):
            text.append_text(part)
        else:
            words, style = part if isinstance(part, tuple) else (part, "")
            text.append(visible(words), style)
    return text


def coloured(status: str, words: str | None = None) -> Text:
    return line((status if words is None else words, _STYLES.get(status, "")))


def say(*lines: str | Text, console: Console = out) -> None:
    for each in lines:
        console.print(line(each), soft_wrap=True)


def complain(message: str) -> None:
    say(line(("Error: ", "bold red"), without_passwords(" ".join(message.split("\n")))), console=err)


def table(headings: Sequence[str], rows: Iterable[Sequence[str | Text]]) -> None:
    """Aligned in a terminal; for a pipe, one line a row, with tabs between the columns."""
    if not out.is_terminal:
        click.echo("\t".join(headings))
        for row in rows:
            click.echo("\t".join(line(cell).plain for cell in row))
        return
    *fixed, last = headings
    columns = [
        *(Column(heading, no_wrap=True, max_width=max(21, out.width // 4)) for heading in fixed),
        Column(last, overflow="fold"),
    ]
    drawn = Table(*columns, box=None, pad_edge=False, header_style="dim")
    for row in rows:
        drawn.add_row(*map(line, row))
    out.print(drawn)


def as_json(value: object, *, indent: int | None = None) -> str:
    """For people: a datetime has its zone's name, and an enum's member its own."""
    return json.dumps(codec.displayable(value), indent=indent, ensure_ascii=False)


def print_json(value: object, *, indent: int | None = 2) -> None:
    click.echo(json.dumps(codec.displayable(value, _for_scripts), indent=indent))


def _for_scripts(value: Any) -> codec.Json:
    if isinstance(value, Enum):
        return codec.displayable(value.value, _for_scripts)
    if isinstance(value, msgspec.Struct):
        return codec.displayable(msgspec.structs.asdict(value), _for_scripts)
    if is_dataclass(value):
        return codec.displayable(
            {each.name: getattr(value, each.name) for each in fields(value)}, _for_scripts
        )
    return msgspec.to_builtins(value, enc_hook=str)


@contextmanager
def counting(verb: str, total: int | None = None) -> Iterator[Callable[[int], None]]:
    """Show how far a long job is, on standard error: in place in a terminal, else a line now and then."""
    reported = monotonic()

    def update(done: int) -> None:
        nonlocal reported
        words = f"{verb} {done:,}{f' of {total:,}' if total else ''} so far"
        spinner.update(words)
        if not err.is_terminal and monotonic() - reported > _SECONDS_BETWEEN_REPORTS:
            reported = monotonic()
            say(words, console=err)

    with err.status("Starting") as spinner:
        yield update


def shortened(text: str, limit: int = 200) -> str:
    return text if len(text) <= limit else f"{text[:limit]}..."


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def span(seconds: float) -> str:
    for unit, length in (("d", 86_400), ("h", 3_600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.0f} {unit}"
    return f"{seconds:.0f} s"


def age(moment: datetime) -> float:
    return (datetime.now(UTC) - moment).total_seconds()


def relative(moment: datetime) -> str:
    seconds = age(moment)
    return f"{span(seconds)} ago" if seconds >= 0 else f"in {span(-seconds)}"


def when(moment: datetime) -> str:
    return f"{moment.astimezone():%Y-%m-%d %H:%M:%S %Z} ({relative(moment)})"
