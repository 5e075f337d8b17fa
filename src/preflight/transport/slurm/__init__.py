"""Inside an allocation: one srun step starts every agent, and they dial back."""
