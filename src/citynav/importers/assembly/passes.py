"""Sharing out the pictures of each node among the city's visits."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import networkx as nx
import numpy as np

from citynav.city.store import MAX_VISITS
from citynav.importers.assembly.appearance import Thumbnail
from citynav.importers.assembly.stops import Stops
from citynav.importers.assembly.streets import Streets
from citynav.importers.assembly.walks import runs

_MOST_OVERLAP = 0.4  # of a pass's bearings, that a visit may have already
_LEAST_REPEAT = 3  # nodes in a row; a walk that only crosses itself makes no visit
_SAME_PASS_STOPS = 3

Visit = dict[int, list[int]]
"""For each node that it covers, the rows of its pictures. The first gives the heading."""


class _Pass(NamedTuple):
    node: int
    rows: list[int]
    bearings: np.ndarray  # bool [64]


class _Filling:
    def __init__(self) -> None:
        self.passes: dict[int, list[_Pass]] = {}

    def takes(self, new: _Pass) -> bool:
        """Adds it, unless the node has its bearings here already."""
        had = np.any([each.bearings for each in self.passes.get(new.node, [])], axis=0)
        if (had & new.bearings).sum() > _MOST_OVERLAP * new.bearings.sum():
            return False
        self.passes.setdefault(new.node, []).append(new)
        return True


def share_out(
    stops: Stops,
    streets: Streets,
    nodes: np.ndarray,
    rows: np.ndarray,
    heading_deg: np.ndarray,
    thumbnails: Mapping[int, Thumbnail],
) -> list[Visit]:
    """The first visit covers all `nodes`. Each recording has others for what it shows again."""
    first, repeats = _Filling(), defaultdict[int, list[_Filling]](list)
    for each in _passes(stops, streets, nodes, rows, heading_deg, thumbnails):
        own = repeats[stops.shots.recording[each.rows[0]]]
        if not any(filling.takes(each) for filling in (first, *own)) and len(own) < MAX_VISITS:
            own.append(_Filling())
            own[-1].takes(each)
    links, ranked = streets.graph.to_networkx(), []
    for order, (recording, own) in enumerate(sorted(repeats.items())):
        for depth, filling in enumerate(own, start=order == 0):
            for piece in list(nx.connected_components(links.subgraph(filling.passes))):
                founders = [first.passes[node][0].rows[0] for node in piece]
                if len(piece) < _LEAST_REPEAT and all(stops.shots.recording[founders] == recording):
                    for node in piece:
                        del filling.passes[node]
            ranked += [(depth, recording, filling)] if filling.passes else []
    fillings = [first, *(filling for *_, filling in sorted(ranked, key=lambda each: each[:2]))]
    for surplus in fillings[MAX_VISITS:]:
        for each in (each for passes in surplus.passes.values() for each in passes):
            any(filling.takes(each) for filling in fillings[1:MAX_VISITS])
    return [
        {
            node: [row for each in passes for row in each.rows]
            for node, passes in sorted(filling.passes.items())
        }
        for filling in fillings[:MAX_VISITS]
    ]


def _passes(
    stops: Stops,
    streets: Streets,
    nodes: np.ndarray,
    rows: np.ndarray,
    heading_deg: np.ndarray,
    thumbnails: Mapping[int, Thumbnail],
) -> list[_Pass]:
    """By node, then in order. Stops that follow each other at one node are one pass."""

    def bearings(row: int) -> np.ndarray:
        shown = thumbnails[row].shown
        return np.roll(shown, round(heading_deg[row] * len(shown) / 360))

    pictures: dict[int, list[int]] = defaultdict(list)
    for row in rows.tolist():
        pictures[stops.owner[row]].append(row)
    at = np.flatnonzero(np.isin(streets.node, nodes))
    at, passes = at[np.argsort(streets.node[at], kind="stable")], []
    starts = (np.diff(streets.node[at]) != 0) | (np.diff(stops.walk[at]) != 0)
    for own in runs(at, np.r_[0, (starts | (np.diff(at) > _SAME_PASS_STOPS)).cumsum()]):
        node = int(streets.node[own[0]])
        lead, *others = sorted(own.tolist(), key=lambda stop: stop != streets.founder[node])
        taken = list(pictures[lead])
        had = np.any([bearings(row) for row in taken], axis=0)
        for row in (row for stop in others for row in pictures[stop]):
            if (had & (shown := bearings(row))).sum() <= _MOST_OVERLAP * shown.sum():
                taken.append(row)
                had |= shown
        passes.append(_Pass(node, taken, had))
    return passes
