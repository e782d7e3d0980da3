"""The settings, and the order in which their sources win."""

import os
from collections.abc import Mapping
from datetime import timedelta
from difflib import get_close_matches
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from .errors import ConfigurationError

_Period = Annotated[float, Meta(gt=0, le=86_400)]


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    database_url: str | None = None
    table_prefix: Annotated[str, Meta(pattern=r"\A[A-Za-z_][A-Za-z0-9_]{0,39}\Z")] = "queuety_"
    lease_seconds: _Period = 30.0
    reconcile_seconds: _Period = 5.0
    burst_seconds: Annotated[float, Meta(ge=0, le=60)] = 0.1
    max_state_bytes: Annotated[int, Meta(gt=1)] = 8 * 2**20
    retention_days: Annotated[float, Meta(gt=0, le=36_500)] | None = None

    def __repr__(self) -> str:
        # The URL holds a password.
        shown = (f"{name}={getattr(self, name)!r}" for name in self.__struct_fields__[1:])
        return f"Settings({', '.join(shown)})"


def check_names(keywords: Mapping[str, object]) -> None:
    known = Settings.__struct_fields__
    for name in keywords.keys() - known:
        close = get_close_matches(name, known, 1, cutoff=0.5)
        advice = f"Did you mean {close[0]}?" if close else f"The settings are {', '.join(known)}."
        raise ConfigurationError(f"There is no setting {name!r}. {advice}")


def read_settings(keywords: Mapping[str, Any], celery_config: Mapping[str, Any]) -> Settings:
    """Take each setting from the keywords, else the environment, else Celery's configuration."""
    values = {}
    for field in msgspec.structs.fields(Settings):
        variable = f"QUEUETY_{field.name.upper()}"
        sources = {
            f"{field.name}=": keywords.get(field.name),
            variable: os.environ.get(variable) or None,
            variable.lower(): celery_config.get(variable.lower()),
        }
        for source, value in sources.items():
            if value is not None:
                values[field.name] = _convert(field, source, value)
                break
    return Settings(**values)


def _convert(field: msgspec.structs.FieldInfo, source: str, value: Any) -> Any:
    if isinstance(value, timedelta):
        value /= timedelta(days=1) if field.name.endswith("_days") else timedelta(seconds=1)
    elif hasattr(value, "render_as_string"):
        value = value.render_as_string(hide_password=False)
    try:
        return msgspec.convert(value, field.type, strict=False)
    except msgspec.ValidationError as error:
        given = type(value).__name__ if field.name == "database_url" else repr(value)
        raise ConfigurationError(
            f"The setting {field.name} (from {source}) cannot be {given}. {error}."
        ) from None
