"""Tasks: the goals and rewards of agents that a world moves."""
