"""The regions of Mirowski et al. (2018), appendix D."""

from typing import NamedTuple


class Region(NamedTuple):
    paper_nodes: int
    center: tuple[float, ...] | None = None
    depth: int | None = None
    bbox: tuple[float, ...] | None = None


REGIONS = {
    "wall-street": Region(6_917, (40.705510, -74.013589), 200),
    "nyu": Region(17_227, (40.731342, -73.996903), 200),
    "midtown": Region(16_185, (40.756889, -73.986147), 200),
    "central-park": Region(10_557, (40.773863, -73.971984), 200),
    "harlem": Region(14_589, (40.806379, -73.950124), 220),
    "london": Region(24_428, bbox=(51.500567, -0.139157, 51.526175, -0.080043)),
    "paris": Region(34_026, bbox=(48.839413, 2.2829247, 48.866578, 2.3653221)),
}
