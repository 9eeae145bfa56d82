"""Telling what a source is, and making a city of it."""

import logging
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import fields
from os import PathLike
from pathlib import Path
from typing import NamedTuple, get_args

import numpy as np

from citynav.city import arguments
from citynav.city.build import build_photo_city, build_rendered_city, check_size
from citynav.city.graph import StreetGraph
from citynav.city.named_regions import REGIONS
from citynav.city.regions import region_cutter
from citynav.city.render.buildings import invent_scene
from citynav.city.render.footprints import mapped_scene
from citynav.city.sources.bags import open_bag
from citynav.city.sources.leveldb import open_leveldb
from citynav.city.sources.nodes_links import find_tables, read_tables
from citynav.city.sources.osm_buildings import read_buildings
from citynav.city.sources.osm_file import CREDIT, checked_format, is_osm
from citynav.city.sources.osm_streets import read_streets
from citynav.city.sources.photos import read_photos
from citynav.city.sources.source import Heading, Reading, Source
from citynav.city.store import City, Origin
from citynav.city.views.sizes import Band
from citynav.errors import CitynavError
from citynav.files import require_unused


class _Kind(NamedTuple):
    name: str
    options: tuple[str, ...]
    open: Callable[[Path, Reading], AbstractContextManager[Source]]


_BAGS, _MARKERS = (".bag", ".mcap", ".db3"), ("CURRENT", "metadata.yaml", "nodes.txt")
_PICTURES = (".jpg", ".jpeg", ".png", ".tif", ".tiff", ".webp", ".avif")
_SIDES = ("south", "west", "north", "east")
_OF_SHOTS = ("spacing", "heading", "heading_offset")
_TABLES = _Kind("tables of nodes and links", (), lambda path, _: nullcontext(read_tables(path)))
_LEVELDB = _Kind("a LevelDB", (), lambda path, _: open_leveldb(path))
_OSM = _Kind("OpenStreetMap", ("spacing", "footpaths"), lambda *a: nullcontext(read_streets(*a)))
_PHOTOS = _Kind("a folder of photographs", _OF_SHOTS, lambda *a: nullcontext(read_photos(*a)))
_BAG = _Kind("a bag", (*_OF_SHOTS, "topic"), open_bag)


def import_city(
    source: str | PathLike[str],
    out: str | PathLike[str],
    *,
    center: Sequence[float] | np.ndarray | None = None,
    depth: int | None = None,
    max_nodes: int | None = None,
    bbox: Sequence[float] | np.ndarray | None = None,
    region: str | None = None,
    buildings: str | PathLike[str] | None = None,
    spacing: float = 10.0,
    footpaths: bool = False,
    heading: Heading = "auto",
    heading_offset: float = 0.0,
    topic: str | Iterable[str] = (),
    day: int = 0,
    view_size_px: int | None = None,
    view_field_deg: float | None = None,
    view_size: int | None = None,
    view_field: float | None = None,
) -> City:
    """Make a city of a map, photographs or a bag, as `citynav city import` does, and open it.

    Where the source has no pictures, panoramas are rendered. Every node is kept unless a region is
    cut. What had to be skipped is logged as warnings.

    Args:
        source: An OpenStreetMap file, a folder of geotagged 360-degree photographs, a ROS 1 or
            ROS 2 bag, StreetLearn's LevelDB or JPEG folder, or a folder with `nodes.txt` and
            `links.txt`. Its files are never changed.
        out: The city's folder, which must be new or empty. It appears only once it is whole.
        center: `(lat, lng)` in degrees. Hops are counted from the node nearest here, and not from
            the middle of the largest piece. It needs `depth` or `max_nodes`.
        depth: Keep the nodes at most this many hops away.
        max_nodes: Keep this many nodes, the nearest by hops.
        bbox: Keep the nodes within `(south, west, north, east)`, in degrees.
        region: Cut as the paper does, in place of `center` and `bbox`: "wall-street", "nyu",
            "midtown", "central-park", "harlem", "london" or "paris".
        buildings: Render the panoramas from this OpenStreetMap file's buildings.
        spacing: Metres between nodes, up to 100, for OpenStreetMap, photographs and bags; 0 thins
            no walk.
        footpaths: Take OpenStreetMap's paths and cycleways too.
        heading: Of photographs and bags: "recorded", that of "travel", or "auto", which is the
            recorded one unless it is a placeholder.
        heading_offset: Degrees clockwise from that heading to the pictures' middle.
        topic: Of a bag's cameras, fixes or IMUs, the one or ones to use.
        day: Render the same streets on another day: 1 is sunny, 2 overcast, 3 dusk, 4 night, 5
            sunny again, and so on.
        view_size_px: Store panoramas fine enough for views of this side, from 32 to 224. The
            default is 84. A run still chooses its own view, with the setting `view.size_px`.
        view_field_deg: The field of those views, from 20 to 120. The default is 60, and every
            city holds views of up to 67.5.
        view_size: Another name for `view_size_px`.
        view_field: Another name for `view_field_deg`.

    Raises:
        CitynavError: In one line, if a value is wrong, `out` is in use or the source cannot serve.
    """
    path, folder = arguments.path("source", source), arguments.path("out", out)
    how = Reading(
        spacing=arguments.number("spacing", spacing, 0, 100),
        heading=arguments.choice("heading", heading, get_args(Heading)),
        heading_offset=arguments.number("heading_offset", heading_offset),
        topic=arguments.names("topic", topic),
        footpaths=arguments.flag("footpaths", footpaths),
    )
    cut = region_cutter(
        path,
        None if region is None else arguments.choice("region", region, REGIONS),
        None if center is None else arguments.coordinates("center", center, ("lat", "lng")),
        None if depth is None else arguments.whole_number("depth", depth, 0),
        None if max_nodes is None else arguments.whole_number("max_nodes", max_nodes, 1),
        None if bbox is None else arguments.coordinates("bbox", bbox, _SIDES),
    )
    map_file = None if buildings is None else arguments.path("buildings", buildings)
    if map_file and not map_file.is_file():
        raise CitynavError(f"buildings {map_file}: no such file")
    day = arguments.whole_number("day", day, 0)
    band = arguments.band(view_size_px, view_field_deg, view_size, view_field)
    return _import(path, folder, how, cut, map_file, day, band)


def _import(
    path: Path,
    out: Path,
    how: Reading,
    cut: Callable[[StreetGraph], StreetGraph],
    buildings: Path | None,
    day: int,
    band: Band,
) -> City:
    require_unused(out)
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
            pictures = source.pictures(graph.ids.tolist())
            city = build_photo_city(out, graph, pictures, Origin(skipped=source.skipped), band)
        elif buildings or kind is _OSM:
            found = read_buildings(buildings or path, graph, source.skipped)
            if buildings and not found:
                raise CitynavError(f"--buildings {buildings} has none near these streets")
            origin = Origin(CREDIT, source.skipped)
            city = build_rendered_city(out, graph, mapped_scene(graph, found), origin, day, band)
        else:
            city = build_rendered_city(out, graph, invent_scene(graph, seed=0), Origin(), day, band)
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
