"""OpenStreetMap's streets and buildings."""
