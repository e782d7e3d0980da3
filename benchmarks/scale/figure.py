"""A measured value, and the bounds that it should keep to."""

from typing import NamedTuple


class Figure(NamedTuple):
    name: str
    value: float
    style: str = "{:,.0f}"
    at_least: float | None = None
    at_most: float | None = None

    @property
    def shown(self):
        return self.style.format(self.value)

    @property
    def row(self):
        """The name, the value, the target, and whether it is met."""
        targets = {}
        if self.at_least is not None:
            targets[f"at least {self.style.format(self.at_least)}"] = self.value >= self.at_least
        if self.at_most is not None:
            targets[f"at most {self.style.format(self.at_most)}"] = self.value <= self.at_most
        verdict = "yes" if all(targets.values()) else "**no**"
        return [self.name, self.shown, ", ".join(targets), verdict if targets else ""]


class Failure(NamedTuple):
    """Stands in for a figure that could not be measured."""

    name: str
    error: Exception

    @property
    def shown(self):
        return f"failed with {type(self.error).__name__}"

    @property
    def row(self):
        return [self.name, self.shown, "", "**no**"]
