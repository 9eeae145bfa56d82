"""The pictures in a box as one recording, whose tracks are Panoramax's sequences."""

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from citynav.city.cameras.patches import Patch, enough_px, patch_of
from citynav.city.cameras.pictures import PictureError
from citynav.city.geodesy import LocalFrame
from citynav.city.views.sizes import Band
from citynav.errors import CitynavError
from citynav.importers.panoramax.client import Client, Refused, is_web_address
from citynav.importers.panoramax.downloads import Downloads
from citynav.importers.panoramax.items import Photo, photo_of
from citynav.importers.panoramax.search import Box, search
from citynav.importers.source import Decode, Reading, Recording, Shot, Skipped
from citynav.progress import progress_bar

DEFAULT_SERVER = "https://api.panoramax.xyz/api"
MAX_SIDE_M = 20_000.0


def is_panoramax(path: Path, has_bbox: bool) -> bool:
    return path == Path("panoramax") and (has_bbox or not path.exists())


@contextmanager
def open_panoramax(paths: Sequence[Path], how: Reading) -> Iterator[list[Recording]]:
    """A shot's name is its picture's id. Nothing but the list is fetched until a job runs."""
    box, server = _checked_box(how), DEFAULT_SERVER if how.server is None else how.server
    if not is_web_address(server):
        raise CitynavError(f"--server must begin with http:// or https://, and is {server!r}")
    server = server.rstrip("/").removesuffix("/search")
    photos, skipped = {}, Skipped()
    with Client() as client:
        for item in progress_bar(search(client, server, box), "searching", unit=" pictures"):
            try:
                photos[str(item["id"])] = photo_of(item, how.field_of_view)
            except PictureError as error:
                skipped[str(error)].append(str(item["id"]))
        if not photos:
            nothing = f"{server} has no usable picture in that --bbox, which is S,W,N,E"
            raise CitynavError("; ".join([nothing, *skipped.lines()]))
        downloads = Downloads(client)

        def decoders(names: Collection[str]) -> Iterator[tuple[str, Decode]]:
            return ((name, partial(_decode, downloads, photos[name])) for name in names)

        yield [Recording(paths[0], _in_order(photos.values()), decoders, skipped)]


def _checked_box(how: Reading) -> Box:
    if how.bbox is None:
        raise CitynavError("the source panoramax needs --bbox S,W,N,E")
    box = Box(*how.bbox)
    frame = LocalFrame(box.south, 0.0)
    width_deg = box.east - box.west + 360 * (box.west > box.east)
    if frame.to_xy_m(box.north, min(width_deg, 90)).max() > MAX_SIDE_M:
        raise CitynavError(f"--bbox may be at most {MAX_SIDE_M / 1000:g} km a side for panoramax")
    return box


def _in_order(photos: Iterable[Photo]) -> list[Shot]:
    """A sequence's own order counts above its times, which are made never to run backwards."""
    shots, latest_s = [], dict[str, float]()
    for photo in sorted(photos, key=lambda each: (each.shot.track, each.order)):
        shot = photo.shot
        latest_s[shot.track] = max(shot.time_s, latest_s.get(shot.track, -math.inf))
        shots.append(shot._replace(time_s=latest_s[shot.track]))
    return shots


def _decode(downloads: Downloads, photo: Photo, band: Band) -> Patch:
    size_px = enough_px(photo.view.optics(*photo.size_px), band)
    fine = [url for width_px, url in photo.assets if width_px >= size_px[0]]
    *first, last = fine or [photo.assets[-1][1]]
    for url in first:
        try:
            rgb = downloads.rgb(url, min(size_px))
            break
        except Refused:  # a server may not have made its smaller pictures yet
            continue
    else:
        rgb = downloads.rgb(last, min(size_px))
    return patch_of(rgb, photo.view.optics(rgb.shape[1], rgb.shape[0]), band, photo.tilt)
