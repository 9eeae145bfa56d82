"""Whatever chooses actions: the learned and mapped agents, the oracles and the heuristic."""
