"""Making a city of one map, or of any number of recordings."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import replace
from datetime import datetime
from os import PathLike

import numpy as np

from citynav.city import arguments
from citynav.city.build import build_photo_city, build_rendered_city, check_size
from citynav.city.graph import REGIONS, StreetGraph, region_cutter
from citynav.city.render.buildings import invent_scene, mapped_scene
from citynav.city.store import City, Origin
from citynav.errors import CitynavError
from citynav.files import require_unused
from citynav.importers.assembly.assemble import assemble_city, assemble_graph
from citynav.importers.kinds import OSM, checked_kinds, checked_reading, open_recordings
from citynav.importers.osm.buildings import read_buildings
from citynav.importers.osm.file import CREDIT, checked_format
from citynav.importers.source import Heading, Skipped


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
    how = checked_reading(**locals())  # which are only the arguments, so far
    paths, folder = arguments.paths("source", source), arguments.path("out", out)
    if not paths:
        raise CitynavError("give a source to import")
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
    skipped, first = Skipped(), paths[0]

    def rendered(graph: StreetGraph) -> City:
        if not (map_file or kinds[first] is OSM):
            scene = invent_scene(graph, seed=0)
            return build_rendered_city(folder, graph, scene, Origin(), day, band)
        found = read_buildings(map_file or first, graph, skipped)
        if map_file and not found:
            raise CitynavError(f"--buildings {map_file} has none near these streets")
        scene, credited = mapped_scene(graph, found), Origin(CREDIT, skipped)
        return build_rendered_city(folder, graph, scene, credited, day, band)

    def keeps_photographs() -> bool:
        """Of a source that has some."""
        if day and not map_file:
            raise CitynavError(
                f"--day does not apply to {first}, which has photographs: only rendered panoramas"
                " have other days"
            )
        return not map_file

    if kinds[first].is_map:
        is_whole = all(each is None for each in (region, bbox, depth, max_nodes))
        with kinds[first].open(first, replace(how, is_whole=is_whole)) as read:
            is_photo = read.pictures and keeps_photographs()
            check_size(graph := cut(read.graph))
            skipped.update(read.skipped)
            if is_photo:
                pictures = read.pictures(graph.ids.tolist())
                city = build_photo_city(folder, graph, pictures, Origin(skipped=skipped), band)
            else:
                city = rendered(graph)
    else:
        is_photo = keeps_photographs()
        with open_recordings(kinds, how, skipped, band) as recordings:
            if is_photo:
                city = assemble_city(recordings, folder, how, cut, band, skipped)
            else:
                check_size(graph := assemble_graph(recordings, how, cut, skipped))
                city = rendered(graph)
    for line in skipped.lines():
        logging.getLogger(__name__).warning(line)
    return city
