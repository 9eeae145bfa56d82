"""The nodes between a robot's sensors and its wheels."""
