"""What a STAC item says of its picture."""

import math
from datetime import timezone
from typing import Any, NamedTuple

from citynav.city.cameras.lens import lens_of
from citynav.city.cameras.patches import Optics, Tilt, span_deg
from citynav.city.cameras.pictures import WHOLE, Cover, PictureError, is_two_to_one
from citynav.city.geodesy import on_earth
from citynav.compat import parse_iso_time
from citynav.importers.panoramax.client import is_web_address
from citynav.importers.panoramax.search import Item
from citynav.importers.source import Shot

_WIDTHS_PX = {"thumb": 500, "sd": 2048, "hd": math.inf}
_USUAL_SIZE_PX = (4000, 3000)
_MAX_SIDE_PX = 1_000_000
_FILM_DIAGONAL_MM = math.hypot(36, 24)


class View(NamedTuple):
    """A part of the sphere, or else a flat picture's field."""

    cover: Cover | None
    field_deg: float = 360.0
    along: str = "width"  # of the upright picture; or its "longer" side, or its "diagonal"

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
    return Photo(shot, order, view, size_px, tilt, _assets(item["assets"], has_thumbnail))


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
        return View(WHOLE)
    raise PictureError("flat, with no field of view: give --field-of-view")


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
