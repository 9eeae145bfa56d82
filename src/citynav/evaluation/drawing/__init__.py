"""Pictures of cities and of agents in them."""
