"""Telling what a source is, and which options and which reader it takes."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import NamedTuple

from citynav.errors import CitynavError
from citynav.importers.bags.drives import is_bag
from citynav.importers.bags.reader import open_bags
from citynav.importers.city import city_in, read_city
from citynav.importers.leveldb import open_leveldb
from citynav.importers.nodes_links import find_tables, read_tables
from citynav.importers.osm.file import is_osm
from citynav.importers.osm.streets import read_streets
from citynav.importers.panoramax.reader import is_panoramax, open_panoramax
from citynav.importers.photos.folder import read_photos
from citynav.importers.recording import Recording
from citynav.importers.source import Reading, Source
from citynav.importers.video.files import is_video, videos_in
from citynav.importers.video.reader import read_videos


class MapKind(NamedTuple):
    """A source that has its own street graph, and so is imported alone."""

    name: str
    options: tuple[str, ...]
    open: Callable[[Path, Reading], AbstractContextManager[Source]]


class RecordingKind(NamedTuple):
    """Its reader gets all the sources of its kind at once, since they may be parts of one."""

    name: str
    options: tuple[str, ...]
    open: Callable[[Sequence[Path], Reading], AbstractContextManager[list[Recording]]]


_MARKERS = ("CURRENT", "metadata.yaml", "nodes.txt")
_PICTURES = (".jpg", ".jpeg", ".png", ".tif", ".tiff", ".webp", ".avif")
_OF_SHOTS = ("spacing", "heading", "heading_offset", "field_of_view")

TABLES = MapKind(
    "tables of nodes and links", (), lambda path, how: nullcontext(read_tables(path, how.is_whole))
)

LEVELDB = MapKind("a LevelDB", (), lambda path, _: open_leveldb(path))

OSM = MapKind(
    "OpenStreetMap",
    ("spacing", "footpaths", "private_roads"),
    lambda *a: nullcontext(read_streets(*a)),
)

PHOTOS = RecordingKind(
    "a folder of photographs",
    (*_OF_SHOTS, "origin"),
    lambda paths, how: nullcontext([read_photos(path, how) for path in paths]),
)

BAG = RecordingKind("a bag", (*_OF_SHOTS, "topic", "origin"), open_bags)

VIDEO = RecordingKind(
    "a video", (*_OF_SHOTS, "track", "start_time"), lambda *a: nullcontext(read_videos(*a))
)

CITY = RecordingKind(
    "a city",
    ("spacing",),
    lambda paths, how: nullcontext([read_city(path, how.heading_offset) for path in paths]),
)

PANORAMAX = RecordingKind("Panoramax", (*_OF_SHOTS, "server"), open_panoramax)


def kind_of(path: Path, has_bbox: bool = False) -> MapKind | RecordingKind:
    if is_panoramax(path, has_bbox):
        return PANORAMAX
    if is_video(path):
        return VIDEO
    if not path.exists():
        raise CitynavError(f"{path}: no such file or folder")
    if not path.is_dir():
        if is_osm(path):
            return OSM
        if is_bag(path):
            return BAG
        if find_tables(path):
            return TABLES
        raise CitynavError(
            f"{path} is no source of a city: give an .osm, .osm.bz2, .osm.pbf, .bag, .mcap or .db3"
            " file, a video, a ROS 2 bag's folder, a LevelDB, or a folder of panoramas or with"
            " nodes.txt"
        )
    if city_in(path):
        return CITY
    names = {file.name.lower() for file in path.iterdir() if file.is_file()}
    if any(name.startswith("manifest-") or name.endswith((".ldb", ".sst")) for name in names):
        if "current" not in names:
            raise CitynavError(f"{path} is a LevelDB that lacks its file CURRENT")
        return LEVELDB
    if find_tables(path):
        return TABLES
    if is_bag(path):
        return BAG
    if not any(file.suffix.lower() in _PICTURES for file in path.rglob("*")):
        if "links.txt" in names:
            raise CitynavError(f"{path / 'nodes.txt'}: no such file")
        inside = [file for file in path.iterdir() if is_osm(file)]
        inside += [file.parent for name in _MARKERS for file in path.glob(f"*/{name}")]
        if not inside and any(videos_in(path)):
            return VIDEO
        advice = f"; give {min(inside)} itself" if inside else ""
        raise CitynavError(
            f"{path} holds no pictures, nodes.txt, bag or LevelDB of its own{advice}"
        )
    return PHOTOS
