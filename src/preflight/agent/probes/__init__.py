"""Probes read one part of a node. Each runs in a child process that can be abandoned."""
