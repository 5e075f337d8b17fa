"""The burn-in: a forked process for each device, and one that reads the GPUs' sensors."""
