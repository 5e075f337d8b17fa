"""Getting the agent onto a node. A transport starts `sh` there and hands back its input and output."""
