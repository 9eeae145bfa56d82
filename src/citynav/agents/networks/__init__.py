"""The paper's networks, and their export."""
