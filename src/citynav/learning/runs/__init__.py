"""A run's settings and its folder: making one, opening one, and logging to it."""
