"""What other programs may rely on: the topics, their messages and the nodes' parameters."""
