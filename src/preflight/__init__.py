"""Says whether a distributed training job will run on these nodes, and whose fault it is if not."""
