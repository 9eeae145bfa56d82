"""Putting a path into plain English, with a waypoint wherever there is something to say."""

from itertools import pairwise

import numpy as np

from citynav.city.geodesy import bearing_deg, wrap_deg
from citynav.envs.streetlearn.instructions.route import Route, Waypoint, plain_text
from citynav.envs.streetlearn.paths import Paths

_SIGHT_M = 8.0  # bearings are taken over at least this, as a junction's own links can be tiny
_STRAIGHT_DEG, _TURN_DEG, _SHARP_DEG = 30.0, 55.0, 135.0
_COMPASS = ("north", "northeast", "east", "southeast", "south", "southwest", "west", "northwest")


def describe(paths: Paths, nodes: list[int], max_instructions: int) -> Route:
    """The route along `nodes`, which ends early if it would take more instructions."""
    walk = _Walk(paths, nodes)
    stops = [0, *walk.decisions(), len(nodes) - 1][: max_instructions + 1]
    route = []
    for here, there in pairwise(stops):
        length_m = round(float(walk.along_m[there] - walk.along_m[here]), 1)
        end = " to your destination" if there == stops[-1] else ""
        text = f"{walk.order(here)} and go {_rounded_m(length_m)} m{end}."
        route.append(Waypoint(nodes[here], _heading(walk.out_deg[here]), length_m, text))
    goal, whole_m = stops[-1], round(float(walk.along_m[stops[-1]]), 1)
    return *route, Waypoint(nodes[goal], _heading(walk.in_deg[goal]), whole_m, "You have arrived.")


class _Walk:
    """A path's geometry. Its methods take a place along the path, and not a node."""

    def __init__(self, paths: Paths, nodes: list[int]) -> None:
        self._paths, self._nodes = paths, nodes
        xy_m = paths.graph.xy_m[nodes]
        self.along_m = np.append(0, np.linalg.norm(np.diff(xy_m, axis=0), axis=1).cumsum())
        self._after = np.searchsorted(self.along_m, self.along_m + _SIGHT_M).clip(0, len(nodes) - 1)
        self._before = (np.searchsorted(self.along_m, self.along_m - _SIGHT_M) - 1).clip(0)
        self.in_deg = bearing_deg(xy_m - xy_m[self._before])
        self.out_deg = bearing_deg(xy_m[self._after] - xy_m)
        self._turn_deg = wrap_deg(self.out_deg - self.in_deg)
        self._names = [plain_text(paths.street_name(a, b)) for a, b in pairwise(nodes)]

    def decisions(self) -> list[int]:
        """Where an instruction is due. Of several within sight, the sharpest turn stands."""
        chosen: list[int] = []
        inside = np.minimum(self.along_m, self.along_m[-1] - self.along_m) >= _SIGHT_M / 2
        due = (at for at in np.flatnonzero(inside).tolist() if self._verb(at))
        for at in sorted(due, key=lambda at: -abs(self._turn_deg[at])):
            if not any(self._before[at] < other < self._after[at] for other in chosen):
                chosen.append(at)
        return sorted(chosen)

    def order(self, at: int) -> str:
        name = self._names[self._after[at] - 1]
        if at == 0:
            verb, link = f"Head {_COMPASS[round(self.out_deg[0] / 45) % 8]}", "on"
        else:
            verb = self._verb(at)
            link = "to stay on" if name == self._names[self._before[at]] else "onto"
        return f"{verb} {link} {name}" if name else verb

    def _verb(self, at: int) -> str:
        """Empty where the way on is plain."""
        turn_deg = self._turn_deg[at]
        side = "right" if turn_deg > 0 else "left"
        if abs(turn_deg) >= _TURN_DEG:
            return f"Turn sharp {side}" if abs(turn_deg) >= _SHARP_DEG else f"Turn {side}"
        ends, exits_deg = self._paths.exits(self._nodes[at])
        if len(ends) > 2:
            if abs(turn_deg) >= _STRAIGHT_DEG:
                return f"Bear {side}"
            others_deg = wrap_deg(exits_deg[~np.isin(ends, self._nodes)] - self.in_deg[at])
            rivals_deg = others_deg[abs(others_deg) < _STRAIGHT_DEG]
            if len(rivals_deg):
                return _fork(turn_deg, rivals_deg)
        name = self._names[at]
        renamed = name != self._names[at - 1] and name != self._names[self._before[at]]
        return "Continue" if name and renamed and name == self._names[self._after[at] - 1] else ""


def _fork(turn_deg: float, rivals_deg: np.ndarray) -> str:
    if (rivals_deg > turn_deg).all():
        return "Keep left"
    return "Keep right" if (rivals_deg < turn_deg).all() else "Take the middle way"


def _heading(exact_deg: float) -> float:
    return round(float(exact_deg), 1) % 360


def _rounded_m(length_m: float) -> int:
    return max(round(length_m), 1) if length_m < 20 else round(length_m / 10) * 10
