"""What a trainer offers to remote actors besides its announcement."""

from dataclasses import replace

from citynav.ros.interfaces.topics import FROZEN_WEIGHTS

DESCRIPTOR = replace(FROZEN_WEIGHTS, name="descriptor")
"""A pretrained encoder's first part, from which they compute the features that they train on."""
