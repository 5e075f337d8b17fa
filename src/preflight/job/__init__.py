"""What the user means to run: hosts, variables, and what to expect of the nodes."""
