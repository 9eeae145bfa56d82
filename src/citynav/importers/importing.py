"""Making a city of one map, or of any number of recordings."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import replace
from datetime import datetime
from os import PathLike
from pathlib import Path
from typing import NamedTuple

import numpy as np

from citynav.city import arguments
from citynav.city.build import build_photo_city, build_rendered_city, check_size
from citynav.city.graph import StreetGraph
from citynav.city.regions import REGIONS, region_cutter
from citynav.city.render.buildings import invent_scene
from citynav.city.render.footprints import mapped_scene
from citynav.city.store import City, Origin
from citynav.city.views.sizes import Band
from citynav.errors import CitynavError
from citynav.files import require_unused
from citynav.importers.assembly.assemble import Cut, assemble_city, assemble_graph
from citynav.importers.kinds import (
    OSM,
    Kinds,
    MapKind,
    checked_kinds,
    checked_reading,
    open_recordings,
)
from citynav.importers.osm.buildings import read_buildings
from citynav.importers.osm.file import CREDIT, checked_format
from citynav.importers.source import Heading, Reading, Skipped


def import_city(
    source: str | PathLike[str] | Sequence[str | PathLike[str]],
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
    rotate: int | None = None,
    topic: str | Iterable[str] = (),
    field_of_view: float | None = None,
    track: str | PathLike[str] | Sequence[str | PathLike[str]] = (),
    start_time: str | datetime | None = None,
    time_lapse: float | None = None,
    origin: Sequence[float] | np.ndarray | None = None,
    server: str | None = None,
    private_roads: bool = False,
    day: int = 0,
    view_size_px: int | None = None,
    view_field_deg: float | None = None,
    view_size: int | None = None,
    view_field: float | None = None,
) -> City:
    """Make a city of a map or of recordings, as `citynav city import` does, and open it.

    Where the source has no pictures, panoramas are rendered. Every node is kept unless a region is
    cut. What had to be skipped is logged as warnings.

    Args:
        source: One recording or a list of them: a folder of photographs, a video, a ROS 1 or ROS 2
            bag, or "panoramax". Or one map: an OpenStreetMap file, StreetLearn's LevelDB or JPEG
            folder, or a folder with `nodes.txt` and `links.txt`. No source's file is ever changed.
        out: The city's folder, which must be new or empty. It appears only once it is whole.
        center: `(lat, lng)` in degrees. Hops are counted from the node nearest here, and not from
            the middle of the largest piece. It needs `depth` or `max_nodes`.
        depth: Keep the nodes at most this many hops away.
        max_nodes: Keep this many nodes, the nearest by hops.
        bbox: Keep the nodes within `(south, west, north, east)`, in degrees.
        region: Cut as the paper does, in place of `center` and `bbox`: "wall-street", "nyu",
            "midtown", "central-park", "harlem", "london" or "paris".
        buildings: Render the panoramas from this OpenStreetMap file's buildings.
        spacing: Metres between nodes, up to 100, for OpenStreetMap and recordings; 0 thins no walk.
        footpaths: Take OpenStreetMap's paths and cycleways too.
        heading: Of recordings: "recorded", that of "travel", or "auto", which is the
            recorded one unless it is a placeholder.
        heading_offset: Degrees clockwise from that heading to the pictures' middle.
        rotate: Turn the pictures by 0, 90, 180 or 270 degrees clockwise from how a viewer shows
            them, whatever they look like and whatever roll their tags or TF give.
        topic: Of a bag's cameras, fixes or IMUs, the one or ones to use.
        field_of_view: Degrees across a flat camera's picture, where its files do not say.
        track: The GPX file or files that place a video.
        start_time: Of a video's first frame by the track's clock, as ISO 8601 or a datetime. One
            without a zone is in UTC.
        time_lapse: Real seconds for each second of video, for a time lapse or slow motion that its
            file does not mark.
        origin: `(lat, lng)` at which a bag's odometry or SLAM pose is zero.
        server: The address of a Panoramax server's API.
        private_roads: Take the OpenStreetMap roads that are closed to the public too.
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
    paths, folder = arguments.paths("source", source), arguments.path("out", out)
    if not paths:
        raise CitynavError("give a source to import")
    how = checked_reading(
        spacing=spacing,
        heading=heading,
        heading_offset=heading_offset,
        rotate=rotate,
        topic=topic,
        field_of_view=field_of_view,
        track=track,
        start_time=start_time,
        time_lapse=time_lapse,
        origin=origin,
        server=server,
        bbox=bbox,
        footpaths=footpaths,
        private_roads=private_roads,
    )
    cut = region_cutter(
        paths[0],
        None if region is None else arguments.choice("region", region, REGIONS),
        None if center is None else arguments.coordinates("center", center, ("lat", "lng")),
        None if depth is None else arguments.whole_number("depth", depth, 0),
        None if max_nodes is None else arguments.whole_number("max_nodes", max_nodes, 1),
        how.bbox,
    )
    map_file = None if buildings is None else arguments.path("buildings", buildings)
    if map_file and not map_file.is_file():
        raise CitynavError(f"buildings {map_file}: no such file")
    day = arguments.whole_number("day", day, 0)
    band = arguments.band(view_size_px, view_field_deg, view_size, view_field)
    require_unused(folder)
    kinds = checked_kinds(paths, how)
    if map_file:
        checked_format(map_file)
    skipped, rendering = Skipped(), _Rendering(map_file, day, band)
    if isinstance(kind := kinds[paths[0]], MapKind):
        is_whole = all(each is None for each in (region, bbox, depth, max_nodes))
        how = replace(how, is_whole=is_whole)
        city = _from_map(kind, paths[0], folder, how, cut, rendering, skipped)
    else:
        city = _from_recordings(kinds, folder, how, cut, rendering, skipped)
    for line in skipped.lines():
        logging.getLogger(__name__).warning(line)
    return city


class _Rendering(NamedTuple):
    buildings: Path | None
    day: int
    band: Band

    def refuse_day(self, path: Path) -> None:
        if self.day and not self.buildings:
            raise CitynavError(
                f"--day does not apply to {path}, which has photographs: only rendered panoramas"
                " have other days"
            )

    def among_buildings(self, path: Path, out: Path, graph: StreetGraph, skipped: Skipped) -> City:
        """Those of the OpenStreetMap file `path`."""
        found = read_buildings(path, graph, skipped)
        if self.buildings and not found:
            raise CitynavError(f"--buildings {path} has none near these streets")
        scene, origin = mapped_scene(graph, found), Origin(CREDIT, skipped)
        return build_rendered_city(out, graph, scene, origin, self.day, self.band)


def _from_map(
    kind: MapKind,
    path: Path,
    out: Path,
    how: Reading,
    cut: Cut,
    rendering: _Rendering,
    skipped: Skipped,
) -> City:
    buildings, day, band = rendering
    with kind.open(path, how) as source:
        if source.pictures:
            rendering.refuse_day(path)
        check_size(graph := cut(source.graph))
        skipped.update(source.skipped)
        if buildings or kind is OSM:
            return rendering.among_buildings(buildings or path, out, graph, skipped)
        if source.pictures:
            pictures = source.pictures(graph.ids.tolist())
            return build_photo_city(out, graph, pictures, Origin(skipped=skipped), band)
        return build_rendered_city(out, graph, invent_scene(graph, seed=0), Origin(), day, band)


def _from_recordings(
    kinds: Kinds,
    out: Path,
    how: Reading,
    cut: Cut,
    rendering: _Rendering,
    skipped: Skipped,
) -> City:
    rendering.refuse_day(next(iter(kinds)))
    with open_recordings(kinds, how, skipped, rendering.band) as recordings:
        if rendering.buildings:
            check_size(graph := assemble_graph(recordings, how, cut, skipped))
            return rendering.among_buildings(rendering.buildings, out, graph, skipped)
        return assemble_city(recordings, out, how, cut, rendering.band, skipped)
