"""Standard output and error that never raise, so that no command has to expect a full disk or a closed pipe."""

import io
import os
import sys
from typing import Any, TextIO

from preflight.escaping import printable


class UnfailingFile(io.FileIO):
    """It keeps the first error, and drops all that is written from then on."""

    error: OSError | None = None

    def write(self, data: Any) -> int:
        if not self.error:
            try:
                return os.write(self.fileno(), data)
            except OSError as error:
                self.error = error
        return len(data)


def make_unfailing() -> UnfailingFile:
    """Returns what is beneath standard output."""
    sys.stdout, output = _reopened(sys.stdout, errors="replace")
    sys.stderr, _ = _reopened(sys.stderr, errors="backslashreplace")
    return output


def _reopened(stream: TextIO | None, errors: str) -> tuple[TextIO, UnfailingFile]:
    """Python gives None for a stream that the caller closed."""
    file = UnfailingFile(stream.fileno(), "w", closefd=False) if stream else UnfailingFile(os.devnull, "w")
    encoding = stream.encoding if stream else "utf-8"
    return io.TextIOWrapper(io.BufferedWriter(file), encoding, errors, line_buffering=True), file


def complain(message: str) -> None:
    print(f"preflight: {printable(message)}", file=sys.stderr)
