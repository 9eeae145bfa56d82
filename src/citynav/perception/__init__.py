"""From pixels to places: encoders, changes to views, cached features and the localiser."""
