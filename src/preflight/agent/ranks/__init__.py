"""The all-reduce: one process imports torch, and forks a rank whenever one is needed."""
