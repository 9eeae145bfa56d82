"""Timings, and the paper's experiments."""
