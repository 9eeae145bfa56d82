"""Buildings' outlines, heights and colours from OpenStreetMap."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import shapely
from PIL import ImageColor

from citynav.city.graph import StreetGraph
from citynav.city.render.buildings import SKYLINE_M, Building
from citynav.files import reading
from citynav.importers.osm.file import OsmFile, open_osm
from citynav.importers.source import Skipped
from citynav.progress import progress_bar

_KEYS = ("building", "building:part")
_WITHOUT_WALLS = {"no", "roof", "carport"}
_LEVEL_M, _FOOT_M, _MAX_HEIGHT_M = 3.2, 0.3048, 1000.0
_AMOUNT = re.compile(r"\s*(\d+(?:[.,]\d+)?)\s*(ft|feet|')?", re.IGNORECASE)


def read_buildings(path: Path, graph: StreetGraph, skipped: Skipped) -> list[Building]:
    """The buildings within sight of the graph's box, in its frame."""
    sight = shapely.box(*graph.xy_m.min(axis=0) - SKYLINE_M, *graph.xy_m.max(axis=0) + SKYLINE_M)
    buildings = []
    with reading(path):
        # By name, since files that were joined hold a building twice.
        shapes = dict(_shapes(open_osm(path), graph, sight))
        for name, (tags, lines) in shapes.items():
            # An even-odd fill needs no roles, and joins rings that come in several ways.
            outline = shapely.build_area(shapely.node(shapely.MultiLineString(lines)))
            if outline.is_empty:
                skipped["buildings whose outlines do not close"].append(name)
            else:
                is_part = tags.get("building", "no") == "no"
                buildings.append(Building(outline, height_m(tags), _rgb(tags), is_part))
    return buildings


def height_m(tags: Mapping[str, str]) -> float | None:
    """The height that `height` gives in metres or feet, or else that of the levels."""
    height = _amount(tags.get("height", ""))
    if not height and (levels := _amount(tags.get("building:levels", ""))):
        height = (levels + _amount(tags.get("roof:levels", ""))) * _LEVEL_M + 1
    return height if 0 < height <= _MAX_HEIGHT_M else None


def _shapes(
    file: OsmFile, graph: StreetGraph, sight: shapely.Geometry
) -> Iterator[tuple[str, tuple[dict[str, str], list[shapely.LineString]]]]:
    """The name, tags and lines of each building, be it one way or a multipolygon."""
    relations = [
        (f"relation {each.id}", each.tags, each.refs)
        for each in file.relations(*_KEYS)
        if each.tags.get("type") == "multipolygon" and _stands(each.tags)
    ]
    members: dict[int, list] = {ref: [] for _, _, refs in relations for ref in refs}
    for way in progress_bar(file.ways(), "reading buildings", unit=" ways"):
        stands = _stands(way.tags)
        if not (stands or way.id in members):
            continue
        places = np.array([place for _, place in file.nodes(way) if place])
        if len(places) < 2:
            continue
        line = shapely.LineString(graph.frame.to_xy_m(*places.T))
        if way.id in members:
            members[way.id] = [line]
        if stands and sight.intersects(line):
            yield f"way {way.id}", (dict(way.tags), [line])
    for name, tags, refs in relations:
        lines = [line for ref in refs for line in members[ref]]
        if any(map(sight.intersects, lines)):
            yield name, (tags, lines)


def _stands(tags: Mapping[str, str]) -> bool:
    if all(tags.get(key, "no") in _WITHOUT_WALLS for key in _KEYS):
        return False
    sunk = tags.get("layer", "").startswith("-") and height_m(tags) is None
    return not sunk and tags.get("location") != "underground"


def _amount(text: str) -> float:
    match = _AMOUNT.match(re.sub(r",(?=\d{3})", "", text))
    return float(match[1].replace(",", ".")) * (_FOOT_M if match[2] else 1) if match else 0.0


def _rgb(tags: Mapping[str, str]) -> tuple[float, ...] | None:
    try:
        rgb = ImageColor.getrgb(tags["building:colour"])[:3]
    except (KeyError, ValueError):
        return None
    return tuple(np.clip(rgb, 0, 255) / 255)
