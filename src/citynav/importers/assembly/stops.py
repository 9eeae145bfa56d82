"""Stops: the places, about a spacing apart along each walk, at which pictures are taken up."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from citynav.city.geodesy import wrap_deg
from citynav.city.graph import SAME_PLACE_M
from citynav.importers.assembly.shots import Shots
from citynav.importers.assembly.unordered import chained
from citynav.importers.assembly.walks import (
    break_m,
    runs,
    steps_m,
    thinned,
    thinned_between_corners,
    travel_deg,
)

_SPIKE_DEG = 30.0
_NEW_SHARE = 0.5  # of a picture's span, by which a further one must be turned


@dataclass(frozen=True)
class Stops:
    """S stops, walk after walk, of N shots."""

    shots: Shots
    row: np.ndarray  # [S], the shot that gives each its place
    walk: np.ndarray  # [S]
    owner: np.ndarray  # [N], the stop that each shot is nearest along its walk, or -1
    links: np.ndarray  # [L, 2], stops that are linked though they are not in a row
    spacing_m: float

    def __len__(self) -> int:
        return len(self.row)

    @cached_property
    def xy_m(self) -> np.ndarray:
        return self.shots.xy_m[self.row]

    @cached_property
    def walks(self) -> list[np.ndarray]:
        return runs(np.arange(len(self)), self.walk)

    @cached_property
    def usual_m(self) -> float:
        """The usual distance from one stop to the next."""
        lengths_m = steps_m(self.xy_m)[np.diff(self.walk) == 0]
        return float(np.median(lengths_m)) if len(lengths_m) else self.spacing_m

    @cached_property
    def believable(self) -> np.ndarray:
        """Bool `[N]`: a heading that is no placeholder and no spike, or was taken standing."""
        return _is_believable(self.shots)

    def only(self, kept: np.ndarray, bridge: bool = False) -> "Stops":
        """Those of the mask `[S]`. With `bridge`, a walk goes on across a short gap."""
        stops, number = np.flatnonzero(kept), np.r_[np.where(kept, kept.cumsum() - 1, -1), -1]
        far = steps_m(self.xy_m[stops]) > (break_m(self.usual_m) if bridge else -1)
        ends = (np.diff(self.walk[stops]) != 0) | ((np.diff(stops) > 1) & far)
        walk, links = np.r_[0, ends.cumsum()][: len(stops)], number[self.links]
        links = links[(links >= 0).all(axis=1)]
        return replace(self, row=self.row[stops], walk=walk, owner=number[self.owner], links=links)

    def nearest_first(self, rows: np.ndarray) -> np.ndarray:
        """Those shots, by stop, and then by their distance from it."""
        own = self.row[self.owner[rows]]
        distance_m = np.hypot(*(self.shots.xy_m[rows] - self.shots.xy_m[own]).T)
        return rows[np.lexsort((abs(rows - own), distance_m, self.owner[rows]))]

    def main_rows(self, usable: np.ndarray) -> np.ndarray:
        """At each stop, each camera's nearest shot of the mask `[N]`; by stop, nearest first."""
        rows = self.nearest_first(np.flatnonzero(usable & (self.owner >= 0)))
        return rows[np.sort(np.unique(self.slot(rows), return_index=True)[1])]

    def slot(self, rows: np.ndarray) -> np.ndarray:
        """A number that the shots of one camera at one stop share."""
        return self.shots.camera[rows] * (len(self) + 1) + self.owner[rows]

    def turned_rows(self, main: np.ndarray) -> np.ndarray:
        """Further flat shots at the stops, which face where the `main` ones do not."""
        shots = self.shots
        faced: dict[int, list[float]] = {}
        for slot, deg in zip(self.slot(main).tolist(), shots.heading_deg[main], strict=True):
            faced[slot] = [deg]
        rows = np.flatnonzero((self.owner >= 0) & (shots.span_deg < 360) & self.believable)
        rows = rows[np.isin(self.slot(rows), list(faced))]
        first_deg = np.array([faced[slot][0] for slot in self.slot(rows).tolist()])
        turn_deg = abs(wrap_deg(shots.heading_deg[rows] - first_deg))
        rows, found = self.nearest_first(rows[turn_deg > _NEW_SHARE * shots.span_deg[rows]]), []
        for row, slot in zip(rows.tolist(), self.slot(rows).tolist(), strict=True):
            deg, least_deg = shots.heading_deg[row], _NEW_SHARE * shots.span_deg[row]
            if all(abs((deg - other + 180) % 360 - 180) > least_deg for other in faced[slot]):
                faced[slot].append(deg)
                found.append(row)
        return np.array(found, int)

    def travel_deg(self, rows: np.ndarray) -> np.ndarray:
        """The direction of travel at those shots; NaN where their order is unknown."""
        wanted, found_deg = np.zeros(len(self.shots), bool), np.full(len(self.shots), np.nan)
        wanted[rows] = True
        for walk in self.shots.walks():
            at = np.flatnonzero(wanted[walk])
            found_deg[walk[at]] = travel_deg(self.shots.xy_m[walk], at)
        return found_deg[rows]

    def ahead_deg(self, rows: np.ndarray, middle_deg: np.ndarray) -> np.ndarray:
        """Where a robot would look in those shots: along a sphere's travel, or at the middle."""
        travel_deg = self.travel_deg(rows)
        is_sphere = (self.shots.span_deg[rows] == 360) & np.isfinite(travel_deg)
        return np.where(is_sphere, travel_deg, middle_deg)


def stops_of(shots: Shots, spacing_m: float) -> Stops:
    owner, chains, links = np.empty(len(shots), int), [], []
    for walk in shots.walks():
        along_m = np.r_[0, steps_m(shots.xy_m[walk]).cumsum()]
        is_taught = (shots.error_m[walk] == 0).mean() > 0.9 and along_m[-1] > spacing_m > 0
        kept = (thinned_between_corners if is_taught else thinned)(shots.xy_m[walk], spacing_m)
        if shots.span_deg[walk[0]] < 360:
            # Flat pictures from one spot are one stop, at the first of them.
            kept = np.unique(along_m.searchsorted(along_m[kept]))
        owner[walk] = walk[
            kept[((along_m[kept][1:] + along_m[kept][:-1]) / 2).searchsorted(along_m)]
        ]
        owner[walk[kept]] = walk[kept]
        chains.append(walk[kept])
    untimed = np.flatnonzero(np.isnan(shots.time_s))
    for rows in runs(untimed, shots.recording[untimed]):
        found = chained(shots.xy_m[rows], spacing_m)
        owner[rows] = rows[found.owner]
        chains += [rows[chain] for chain in found.chains]
        links += [rows[list(link)] for link in found.links]
    chains.sort(key=lambda chain: shots.recording[chain[0]])
    row, stop = np.concatenate(chains), np.empty(len(shots), int)
    stop[row] = np.arange(len(row))
    walk = np.repeat(np.arange(len(chains)), [len(chain) for chain in chains])
    return Stops(
        shots, row, walk, stop[owner], stop[np.array(links, int).reshape(-1, 2)], spacing_m
    )


def _is_believable(shots: Shots) -> np.ndarray:
    order = np.lexsort((shots.time_s, shots.camera))
    heading_deg = shots.heading_deg[order]
    turn_deg = np.pad(wrap_deg(np.diff(heading_deg)), 1)
    into_deg, out_deg = turn_deg[:-1], turn_deg[1:]
    spike = (into_deg * out_deg < 0) & (np.minimum(abs(into_deg), abs(out_deg)) > _SPIKE_DEG)
    moved_m = np.pad(steps_m(shots.xy_m[order]), 1, constant_values=np.inf)
    standing = np.minimum(moved_m[:-1], moved_m[1:]) < SAME_PLACE_M / 10
    believable = np.empty(len(shots), bool)
    believable[order] = standing | np.isnan(shots.time_s[order]) | ~(spike | (heading_deg == 0))
    return believable & ~np.isnan(shots.heading_deg)
