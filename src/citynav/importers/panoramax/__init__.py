"""Open street photographs from a Panoramax server, through its STAC API."""
