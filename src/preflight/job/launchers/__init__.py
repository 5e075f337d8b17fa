"""Reading the job from the command that launches it."""
