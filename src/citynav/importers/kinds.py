"""Telling what each source is, checking its options, and opening those that are recordings."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, get_args

from citynav.city import arguments
from citynav.city.store import open_city
from citynav.city.view_sizes import Band
from citynav.errors import CitynavError
from citynav.importers.assembly.sequences import prefixes
from citynav.importers.assembly.upright import upright
from citynav.importers.bags.drives import is_bag
from citynav.importers.bags.reader import open_bags
from citynav.importers.city import city_in, read_city
from citynav.importers.leveldb import open_leveldb
from citynav.importers.nodes_links import find_tables, read_tables
from citynav.importers.osm.file import is_osm
from citynav.importers.osm.streets import read_streets
from citynav.importers.panoramax import is_panoramax, open_panoramax
from citynav.importers.photos.folder import PICTURES, read_photos
from citynav.importers.source import Heading, Reading, Recording, Skipped
from citynav.importers.video.reader import is_video, read_videos, videos_in


class Kind(NamedTuple):
    """A kind of source, the options that apply to it, and its reader.

    A map has its own street graph, so it is imported alone, and its reader gives a `Source`. A
    recording's reader gets all the sources of its kind at once, since they may be parts of one.
    """

    name: str
    options: tuple[str, ...]
    read: Callable[..., Any]
    is_map: bool = False

    def open(self, paths: Path | Sequence[Path], how: Reading) -> AbstractContextManager[Any]:
        """Some readers hold files or connections, and so give a context of their own."""
        found = self.read(paths, how)
        return found if isinstance(found, AbstractContextManager) else nullcontext(found)


Kinds = dict[Path, Kind]

_SIDES = ("south", "west", "north", "east")
_MARKERS = ("CURRENT", "metadata.yaml", "nodes.txt")
_TRACKS = (".gpx", ".fit", ".tcx", ".nmea", ".kml")
_OF_SHOTS = ("spacing", "heading", "heading_offset", "rotate", "field_of_view")

TABLES = Kind("tables of nodes and links", (), lambda p, how: read_tables(p, how.is_whole), True)
LEVELDB = Kind("a LevelDB", (), lambda path, _: open_leveldb(path), True)
OSM = Kind("OpenStreetMap", ("spacing", "footpaths", "private_roads"), read_streets, True)
PHOTOS = Kind(
    "a folder of photographs",
    (*_OF_SHOTS, "origin"),
    lambda paths, how: [read_photos(path, how) for path in paths],
)
BAG = Kind("a bag", (*_OF_SHOTS, "topic", "origin"), open_bags)
VIDEO = Kind("a video", (*_OF_SHOTS, "track", "start_time", "time_lapse"), read_videos)
CITY = Kind("a city", ("spacing",), lambda ps, how: [read_city(p, how.heading_offset) for p in ps])
PANORAMAX = Kind("Panoramax", (*_OF_SHOTS, "server"), open_panoramax)


def kind_of(path: Path, has_bbox: bool = False) -> Kind:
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
        if path.suffix.lower() in _TRACKS:
            raise CitynavError(
                f"{path} is a {path.suffix[1:].upper()} track, and holds no pictures: give the"
                " video that it places as the source, and the track, as GPX, with --track"
            )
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
    if not any(file.suffix.lower() in PICTURES for file in path.rglob("*")):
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


def checked_reading(**options: Any) -> Reading:
    """From the arguments of `import_city` as a user gave them. Other arguments are ignored."""
    checks: dict[str, Callable[[str, Any], Any]] = {
        "spacing": partial(arguments.number, least=0, most=100),
        "heading": partial(arguments.choice, choices=get_args(Heading)),
        "heading_offset": arguments.number,
        "rotate": _quarter_turn_deg,
        "topic": arguments.names,
        "footpaths": arguments.flag,
        "private_roads": arguments.flag,
        "field_of_view": partial(arguments.number, least=10, most=360),
        "track": arguments.paths,
        "start_time": arguments.moment,
        "time_lapse": partial(arguments.number, least=0.01, most=10_000),
        "origin": lambda name, value: arguments.coordinates(name, value, ("lat", "lng")),
        "server": lambda name, value: arguments.names(name, [value])[0],
        "bbox": lambda name, value: arguments.coordinates(name, value, _SIDES),
    }
    ours = {name: value for name, value in options.items() if name in checks}
    given = {n: v for n, v in ours.items() if v is not None or getattr(Reading, n) is not None}
    return Reading(**{name: checks[name](name, value) for name, value in given.items()})


def _quarter_turn_deg(name: str, value: Any) -> int:
    if (degrees := arguments.whole_number(name, value, 0, 270)) % 90:
        raise CitynavError(f"{name} must be 0, 90, 180 or 270, and is {degrees}")
    return degrees


def checked_kinds(paths: Sequence[Path], how: Reading, maps: bool = True) -> Kinds:
    kinds = {path: kind_of(path, how.bbox is not None) for path in paths}
    if len({path.resolve() for path in paths}) < len(paths):
        raise CitynavError("a source is given twice")
    for path, kind in kinds.items():
        if kind.is_map and not maps:
            raise CitynavError(f"{path} is {kind.name}, and not a recording")
        if kind.is_map and len(paths) > 1:
            raise CitynavError(
                f"{path} is {kind.name}, and only recordings can be joined with others"
            )
    taken = {"bbox", *(option for kind in kinds.values() for option in kind.options)}
    for option in fields(how):
        if getattr(how, option.name) != option.default and option.name not in taken:
            flag, name = option.name.replace("_", "-"), kinds[paths[0]].name
            raise CitynavError(f"--{flag} does not apply to {paths[0]}, which is {name}")
    return kinds


@contextmanager
def open_recordings(
    kinds: Kinds, how: Reading, skipped: Skipped, band: Band
) -> Iterator[list[Recording]]:
    """Their pictures come upright, for `band`. `skipped` gains what their readers left out."""
    paths = list(kinds)
    if city := next((city_in(path) for path in paths if kinds[path] is CITY), None):
        graph = open_city(city).graph
        how = replace(how, extended=(float(graph.lat_deg[0]), float(graph.lng_deg[0])))
    with ExitStack() as opened:
        recordings: list[Recording] = []
        for kind in dict.fromkeys(kinds.values()):
            own = [path for path in paths if kinds[path] is kind]
            recordings += opened.enter_context(kind.open(own, how))
        # In the order given, since the first has the city's own pictures.
        recordings.sort(
            key=lambda each: min(
                (i for i, path in enumerate(paths) if each.path.is_relative_to(path)),
                default=len(paths),
            )
        )
        for recording, prefix in zip(recordings, prefixes(recordings), strict=True):
            for reason, names in recording.skipped.items():
                skipped[reason] += [prefix + name for name in names]
        yield [each if each.is_city else upright(each, how, band) for each in recordings]
