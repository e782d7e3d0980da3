"""What one of `doctor`'s checks has found."""

from dataclasses import dataclass
from typing import Literal

from .output import without_passwords


@dataclass
class Finding:
    check: str
    status: Literal["ok", "warning", "failed", "skipped"]
    message: str
    fix: str | None = None

    def __post_init__(self) -> None:
        self.message = without_passwords(self.message)
