"""StreetLearn's games and observations, under its own names."""
