"""Getting the agent onto a node. A transport starts it there, and hands back its input and output."""
