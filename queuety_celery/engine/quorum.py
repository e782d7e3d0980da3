"""When enough have answered: one rule for items, signals and dependencies."""

from typing import NamedTuple

from ..definition.options import ForEachMode, WaitMode


class Quorum(NamedTuple):
    need: int | None  # None: all must end, no matter how.
    total: int

    @classmethod
    def of(cls, mode: ForEachMode | WaitMode, quorum: int | None, total: int) -> "Quorum":
        needs = {"all": total, "any": 1, "first_success": 1, "quorum": quorum, "all_settled": None}
        return cls(needs[mode.value], total)

    def verdict(self, succeeded: int, failed: int) -> bool | None:
        """True once it is reached, False once it is out of reach, and None until then."""
        if self.need is None:
            return True if succeeded + failed == self.total else None
        if succeeded >= self.need:
            return True
        return False if self.total - failed < self.need else None
