"""Checking how sources are to be read, and opening those that are recordings."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, get_args

from citynav.city import arguments
from citynav.city.store import open_city
from citynav.errors import CitynavError
from citynav.importers.assembly.shots import prefixes
from citynav.importers.city import city_in
from citynav.importers.kinds import CITY, MapKind, RecordingKind, kind_of
from citynav.importers.recording import Recording
from citynav.importers.source import Heading, Reading, Skipped

Kinds = dict[Path, MapKind | RecordingKind]
_SIDES = ("south", "west", "north", "east")


def checked_reading(
    *,
    spacing: Any,
    heading: Any,
    heading_offset: Any,
    topic: Any,
    field_of_view: Any,
    track: Any,
    start_time: Any,
    origin: Any,
    server: Any,
    bbox: Any,
    footpaths: Any = False,
    private_roads: Any = False,
) -> Reading:
    """From the arguments of `import_city`, as a user gave them."""
    return Reading(
        spacing=arguments.number("spacing", spacing, 0, 100),
        heading=arguments.choice("heading", heading, get_args(Heading)),
        heading_offset=arguments.number("heading_offset", heading_offset),
        topic=arguments.names("topic", topic),
        footpaths=arguments.flag("footpaths", footpaths),
        private_roads=arguments.flag("private_roads", private_roads),
        field_of_view=None
        if field_of_view is None
        else arguments.number("field_of_view", field_of_view, 10, 360),
        track=arguments.paths("track", track),
        start_time=None if start_time is None else arguments.moment("start_time", start_time),
        origin=None if origin is None else arguments.coordinates("origin", origin, ("lat", "lng")),
        server=None if server is None else arguments.names("server", [server])[0],
        bbox=None if bbox is None else arguments.coordinates("bbox", bbox, _SIDES),
    )


def checked_kinds(paths: Sequence[Path], how: Reading, maps: bool = True) -> Kinds:
    kinds = {path: kind_of(path, how.bbox is not None) for path in paths}
    if len({path.resolve() for path in paths}) < len(paths):
        raise CitynavError("a source is given twice")
    for path, kind in kinds.items():
        if isinstance(kind, MapKind) and not maps:
            raise CitynavError(f"{path} is {kind.name}, and not a recording")
        if isinstance(kind, MapKind) and len(paths) > 1:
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
def open_recordings(kinds: Kinds, how: Reading, skipped: Skipped) -> Iterator[list[Recording]]:
    """`skipped` gains what their readers left out."""
    paths = list(kinds)
    if city := next((city_in(path) for path in paths if kinds[path] is CITY), None):
        graph = open_city(city).graph
        how = replace(how, extended=(float(graph.lat_deg[0]), float(graph.lng_deg[0])))
    with ExitStack() as opened:
        recordings: list[Recording] = []
        for kind in dict.fromkeys(kinds.values()):
            assert isinstance(kind, RecordingKind)
            recordings += opened.enter_context(
                kind.open([p for p in paths if kinds[p] is kind], how)
            )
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
        yield recordings
