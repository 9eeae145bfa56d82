"""Making a source of a camera's shots, leaving out those that cannot serve."""

import logging
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from citynav.city.assembly.walks import directionless, glitches, link_shots
from citynav.city.cameras.pictures import PictureError
from citynav.city.geodesy import LocalFrame
from citynav.city.graph import StreetGraph
from citynav.city.parallel import in_parallel
from citynav.city.sources.recording import Shot
from citynav.city.sources.source import Picture, Pictures, Reading, Skipped, Source
from citynav.city.views.sizes import DEFAULT_BAND
from citynav.errors import CitynavError

_STRAY_M = 50_000.0


def source_of_shots(
    path: Path, shots: list[Shot], pictures: Pictures, how: Reading, skipped: Skipped
) -> Source:
    """Only shots that thinning keeps are decoded; where one is damaged, another takes its place."""

    def without(shots: list[Shot], find: Callable[[list[Shot]], list[int]], why: str) -> list[Shot]:
        rows = set(find(shots) if shots else [])
        for row in sorted(rows):
            skipped[why].append(shots[row].name)
        return [shot for row, shot in enumerate(shots) if row not in rows]

    def linked(shots: list[Shot]) -> tuple[list[Shot], StreetGraph]:
        shots = without(shots, directionless, "no heading, and no travel to take one from")
        if not shots:
            raise CitynavError("; ".join([f"{path} holds no usable panorama", *skipped.lines()]))
        graph = link_shots(shots, how.spacing)
        return shots, replace(graph, heading_deg=(graph.heading_deg + how.heading_offset) % 360)

    def checked_graph(shots: list[Shot], graph: StreetGraph) -> StreetGraph:
        seen: set[str] = set()
        while unseen := [name for name in graph.ids.tolist() if name not in seen]:
            seen.update(unseen)
            if faulty := _faulty(unseen, pictures, skipped):
                shots, graph = linked([shot for shot in shots if shot.name not in faulty])
        if thinned := len(shots) - len(graph):
            logging.getLogger(__name__).warning(
                f"left out {thinned:,} of {len(shots):,} shots as too close to others;"
                f" --spacing is {how.spacing:g} m"
            )
        return graph

    if how.heading == "travel":
        shots = [shot._replace(heading_deg=math.nan) for shot in shots]
    shots = without(shots, _strays, f"over {_STRAY_M / 1000:.0f} km from the others")
    shots, graph = linked(without(shots, glitches, "far off their walk"))
    return Source(graph, pictures, skipped, partial(checked_graph, shots, graph))


def _strays(shots: list[Shot]) -> list[int]:
    lat_deg, lng_deg = np.array([(shot.lat_deg, shot.lng_deg) for shot in shots]).T
    # The middle is a shot's own place: between two towns there may be none.
    middle = (abs(lat_deg - np.median(lat_deg)) + abs(lng_deg - np.median(lng_deg))).argmin()
    offsets_m = LocalFrame(lat_deg[middle], lng_deg[middle]).to_xy_m(lat_deg, lng_deg)
    return np.flatnonzero(np.linalg.norm(offsets_m, axis=1) > _STRAY_M).tolist()


def _faulty(names: list[str], pictures: Pictures, skipped: Skipped) -> set[str]:
    checks, faulty = (partial(_fault, job) for job in pictures(names)), set()
    for name, fault in zip(names, in_parallel(checks, len(names), "checking"), strict=True):
        if fault:
            skipped[fault].append(name)
            faulty.add(name)
    return faulty


def _fault(job: Picture) -> str | None:
    """Judged at one size, so that a city keeps the same nodes whatever view it is made for."""
    try:
        return None if job(DEFAULT_BAND).any() else "nothing to see near the horizon"
    except PictureError as error:
        return str(error)
