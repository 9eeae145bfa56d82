"""OpenStreetMap's PBF files, which osmium streams."""

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import osmium

from citynav.importers.osm.elements import OsmFile, Place, Relation, Way
from citynav.importers.osm.merged import Element, MergedFile
from citynav.importers.osm.pbf_blocks import check_blocks

_KINDS = {"n": "node", "w": "way", "r": "relation"}


def open_pbf(path: Path) -> OsmFile:
    check_blocks(path)
    # Absolute, since osmium would download a name such as http:city.pbf.
    file = osmium.io.File(str(path.absolute()), "pbf")
    with osmium.io.Reader(file, osmium.osm.NOTHING) as reader:
        header = reader.header()
    if header.has_multiple_object_versions:
        return MergedFile(map(_element, osmium.FileProcessor(file)))
    features = {header.get(f"pbf_optional_feature_{index}") for index in range(8)}
    return _StreamedFile(file, has_places_on_ways="LocationsOnWays" in features)


class _StreamedFile:
    def __init__(self, file: osmium.io.File, has_places_on_ways: bool) -> None:
        self._file, self._locations = file, None
        if not has_places_on_ways:
            self._locations = osmium.NodeLocationsForWays(osmium.index.create_map("flex_mem"))
            self._locations.ignore_errors()
            with osmium.io.Reader(file, osmium.osm.NODE) as reader:
                osmium.apply(reader, self._locations)

    def ways(self) -> Iterator[Way]:
        found: Any = osmium.FileProcessor(self._file, osmium.osm.WAY)
        if self._locations:
            found = found.with_filter(self._locations)
        return (way for way in found if way.visible)

    def relations(self, *keys: str) -> Iterator[Relation]:
        found: Any = osmium.FileProcessor(self._file, osmium.osm.RELATION)
        for each in found.with_filter(osmium.filter.KeyFilter(*keys)):
            if each.visible:
                way_ids = [member.ref for member in each.members if member.type == "w"]
                yield Relation(each.id, dict(each.tags), way_ids)

    def node_ids(self, way: Any) -> list[int]:
        return [node.ref for node in way.nodes]

    def nodes(self, way: Any) -> list[tuple[int, Place | None]]:
        return [(node.ref, self._place(node)) for node in way.nodes]

    def _place(self, node: Any) -> Place | None:
        if node.location.valid():
            return node.lat, node.lon
        return self._drawn.get(node.ref) if node.ref < 0 else None

    @cached_property
    def _drawn(self) -> dict[int, Place]:
        """Nodes added in an editor: their ids are negative, which osmium's index does not hold."""
        nodes: Any = osmium.FileProcessor(self._file, osmium.osm.NODE)
        return {n.id: (n.lat, n.lon) for n in nodes if n.id < 0 and n.location.valid()}


def _element(each: Any) -> Element:
    element = {"type": _KINDS[each.type_str()], "id": each.id, "tags": dict(each.tags)}
    element |= {"version": each.version, "visible": each.visible}
    if each.is_way():
        element["nodes"] = [node.ref for node in each.nodes]
    elif each.is_relation():
        element["members"] = [{"type": _KINDS[m.type], "ref": m.ref} for m in each.members]
    elif each.location.valid():
        element |= {"lat": each.lat, "lon": each.lon}
    return element
