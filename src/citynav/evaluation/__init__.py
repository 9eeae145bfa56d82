"""Scoring agents, and showing what they do."""
