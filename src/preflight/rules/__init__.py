"""Facts to findings, a module per family of checks. Nothing here does I/O, so saved facts can be judged again."""
