"""Which nodes make a graph, and starting and supervising them."""
