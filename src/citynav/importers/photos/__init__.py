"""Folders of photographs."""
