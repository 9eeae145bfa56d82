"""OpenStreetMap's ways and relations, whichever format they came in."""

import math
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from decimal import ROUND_HALF_UP, Decimal
from itertools import zip_longest
from typing import Any, NamedTuple, Protocol

import numpy as np

Place = tuple[float, float]  # latitude and longitude
Element = dict[str, Any]
"""A node, way or relation with the keys of Overpass's JSON. Numbers may be text."""

_PER_DEG = 10**7  # OpenStreetMap's precision
_ON_A_WAY = -1  # as a version, so that the node's own position wins
_UNKNOWN = -(2**63)  # as an id, of a node with neither id nor position


class Way(Protocol):
    """It may be valid only until the next is taken."""

    @property
    def id(self) -> int: ...
    @property
    def tags(self) -> Mapping[str, str]: ...


class Relation(NamedTuple):
    id: int
    tags: dict[str, str]
    way_ids: list[int]


class OsmFile(Protocol):
    """What the file holds today: nothing deleted, and no earlier versions."""

    def ways(self) -> Iterator[Way]: ...

    def relations(self, *keys: str) -> Iterator[Relation]:
        """Those with one of the `keys` among their tags."""

    def node_ids(self, way: Way) -> Sequence[int]:
        """Several times quicker than `nodes`."""

    def nodes(self, way: Way) -> list[tuple[int, Place | None]]:
        """Each one's id and place, which is None where the file lacks it."""


@dataclass(slots=True)
class _Object:
    """A way with its nodes' ids, or a relation with its ways'."""

    id: int
    version: int  # 0 where the file gives none
    visible: bool
    tags: dict[str, str]
    refs: Sequence[int]


class MergedFile:
    """One map from elements that come in any order, more than once, or in several versions."""

    def __init__(self, elements: Iterable[Element]) -> None:
        self._ways: dict[int, _Object] = {}
        self._relations: dict[int, _Object] = {}
        self._member_nodes: dict[int, Sequence[int]] = {}
        # Arrays, as a dict would take five times the memory.
        self._keys, self._degrees = array("q"), array("d")
        for element in elements:
            self._add(element)
        self._index()
        for way_id, refs in self._member_nodes.items():
            way = self._ways.setdefault(way_id, _Object(way_id, 0, True, {}, refs))
            way.refs = way.refs if any(self._places(way.refs)) else refs

    def ways(self) -> Iterator[Way]:
        return (way for way in self._ways.values() if way.visible)

    def relations(self, *keys: str) -> Iterator[Relation]:
        for each in self._relations.values():
            if each.visible and any(key in each.tags for key in keys):
                yield Relation(each.id, each.tags, list(each.refs))

    def node_ids(self, way: Way) -> Sequence[int]:
        return self._ways[way.id].refs

    def nodes(self, way: Way) -> list[tuple[int, Place | None]]:
        refs = self.node_ids(way)
        return list(zip(refs, self._places(refs), strict=True))

    def _places(self, refs: Sequence[int]) -> list[Place | None]:
        rows = np.searchsorted(self._ids, refs, side="right") - 1
        known = (self._ids[rows] == refs).tolist()
        return [
            (lat, lng) if found and abs(lat) <= 90 and abs(lng) <= 180 else None
            for found, (lat, lng) in zip(known, self._lat_lng[rows].tolist(), strict=True)
        ]

    def _index(self) -> None:
        """Sorted by id and version, so that the last row of an id is the one that counts."""
        self._add_node(_UNKNOWN, 0, None)
        ids, versions = np.frombuffer(self._keys, np.int64).reshape(-1, 2).T
        order = np.lexsort((versions, ids))
        self._ids = ids[order]
        self._lat_lng = np.frombuffer(self._degrees).reshape(-1, 2)[order]
        del self._keys, self._degrees

    def _add(self, element: Element) -> None:
        kind, version = element.get("type"), int(element.get("version", 0))
        visible = element.get("visible", True)
        if kind == "node":
            if (place := _place(element)) or not visible:
                self._add_node(int(element["id"]), version, place if visible else None)
        elif kind in ("way", "relation"):
            refs = self._line(element) if kind == "way" else self._members(element)
            new = _Object(int(element["id"]), version, visible, element.get("tags", {}), refs)
            _merge(self._ways if kind == "way" else self._relations, new)

    def _add_node(self, node_id: int, version: int, place: Place | None) -> None:
        self._keys.extend((node_id, version))
        self._degrees.extend(place or (math.nan, math.nan))

    def _line(self, way: Element) -> Sequence[int]:
        """Its nodes' ids. The positions that `out geom` puts on the way are noted."""
        refs = array("q")
        for ref, point in zip_longest(way.get("nodes", ()), way.get("geometry", ())):
            place = _place(point) if point else None
            refs.append(_id_of(place) if ref is None else int(ref))
            if place:
                self._add_node(refs[-1], _ON_A_WAY, place)
        return refs

    def _members(self, relation: Element) -> list[int]:
        ways = [member for member in relation.get("members", ()) if member["type"] == "way"]
        for member in ways:
            if any(member.get("geometry", ())):
                self._member_nodes[int(member["ref"])] = self._line(member)
        return [int(member["ref"]) for member in ways]


def _merge(objects: dict[int, _Object], new: _Object) -> None:
    """A later version replaces an earlier. Copies of one add up, as `out skel` has no tags."""
    old = objects.setdefault(new.id, new)
    if old.version and new.version and old.version != new.version:
        objects[new.id] = new if new.version > old.version else old
    else:
        old.version, old.visible = old.version or new.version, old.visible and new.visible
        old.tags, old.refs = new.tags or old.tags, new.refs or old.refs


def _place(point: Element) -> Place | None:
    if point.get("lat") is None or point.get("lon") is None:
        return None
    return _rounded_deg(point["lat"]), _rounded_deg(point["lon"])


def _rounded_deg(given: str | float) -> float:
    """As osmium rounds, so that a map gives one city in every format."""
    degrees = float(given)
    if not abs(degrees) <= 180 or round(degrees * _PER_DEG) / _PER_DEG == degrees:
        return degrees + 0.0
    return int((Decimal(str(given)) * _PER_DEG).to_integral_value(ROUND_HALF_UP)) / _PER_DEG


def _id_of(place: Place | None) -> int:
    """For a node that has only its position: far below the ids that an editor gives."""
    if place is None or not (abs(place[0]) <= 90 and abs(place[1]) <= 180):
        return _UNKNOWN
    row, column = round((place[0] + 91) * _PER_DEG), round((place[1] + 180) * _PER_DEG)
    return -(row * 361 * _PER_DEG + column)
