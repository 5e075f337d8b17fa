"""Where the `preflight` command starts. Installed scripts import `main` from here, so it stays here."""

import gc
import sys

from preflight.cli import stopping

_COLLECTOR_THRESHOLDS = (100_000, 10, 100)  # imports and facts are many objects, and hardly any garbage


def main() -> None:
    gc.set_threshold(*_COLLECTOR_THRESHOLDS)
    with stopping.on_signals():
        from preflight.cli.commands import exit_code_of  # only now: the imports take long enough for a Ctrl-C

        code = exit_code_of(sys.argv[1:])
        gc.freeze()  # or Python collects them all as it exits
        sys.exit(code)
