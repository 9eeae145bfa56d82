"""Which ways along a city's streets were seen, in any of its visits, and what to record next."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from citynav.city.geodesy import bearing_deg, wrap_deg
from citynav.city.graph import SAME_PLACE_M
from citynav.city.store import City
from citynav.city.visits import Visit

_STRAIGHT_ON_DEG = 35.0
_STRETCHES = 5
_POINTS = ("north", "north-east", "east", "south-east", "south", "south-west", "west", "north-west")


class Coverage:
    """A way is a link in one direction: first each of the graph's E edges, then each reversed.

    It was seen if the view along it from its first node was.
    """

    def __init__(self, city: City, visits: Sequence[Visit]) -> None:
        self._graph, self._visits = city.graph, visits
        self._layers: list[City | Visit] = [city, *visits]
        self.start, self.end = np.concatenate([city.graph.edges, city.graph.edges[:, ::-1]]).T
        offset_m = city.graph.xy_m[self.end] - city.graph.xy_m[self.start]
        self.length_m, self.way_deg = np.linalg.norm(offset_m, axis=1), bearing_deg(offset_m)
        self._is_street = self.length_m >= SAME_PLACE_M
        self._seen = self._has_seen(self.start, self.way_deg) | ~self._is_street
        self.ways_seen = self._seen.reshape(2, -1).sum(axis=0)  # [E], from 0 to 2

    def summary(self) -> dict[str, Any]:
        """As `city info --json` prints it."""
        return {
            "visits": len(self._layers),
            "visit_coverage": {
                str(number): coverage
                for number, coverage in enumerate([1.0, *(v.coverage for v in self._visits)], 1)
            },
            "nodes_seen": _shares(self._ways_at_nodes(), np.ones(len(self._graph))),
            "street_length_seen": _shares(self.ways_seen, self.length_m[: len(self.ways_seen)]),
            "record_next": [self._describe(ways) for ways in self.stretches()],
        }

    def stretches(self) -> list[list[int]]:
        """The longest runs of ways that were not seen though their reverse was, longest first."""
        missing = np.flatnonzero(~self._seen & (np.tile(self.ways_seen, 2) == 1)).tolist()
        leaving, onward = defaultdict(list), {}
        for way in missing:
            leaving[self.start[way]].append(way)
        for way in missing:
            others = leaving[self.end[way]]
            turn_deg = abs(wrap_deg(self.way_deg[others] - self.way_deg[way]))
            is_bend = self._graph.degree[self.end[way]] == 2
            if others and (is_bend or turn_deg.min() < _STRAIGHT_ON_DEG):
                onward[way] = others[turn_deg.argmin()]
        left, followed, found = set(missing), set(onward.values()), []
        for first in sorted(missing, key=followed.__contains__):  # a ring starts anywhere
            ways, way = [], first
            while way in left:
                left.remove(way)
                ways.append(way)
                way = onward.get(way, -1)
            found += [ways] if ways else []
        return sorted(found, key=lambda ways: -self.length_m[ways].sum())[:_STRETCHES]

    def _has_seen(self, nodes: np.ndarray, towards_deg: np.ndarray) -> np.ndarray:
        return np.any([each.has_seen(nodes, towards_deg) for each in self._layers], axis=0)

    def _ways_at_nodes(self) -> np.ndarray:
        """`[N]`: 2 if the view along each of a node's links was seen, 1 if some, and 0 if none.

        A dead end's street is taken to go on, and a node with no link to lie along its heading.
        """
        count = len(self._graph)
        node, way_deg = self.start[self._is_street], self.way_deg[self._is_street]
        alone = np.setdiff1d(np.arange(count), node)
        node, way_deg = np.r_[node, alone], np.r_[way_deg, self._graph.heading_deg[alone]]
        ends = np.bincount(node)[node] == 1
        node, way_deg = np.r_[node, node[ends]], np.r_[way_deg, way_deg[ends] + 180]
        seen = np.bincount(node, self._has_seen(node, way_deg), count)
        return (seen > 0).astype(int) + (seen == np.bincount(node))

    def _describe(self, ways: list[int]) -> dict[str, Any]:
        graph, first, last = self._graph, self.start[ways[0]], self.end[ways[-1]]
        names = [] if graph.street_name is None else np.tile(graph.street_name, 2)[ways].tolist()
        setting_out_deg = float(self.way_deg[ways[0]])
        return {
            "from": [round(float(each[first]), 6) for each in (graph.lat_deg, graph.lng_deg)],
            "to": [round(float(each[last]), 6) for each in (graph.lat_deg, graph.lng_deg)],
            "length_m": round(float(self.length_m[ways].sum()), 1),
            "bearing_deg": round(setting_out_deg) % 360,
            "direction": _POINTS[round(setting_out_deg / 45) % 8],
            "street": ", ".join(dict.fromkeys(filter(None, names))) or None,
        }


def _shares(ways: np.ndarray, weight: np.ndarray) -> dict[str, float]:
    sums = np.bincount(ways, weight, 3)
    none, one, both = sums / max(sums.sum(), 1e-9)
    return {"both_ways": float(both), "one_way": float(one), "not_at_all": float(none)}
