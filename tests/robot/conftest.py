from itertools import pairwise

import numpy as np
import pytest

from citynav.city.store import City


class Passes:
    """What a router reads of taught paths: a keyframe every 0.4 m along each list of corners."""

    def __init__(self, passes):
        rows = [
            (place.real, place.imag, np.angle(end - start), number)
            for number, corners in enumerate(passes)
            for start, end in pairwise(corners)
            for place in np.linspace(start, end, round(abs(end - start) / 0.4) + 1)
        ]
        self.poses, self.sequence = np.array(rows)[:, :3], np.array(rows)[:, 3].astype(int)

    def __len__(self):
        return len(self.poses)


@pytest.fixture
def make_block(make_city, monkeypatch):
    """A ring of 40 by 20 m about the origin, and a passage through its middle, taught so."""

    def make(*passes):
        xy_m = [(x, -10) for x in range(-20, 21, 10)] + [(20, 0)]
        xy_m += [(-x, -y) for x, y in xy_m] + [(0, 0)]
        links = [(i, (i + 1) % 12) for i in range(12)] + [(2, 12), (12, 8)]
        monkeypatch.setattr(City, "paths", lambda _: Passes(passes))
        return make_city(xy_m, links)

    return make


@pytest.fixture
def taught_block(make_block):
    """The ring each way, and the passage each way in passes of their own."""
    ring = [-20 - 10j, 20 - 10j, 20 + 10j, -20 + 10j, -20 - 10j]
    return make_block(ring, ring[::-1], [-10j, 10j], [10j, -10j])
