"""One reason why torch's restricted loader refuses a file."""

from typing import NamedTuple


class Objection(NamedTuple):
    """Something about the file, or about the value at `place` in it."""

    predicate: str  # completes "it ...", as in "is a numpy scalar"
    remedy: str | None = None  # what to do instead, where no allowlist helps
    place: str = ""  # such as "logging.dice[0]"
    others: int = 0  # how many more values have the same fault

    @property
    def allowlist_helps(self) -> bool:
        return self.remedy is None

    @property
    def clause(self) -> str:
        """For example, "`logging.dice[0]` is a numpy scalar (and 2 more like it)"."""
        subject = f"`{self.place}`" if self.place else "it"
        if self.others:
            return f"{subject} {self.predicate} (and {self.others:,} more like it)"
        return f"{subject} {self.predicate}"
