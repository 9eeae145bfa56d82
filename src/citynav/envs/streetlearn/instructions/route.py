"""A route: waypoints that each say how to get to the next, and then the goal."""

import re
from typing import NamedTuple


class Waypoint(NamedTuple):
    node: int
    heading_deg: float  # of its thumbnail, and of an agent that starts here
    length_m: float  # to the next waypoint; at the goal, of the whole route
    text: str


Route = tuple[Waypoint, ...]  # the start first and the goal last


def plain_text(text: str) -> str:
    """One line, with no tab to split a file's row and no bar to split an observation."""
    return re.sub(r"[\s\x00-\x1f\x7f-\x9f]+", " ", text).strip().replace("|", "/")
