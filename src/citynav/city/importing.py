"""Telling what a source is, and making a city of it."""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import fields
from pathlib import Path
from typing import NamedTuple

from citynav.city.build import build_photo_city, build_rendered_city, check_day, check_size
from citynav.city.graph import StreetGraph
from citynav.city.render.buildings import invent_scene
from citynav.city.render.footprints import mapped_scene
from citynav.city.sources.bags import open_bag
from citynav.city.sources.leveldb import open_leveldb
from citynav.city.sources.nodes_links import find_tables, read_tables
from citynav.city.sources.osm_buildings import read_buildings
from citynav.city.sources.osm_file import CREDIT, checked_format, is_osm
from citynav.city.sources.osm_streets import read_streets
from citynav.city.sources.photos import read_photos
from citynav.city.sources.source import Reading, Source
from citynav.city.store import City, Origin
from citynav.errors import CitynavError
from citynav.files import require_unused


class _Kind(NamedTuple):
    name: str
    options: tuple[str, ...]
    open: Callable[[Path, Reading], AbstractContextManager[Source]]


_BAGS, _MARKERS = (".bag", ".mcap", ".db3"), ("CURRENT", "metadata.yaml", "nodes.txt")
_PICTURES = (".jpg", ".jpeg", ".png", ".tif", ".tiff", ".webp", ".avif")
_OF_SHOTS = ("spacing", "heading", "heading_offset")
_TABLES = _Kind("tables of nodes and links", (), lambda path, _: nullcontext(read_tables(path)))
_LEVELDB = _Kind("a LevelDB", (), lambda path, _: open_leveldb(path))
_OSM = _Kind("OpenStreetMap", ("spacing", "footpaths"), lambda *a: nullcontext(read_streets(*a)))
_PHOTOS = _Kind("a folder of photographs", _OF_SHOTS, lambda *a: nullcontext(read_photos(*a)))
_BAG = _Kind("a bag", (*_OF_SHOTS, "topic"), open_bag)


def import_city(
    path: Path,
    out: Path,
    how: Reading,
    cut: Callable[[StreetGraph], StreetGraph] = lambda graph: graph,
    buildings: Path | None = None,
    day: int = 0,
) -> City:
    """With `buildings`, an OpenStreetMap file, the panoramas are rendered from those."""
    require_unused(out)
    check_day(day)
    kind = _kind_of(path)
    for option in fields(how):
        if getattr(how, option.name) != option.default and option.name not in kind.options:
            flag = option.name.replace("_", "-")
            raise CitynavError(f"--{flag} does not apply to {path}, which is {kind.name}")
    if buildings:
        checked_format(buildings)
    with kind.open(path, how) as source:
        if day and source.pictures and not buildings:
            raise CitynavError(
                f"--day does not apply to {path}, which has photographs: only rendered panoramas"
                " have other days"
            )
        check_size(graph := cut(source.graph))
        if source.checked_graph:
            check_size(graph := cut(source.checked_graph()))
        if source.pictures and not buildings:
            jobs = source.pictures(graph.ids.tolist())
            city = build_photo_city(out, graph, jobs, Origin(skipped=source.skipped))
        elif buildings or kind is _OSM:
            found = read_buildings(buildings or path, graph, source.skipped)
            if buildings and not found:
                raise CitynavError(f"--buildings {buildings} has none near these streets")
            origin = Origin(CREDIT, source.skipped)
            city = build_rendered_city(out, graph, mapped_scene(graph, found), origin, day)
        else:
            city = build_rendered_city(out, graph, invent_scene(graph, seed=0), Origin(), day)
    for line in source.skipped.lines():
        logging.getLogger(__name__).warning(line)
    return city


def _kind_of(path: Path) -> _Kind:
    if not path.exists():
        raise CitynavError(f"{path}: no such file or folder")
    if not path.is_dir():
        if is_osm(path):
            return _OSM
        if path.suffix in _BAGS:
            return _BAG
        if find_tables(path):
            return _TABLES
        raise CitynavError(
            f"{path} is no source of a city: give an .osm, .osm.bz2, .osm.pbf, .bag, .mcap or .db3"
            " file, a ROS 2 bag's folder, a LevelDB, or a folder of panoramas or with nodes.txt"
        )
    names = {file.name.lower() for file in path.iterdir() if file.is_file()}
    if any(name.startswith("manifest-") or name.endswith((".ldb", ".sst")) for name in names):
        if "current" not in names:
            raise CitynavError(f"{path} is a LevelDB that lacks its file CURRENT")
        return _LEVELDB
    if "metadata.yaml" in names and any(".mcap" in name or ".db3" in name for name in names):
        return _BAG
    if find_tables(path):
        return _TABLES
    if not any(file.suffix.lower() in _PICTURES for file in path.rglob("*")):
        if "links.txt" in names:
            raise CitynavError(f"{path / 'nodes.txt'}: no such file")
        inside = [file for file in path.iterdir() if file.suffix in _BAGS or is_osm(file)]
        inside += [file.parent for name in _MARKERS for file in path.glob(f"*/{name}")]
        advice = f"; give {min(inside)} itself" if inside else ""
        raise CitynavError(
            f"{path} holds no pictures, nodes.txt, bag or LevelDB of its own{advice}"
        )
    return _PHOTOS
