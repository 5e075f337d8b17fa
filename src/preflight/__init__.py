"""Says whether a distributed training job will run on these nodes, and whose fault it is if not.

The names in `__all__` are the Python API. Every module below this package is private, and may change.
"""

TYPE_CHECKING = False  # importing typing takes long enough for a Ctrl-C to land before the command can handle it
if TYPE_CHECKING:
    from preflight.api import Blame, Finding, Report, Status, UsageError, burn_in, check, load_report
    from preflight.guarding import guard

__all__ = ["Blame", "Finding", "Report", "Status", "UsageError", "burn_in", "check", "guard", "load_report"]


def __getattr__(name: str) -> object:
    """On first use, so that a command pays only for the modules that it needs."""
    if name not in __all__:
        raise AttributeError(name)
    from importlib import import_module

    return getattr(import_module("preflight.guarding" if name == "guard" else "preflight.api"), name)
