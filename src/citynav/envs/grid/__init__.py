"""GridWorld: a board with a goal and moving obstacles, after jellyho's Simple-RL-Envs."""
