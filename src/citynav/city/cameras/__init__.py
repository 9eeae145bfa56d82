"""Bringing any camera's picture into the band that a city stores."""
