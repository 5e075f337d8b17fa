"""Which switch each node or port is plugged into, from the files that sites already have."""
