"""Cutting an agent's views out of panoramas, at the nodes and between them."""
