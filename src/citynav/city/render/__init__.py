"""Panoramas for streets that have no photographs: the scene, its light, and the renderer."""
