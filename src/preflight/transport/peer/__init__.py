"""For platforms that start the same command on every node: the instances find each other, and one leads."""
