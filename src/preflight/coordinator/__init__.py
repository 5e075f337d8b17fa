"""The four steps: gather, connect, all-reduce, isolate. It decides what to measure, and leaves judging to the rules."""
