"""The nodes that train an agent, or drive one in its simulator."""
