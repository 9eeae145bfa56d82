"""What a panorama's EXIF and XMP say about where, when and which way it was taken."""

import math
import re
from collections.abc import Mapping
from datetime import UTC, datetime
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

from PIL import Image
from PIL.ExifTags import GPS, IFD, Base

from citynav.city.cameras.pictures import WHOLE, Cover, PictureError, is_two_to_one, open_picture
from citynav.city.geodesy import on_earth

_WIDEST_FLAT_LENS_MM = 12
_TURNED_ORIENTATIONS = (5, 6, 7, 8)


class Tags(NamedTuple):
    camera: str
    time_s: float  # by the camera's clock; 0 if it is not told
    lat_deg: float
    lng_deg: float
    heading_deg: float  # of the whole sphere's middle; NaN if it is not told
    heading_is_xmp_zero: bool  # which cameras without a compass write
    cover: Cover


def read_tags(path: Path) -> Tags:
    """A `PictureError` says why the file is no geotagged panorama."""
    with open_picture(path) as picture:
        exif, xmp, size = picture.getexif(), _xmp(picture), picture.size
        gps, shot = exif.get_ifd(IFD.GPSInfo), exif.get_ifd(IFD.Exif)
    width, height = size[::-1] if exif.get(Base.Orientation) in _TURNED_ORIENTATIONS else size
    cover = _cover(width, height, xmp, _number(shot.get(Base.FocalLengthIn35mmFilm)))
    lat_deg, lng_deg = _place(gps, xmp)
    direction_deg = _number(gps.get(GPS.GPSImgDirection, xmp.get("gpsimgdirection")))
    pose_deg = _number(xmp.get("poseheadingdegrees"))
    told_deg = [each for each in (direction_deg, pose_deg) if math.isfinite(each)]
    # A zero beside a real heading is a placeholder.
    heading_deg = next(filter(None, told_deg), 0.0) if told_deg else math.nan
    return Tags(
        f"{exif.get(Base.Model, '')} {shot.get(Base.BodySerialNumber, '')}",
        _time_s(shot.get(Base.DateTimeOriginal, exif.get(Base.DateTime)), shot),
        lat_deg,
        lng_deg,
        heading_deg,
        pose_deg == 0 and math.isnan(direction_deg),
        cover,
    )


def _xmp(picture: Image.Image) -> dict[str, str]:
    """By lower-case name without a namespace, whether written as an attribute or an element."""
    try:
        root = ElementTree.fromstring(picture.info.get("xmp", b"").rstrip(b"\0"))
    except (ElementTree.ParseError, ValueError, LookupError):
        return {}
    pairs = (pair for each in root.iter() for pair in [(each.tag, each.text), *each.items()])
    return {name.rpartition("}")[2].lower(): text.strip() for name, text in pairs if text}


def _cover(width: int, height: int, xmp: Mapping[str, str], lens_mm: float) -> Cover:
    """GPano's sizes may be those before a downsizing, so only their ratios count."""
    projection = xmp.get("projectiontype", "").lower()
    if projection not in ("", "equirectangular"):
        raise PictureError("not equirectangular")
    left, top, across, down, full_across, full_down = (
        _number(xmp.get(f"{name}pixels"))
        for name in (
            "croppedarealeft",
            "croppedareatop",
            "croppedareaimagewidth",
            "croppedareaimageheight",
            "fullpanowidth",
            "fullpanoheight",
        )
    )
    full_down = full_down if full_down > 0 else full_across / 2
    fits = 0 < across <= full_across < math.inf and 0 < down <= full_down < math.inf
    if fits and abs(left) <= full_across and abs(top) <= full_down:
        if abs(width * down / across - height) > 1 + 0.02 * height:
            raise PictureError("cropped since their GPano tags were written")
        return Cover(left / full_across, top / full_down, across / full_across, down / full_down)
    if not is_two_to_one(width, height) or (not projection and lens_mm >= _WIDEST_FLAT_LENS_MM):
        raise PictureError("flat pictures")
    return WHOLE


def _place(gps: Mapping[int, Any], xmp: Mapping[str, str]) -> tuple[float, float]:
    if GPS.GPSLatitude in gps and GPS.GPSLongitude in gps:
        lat_deg = _degrees(gps[GPS.GPSLatitude], gps.get(GPS.GPSLatitudeRef))
        lng_deg = _degrees(gps[GPS.GPSLongitude], gps.get(GPS.GPSLongitudeRef))
    elif "gpslatitude" in xmp and "gpslongitude" in xmp:
        lat_deg, lng_deg = _xmp_degrees(xmp["gpslatitude"]), _xmp_degrees(xmp["gpslongitude"])
    else:
        raise PictureError("no position")
    if not on_earth(lat_deg, lng_deg) or lat_deg == lng_deg == 0:
        raise PictureError("bad coordinates")
    return lat_deg, lng_deg


def _degrees(parts: Any, hemisphere: Any) -> float:
    """From degrees, minutes and seconds. Without its hemisphere a coordinate is NaN."""
    sign = {"N": 1, "E": 1, "S": -1, "W": -1}.get(str(hemisphere).upper()[:1] * bool(hemisphere))
    parts = parts if isinstance(parts, tuple | list) else [parts]
    return (sign or math.nan) * sum(_number(part) / 60**i for i, part in enumerate(parts[:3]))


def _xmp_degrees(text: str) -> float:
    """From `48,32.5N`, or a signed decimal."""
    return _degrees(text[:-1].split(","), text[-1]) if text[-1:].isalpha() else _number(text)


def _number(value: Any) -> float:
    try:
        return float(Fraction(value) if isinstance(value, str) and "/" in value else value)
    except (TypeError, ValueError, ArithmeticError):
        return math.nan


def _time_s(text: Any, shot: Mapping[int, Any]) -> float:
    try:
        year, month, day, hour, minute, second = map(int, re.findall(r"\d+", str(text))[:6])
        whole_s = datetime(year, month, day, hour, minute, second, tzinfo=UTC).timestamp()
    except (ValueError, OverflowError):
        return 0.0
    return whole_s + float("0." + re.sub(r"[^0-9]", "", str(shot.get(Base.SubsecTimeOriginal))))
