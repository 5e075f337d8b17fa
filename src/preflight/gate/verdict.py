"""What a gate concludes, and how it says that it could not."""

from enum import Enum

from msgspec import Struct

from preflight.escaping import printable


class GateError(Exception):
    """Something that the gate needs is not working. The message is one line, and says nothing about the node."""


class Standing(str, Enum):
    FAILING = "fail"
    RECOVERING = "recovering"  # nothing fails now, but what did has not passed often enough
    UNKNOWN = "unknown"
    WARNING = "warn"
    HEALTHY = "pass"


class GateVerdict(Struct):
    standing: Standing
    summary: str
    check: str = ""
    fix: str | None = None

    @property
    def is_fit(self) -> bool:
        return self.standing in (Standing.HEALTHY, Standing.WARNING)

    @property
    def line(self) -> str:
        return printable(" ".join(f"{self.check} {self.summary}".split()))

    @property
    def line_with_fix(self) -> str:
        return f"{self.line}; fix: {printable(' '.join(self.fix.split()))}" if self.fix else self.line
