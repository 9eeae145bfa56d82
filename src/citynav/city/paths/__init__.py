"""Taught paths: where a robot was driven, and the pictures by which it drives there again."""
