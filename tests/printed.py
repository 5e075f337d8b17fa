"""Reading the text that is printed for people."""

import re

_FAILURE = re.compile(r"^✗ (.+?): .*\n(?:    .*\n)*?    (?:blame: (\w+); )?check: ([\w.-]+)", re.M)


def problems(text):
    """The hosts, the blame and the first check of each failure."""
    return _FAILURE.findall(text)
