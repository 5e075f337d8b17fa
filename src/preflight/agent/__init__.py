"""Everything that runs on a node.

This package is shipped to nodes under another top-level name, so it uses relative imports only, imports nothing
above itself, and keeps to Python 3.8. It observes and never judges.
"""
