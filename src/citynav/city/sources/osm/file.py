"""Reading ways and their positions from an OpenStreetMap file, in whatever order it has them."""

import bz2
import gzip
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any
from xml.parsers import expat

import osmium

from citynav.city.sources.osm.pbf_cuts import check_whole
from citynav.errors import CitynavError
from citynav.progress import progress_bar

CREDIT = "Map data © OpenStreetMap contributors (ODbL)"
MAX_FILE_BYTES = 1_000_000_000
_FORMATS = {".pbf": "pbf", ".osm": "osm", ".osm.bz2": "osm.bz2", ".osm.gz": "osm.gz"}

Place = tuple[float, float]  # latitude and longitude


def is_osm(path: Path) -> bool:
    return path.name.lower().endswith(tuple(_FORMATS))


def checked_format(path: Path) -> str:
    """Osmium's name for the file's format. Nothing is read."""
    if not is_osm(path):
        raise CitynavError(f"{path} is not an OpenStreetMap file ({', '.join(_FORMATS)})")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise CitynavError(
            f"{path} is larger than the {MAX_FILE_BYTES / 1e9:g} GB allowed:"
            " cut the city out with `osmium extract`"
        )
    return next(form for end, form in _FORMATS.items() if path.name.lower().endswith(end))


class OsmFile:
    def __init__(self, path: Path) -> None:
        form = checked_format(path)
        # Absolute, since osmium would download a name such as http:city.osm.
        self._file = osmium.io.File(str(path.absolute()), form)
        if form == "pbf":
            check_whole(path, self._file)
        self._deleted = _deleted_in_editor(path) if form != "pbf" else set()
        self._locations = osmium.NodeLocationsForWays(osmium.index.create_map("flex_mem"))
        self._locations.ignore_errors()
        with osmium.io.Reader(self._file, osmium.osm.NODE) as reader:
            osmium.apply(reader, self._locations)

    def relations(self, *keys: str) -> Iterator[Any]:
        """Those with one of the `keys`. Like ways, each is valid only until the next is taken."""
        found: Any = osmium.FileProcessor(self._file, osmium.osm.RELATION)
        return (
            each
            for each in found.with_filter(osmium.filter.KeyFilter(*keys))
            if self._is_there("relation", each)
        )

    def lacks_its_relations(self) -> bool:
        """Whether there are none, though a way with no tags can only be meant for one."""
        if any(True for _ in osmium.FileProcessor(self._file, osmium.osm.RELATION)):
            return False
        return not all(way.tags for way in osmium.FileProcessor(self._file, osmium.osm.WAY))

    def ways(self, doing: str) -> Iterator[Any]:
        found = osmium.FileProcessor(self._file, osmium.osm.WAY).with_filter(self._locations)
        return (
            way for way in progress_bar(found, doing, unit=" ways") if self._is_there("way", way)
        )

    def places(self, way: Any) -> list[Place | None]:
        """Of each of its nodes; None for one that the file lacks."""
        return [
            (node.lat, node.lon)
            if node.location.valid()
            else self._drawn.get(node.ref)
            if node.ref < 0
            else None
            for node in way.nodes
        ]

    def _is_there(self, kind: str, each: Any) -> bool:
        return each.visible and (kind, each.id) not in self._deleted

    @cached_property
    def _drawn(self) -> dict[int, Place]:
        """Nodes added in an editor: their ids are negative, which osmium's index does not hold."""
        nodes: Any = osmium.FileProcessor(self._file, osmium.osm.NODE)
        return {n.id: (n.lat, n.lon) for n in nodes if n.id < 0 and n.location.valid()}


def _deleted_in_editor(path: Path) -> set[tuple[str, int]]:
    """JOSM keeps what was deleted, under an attribute that osmium does not read."""
    deleted = set()

    def note(kind: str, attributes: dict[str, str]) -> None:
        if attributes.get("action") == "delete":
            deleted.add((kind, int(attributes["id"])))

    parser = expat.ParserCreate()
    parser.StartElementHandler = note
    opener: Any = {".bz2": bz2.open, ".gz": gzip.open}.get(path.suffix.lower(), open)
    with opener(path, "rb") as file:
        parser.ParseFile(file)
    return deleted
