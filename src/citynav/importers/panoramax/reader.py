"""The pictures in a box as one recording, whose tracks are Panoramax's sequences."""

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timezone
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from citynav.city.cameras.looks import has_open_seam
from citynav.city.cameras.patches import Optics, Patch, Tilt, enough_px, lens_of, patch_of, span_deg
from citynav.city.cameras.pictures import WHOLE, Cover, PictureError, is_two_to_one
from citynav.city.geodesy import LocalFrame, on_earth, wrap_deg
from citynav.city.view_sizes import Band
from citynav.compat import parse_iso_time
from citynav.errors import CitynavError
from citynav.importers.panoramax.client import (
    Box,
    Client,
    Downloads,
    Item,
    Refused,
    is_web_address,
    search,
)
from citynav.importers.source import Decode, Reading, Recording, Shot, Skipped
from citynav.progress import progress_bar

DEFAULT_SERVER = "https://api.panoramax.xyz/api"
MAX_SIDE_M = 20_000.0

_WIDTHS_PX = {"thumb": 500, "sd": 2048, "hd": math.inf}
_USUAL_SIZE_PX = (4000, 3000)
_MAX_SIDE_PX = 1_000_000
_FILM_DIAGONAL_MM = math.hypot(36, 24)
_HEADING_TAGS = ("Xmp.GPano.PoseHeadingDegrees", "Xmp.Camera.Yaw")
_STEADY_DEG = 5.0
_NO_FIELD = "flat, with no field of view: give --field-of-view"


class View(NamedTuple):
    """A part of the sphere, or else a flat picture's field."""

    cover: Cover | None
    field_deg: float = 360.0
    along: str = "width"  # of the upright picture; or its "longer" side, or its "diagonal"
    is_guessed: bool = False  # to be a sphere, from its shape alone

    def optics(self, width: int, height: int) -> Optics:
        lines_px = {
            "width": width,
            "longer": max(width, height),
            "diagonal": math.hypot(width, height),
        }
        return self.cover or lens_of(width, height, self.field_deg, lines_px[self.along])


class Photo(NamedTuple):
    shot: Shot
    order: tuple[float, float, str]  # within its sequence
    view: View
    size_px: tuple[int, int]  # upright; a usual one if it is not told
    tilt: Tilt
    assets: list[tuple[float, str]]  # widths in pixels and addresses, from the smallest
    yaw_deg: float  # either its heading or its angle to the azimuth; 0 if it is not told
    is_yaw_tagged: bool  # the camera wrote it as a heading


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
    shots = []
    ordered = sorted(photos, key=lambda photo: (photo.shot.track, photo.order))
    for _, sequence in groupby(ordered, lambda photo: photo.shot.track):
        latest_s = -math.inf
        for shot in _with_yaws(list(sequence)):
            latest_s = max(shot.time_s, latest_s)
            shots.append(shot._replace(time_s=latest_s))
    return shots


def _with_yaws(sequence: Sequence[Photo]) -> Iterator[Shot]:
    is_heading = _yaws_are_headings([photo for photo in sequence if photo.yaw_deg])
    for photo in sequence:
        shot, yaw_deg = photo.shot, photo.yaw_deg
        if is_heading:
            yield shot._replace(heading_deg=yaw_deg or shot.heading_deg)
        else:
            yield shot._replace(heading_deg=(shot.heading_deg + yaw_deg) % 360, mount_deg=yaw_deg)


def _yaws_are_headings(photos: Sequence[Photo]) -> bool:
    """The server defines `pers:yaw` as an angle to the azimuth, but fills it from compass tags.

    A camera is fixed to its carrier, so the reading that keeps its angle steadier is right. Along
    a straight street both do, and a yaw is a heading if it was tagged so or repeats the azimuth.
    """
    if not photos:
        return False
    yaw_deg, azimuth_deg = np.array([(each.yaw_deg, each.shot.heading_deg) for each in photos]).T
    mount_deg = wrap_deg(yaw_deg - azimuth_deg)[~np.isnan(azimuth_deg)]
    if abs(steadier_deg := _spread_deg(yaw_deg) - _spread_deg(mount_deg)) > _STEADY_DEG:
        return steadier_deg > 0
    tagged = sum(photo.is_yaw_tagged for photo in photos)
    return 2 * max(tagged, int((abs(mount_deg) <= _STEADY_DEG).sum())) > len(photos)


def _spread_deg(angles_deg: np.ndarray) -> float:
    """The angular deviation, or 0 of no angles."""
    length = abs(np.exp(1j * np.radians(angles_deg)).mean()) if len(angles_deg) else 1.0
    return math.degrees(math.sqrt(2 * max(1 - length, 0)))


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
    if photo.view.is_guessed and has_open_seam(rgb):
        raise PictureError(_NO_FIELD)
    return patch_of(rgb, photo.view.optics(rgb.shape[1], rgb.shape[0]), band, photo.tilt)


def photo_of(item: Item, field_of_view_deg: float | None) -> Photo:
    """A `PictureError` says why the item cannot serve."""
    try:
        return _photo(item, field_of_view_deg)
    except PictureError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise PictureError("malformed items") from error


def _photo(item: Item, field_of_view_deg: float | None) -> Photo:
    told = item["properties"]
    lng_deg, lat_deg = map(float, item["geometry"]["coordinates"][:2])
    if not on_earth(lat_deg, lng_deg) or lat_deg == lng_deg == 0:
        raise PictureError("no position")
    camera, exif = told.get("pers:interior_orientation") or {}, told.get("exif") or {}
    view = _view(camera, exif, field_of_view_deg)
    width, height = map(int, camera.get("sensor_array_dimensions") or _USUAL_SIZE_PX)
    if not (0 < width <= _MAX_SIDE_PX and 0 < height <= _MAX_SIDE_PX):
        raise PictureError("malformed items")
    orientation = _number(exif.get("Exif.Image.Orientation"), 1)
    size_px = (height, width) if orientation > 4 else (width, height)
    time = parse_iso_time(told["datetime"])
    shot = Shot(
        str(item["id"]),
        str(item.get("collection") or item["id"]),
        time.replace(tzinfo=time.tzinfo or timezone.utc).timestamp(),
        lat_deg,
        lng_deg,
        _number(told.get("view:azimuth")) % 360,
        span_deg=span_deg(view.optics(*size_px)),
        error_m=abs(_number(told.get("quality:horizontal_accuracy"))) or math.nan,
        credit=_credit(item),
    )
    rank = _number(told.get("geovisio:rank_in_collection"), 0)
    tilt = Tilt(_number(told.get("pers:pitch"), 0), _number(told.get("pers:roll"), 0))
    # A sphere's thumbnail is only its middle, and no thumbnail has the tag that sets it upright.
    has_thumbnail = view.cover is None and bool(exif) and orientation == 1
    order = rank, shot.time_s, str(told.get("original_file:name"))
    yaw_deg = _number(told.get("pers:yaw"), 0) % 360
    is_tagged = any(abs(wrap_deg(_number(exif.get(tag)) - yaw_deg)) < 0.5 for tag in _HEADING_TAGS)
    assets = _assets(item["assets"], has_thumbnail)
    return Photo(shot, order, view, size_px, tilt, assets, yaw_deg, is_tagged)


def _view(camera: dict[str, Any], exif: dict[str, Any], given_deg: float | None) -> View:
    field_deg, size = _number(camera.get("field_of_view")), camera.get("sensor_array_dimensions")
    if field_deg == 360 and size and (margins := camera.get("visible_area")):
        left, top, right, bottom = (a / b for a, b in zip(margins, size * 2, strict=True))
        cover = Cover(left, top, 1 - left - right, 1 - top - bottom)
        if not (0 < cover.width <= 1 and 0 < cover.height <= 1 and abs(left) <= 1 >= abs(top)):
            raise PictureError("malformed items")
        return View(cover)
    if field_deg == 360:
        return View(WHOLE)
    if 10 <= field_deg < 360:
        return View(None, field_deg, "longer")
    if 5 <= (focal_mm := _number(exif.get("Exif.Photo.FocalLengthIn35mmFilm"))) <= 200:
        return View(None, 2 * math.degrees(math.atan(_FILM_DIAGONAL_MM / 2 / focal_mm)), "diagonal")
    if given_deg:
        return View(WHOLE if given_deg == 360 else None, given_deg)
    if size and is_two_to_one(*size):
        return View(WHOLE, is_guessed=True)
    raise PictureError(_NO_FIELD)


def _assets(assets: dict[str, Any], has_thumbnail: bool) -> list[tuple[float, str]]:
    found = [
        (width_px, assets[name].get("href"))
        for name, width_px in _WIDTHS_PX.items()
        if name in assets and (has_thumbnail or name != "thumb")
    ]
    if not (usable := [asset for asset in found if is_web_address(asset[1])]):
        raise PictureError("no http or https link to a picture")
    return usable


def _credit(item: Item) -> str:
    told = item["properties"]
    makers = [
        provider.get("name")
        for provider in item.get("providers") or []
        if "producer" in (provider.get("roles") or ["producer"])
    ]
    # An account's name and its photographs' artist are often one name in two spellings.
    names = {str(n).casefold(): str(n) for n in [told.get("geovisio:producer"), *makers] if n}
    links = [each.get("href") for each in item.get("links") or [] if each.get("rel") == "license"]
    licence = told.get("license")
    if links and licence in (None, "proprietary", "various", "other"):
        licence = links[0]
    maker = " and ".join(names.values()) or "an unnamed producer"
    credit = f"{maker}, {licence or 'no licence stated'}, via Panoramax"
    return "".join(letter if letter.isprintable() else " " for letter in credit)


def _number(value: Any, default: float = math.nan) -> float:
    try:
        return float(value) if math.isfinite(float(value)) else default
    except (TypeError, ValueError):
        return default
