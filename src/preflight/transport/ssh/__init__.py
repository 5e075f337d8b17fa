"""SSH through fabric, made to behave as the user's own `ssh` does."""
