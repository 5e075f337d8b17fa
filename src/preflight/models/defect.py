"""A problem that a model knows of, for a rule to report."""

from typing import NamedTuple


class Defect(NamedTuple):
    """It has either a key of the table of causes, which knows the blame and the fix, or a fix of its own."""

    summary: str
    cause: str = ""
    fix: str = ""
    of_the_node: bool = False  # else it is the job's
