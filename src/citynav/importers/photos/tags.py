"""What a picture's EXIF and XMP say about where, when and which way it was taken."""

import math
import re
from datetime import datetime, timezone
from pathlib import Path
from typing import Any, NamedTuple

from PIL.ExifTags import GPS, Base

from citynav.city.cameras.patches import Tilt
from citynav.city.cameras.pictures import Cover, PictureError
from citynav.city.geodesy import on_earth
from citynav.importers.photos import optics
from citynav.importers.photos.metadata import Metadata, number, read_metadata, text

_MODES_OF_DATA = ("1", "I", "F", "I;16", "I;16B", "I;16L")
_MOST_LENSES = 8  # a sphere of more pictures was swept by hand, which takes minutes


class Tags(NamedTuple):
    size: tuple[int, int]  # width and height, upright
    camera: str
    credit: str
    time_s: float  # by the camera's clock; 0 if it is not told
    time_is_of_file: bool  # only when it was last saved is told
    fix_time_s: float  # by the receiver; 0 if it is not told
    lat_deg: float
    lng_deg: float
    why_no_place: str  # empty if there is one
    is_void: bool  # the receiver says that it had no fix
    error_m: float
    heading_deg: float  # of the picture's, or the whole sphere's, middle; NaN if it is not told
    heading_is_xmp_zero: bool  # which cameras without a compass write
    heading_is_magnetic: bool
    course_deg: float  # of travel, by the receiver
    tilt: Tilt
    cover: Cover | None  # where it is told to be a sphere, or a part of one
    is_flat: bool  # is told to be
    field_deg: float  # NaN if it is not told


def read_tags(path: Path) -> Tags:
    """A `PictureError` says why the file is no photograph that can serve."""
    meta = read_metadata(path)
    _, mode, exif, gps, xmp = meta
    if mode in _MODES_OF_DATA:
        raise PictureError("depth maps or masks")
    cover = optics.told_cover(meta)
    try:
        place, why_no_place = _place(meta), ""
    except PictureError as error:
        place, why_no_place = (math.nan, math.nan), str(error)
    taken_s = (
        _time_s(exif.get(Base.DateTimeOriginal), exif.get(Base.SubsecTimeOriginal))
        or _time_s(exif.get(Base.DateTimeDigitized), exif.get(Base.SubsecTimeDigitized))
        or _time_s(xmp.get("datetimeoriginal"))
    )
    is_swept = number(xmp.get("sourcephotoscount")) > _MOST_LENSES
    error_m = number(gps.get(GPS.GPSHPositioningError, xmp.get("gpshpositioningerror")))
    credits = dict.fromkeys(text(exif.get(tag)) for tag in (Base.Artist, Base.Copyright))
    heading_deg, is_xmp_zero, is_magnetic = _heading(meta, cover is not None)
    is_moving = number(gps.get(GPS.GPSSpeed)) != 0
    return Tags(
        meta.size,
        text(f"{text(exif.get(Base.Model))} {text(exif.get(Base.BodySerialNumber))}"),
        ", ".join(filter(None, credits)),
        taken_s or _time_s(exif.get(Base.DateTime)),
        not taken_s,
        0.0 if is_swept else _fix_time_s(meta),
        place[0],
        place[1],
        why_no_place,
        text(gps.get(GPS.GPSStatus, xmp.get("gpsstatus"))).upper() in ("V", "VOID", "INVALID"),
        error_m if error_m > 0 else math.nan,
        heading_deg,
        is_xmp_zero,
        is_magnetic,
        _angle_deg(gps.get(GPS.GPSTrack, xmp.get("gpstrack"))) if is_moving else math.nan,
        optics.told_tilt(meta, cover is not None),
        cover,
        optics.is_told_flat(meta),
        optics.told_field_deg(meta),
    )


def _heading(meta: Metadata, is_sphere: bool) -> tuple[float, bool, bool]:
    """Degrees, whether they are only GPano's zero, and whether they count from magnetic north."""
    gps, xmp = meta.gps, meta.xmp
    direction_deg = _angle_deg(gps.get(GPS.GPSImgDirection, xmp.get("gpsimgdirection")))
    north = text(gps.get(GPS.GPSImgDirectionRef, xmp.get("gpsimgdirectionref")))
    pose_deg = _angle_deg(xmp.get("poseheadingdegrees"))
    upright = not is_sphere and abs(number(xmp.get("gimbalrolldegree"))) < 90
    gimbal_deg = _angle_deg(xmp.get("gimbalyawdegree")) if upright else math.nan
    is_magnetic = north.upper().startswith("M")
    told_deg = [pose_deg, direction_deg] if is_magnetic else [direction_deg, pose_deg]
    told_deg = [each for each in (*told_deg, gimbal_deg) if math.isfinite(each)]
    # A zero beside a real heading is a placeholder.
    heading_deg = next(filter(None, told_deg), 0.0) if told_deg else math.nan
    is_xmp_zero = pose_deg == 0 and math.isnan(direction_deg)
    return heading_deg, is_xmp_zero, is_magnetic and heading_deg == direction_deg


def _angle_deg(value: Any) -> float:
    return number(value) % 360 if abs(number(value)) <= 360 else math.nan


def _place(meta: Metadata) -> tuple[float, float]:
    """EXIF's, else XMP's. The `PictureError` is about the first that is there."""
    gps, xmp, faults = meta.gps, meta.xmp, []
    if GPS.GPSLatitude in gps and GPS.GPSLongitude in gps:
        lat_deg, lng_deg = _degrees(gps[GPS.GPSLatitude]), _degrees(gps[GPS.GPSLongitude])
        sides = {GPS.GPSLatitudeRef: ("N", "S"), GPS.GPSLongitudeRef: ("E", "W")}
        letters = [text(gps.get(tag)).upper()[:1] for tag in sides]
        missing = [t.name for t, side in zip(sides, letters, strict=True) if side not in sides[t]]
        if math.isnan(lat_deg + lng_deg):
            faults.append("no fix: GPSLatitude or GPSLongitude is 0/0 or empty")
        elif not _is_place(lat_deg, lng_deg):
            faults.append("bad coordinates")
        elif missing:
            faults.append(f"no hemisphere: they lack {' and '.join(missing)}")
        else:
            return _signed(lat_deg, letters[0]), _signed(lng_deg, letters[1])
    elif GPS.GPSLatitude in gps or GPS.GPSLongitude in gps:
        faults.append(f"they lack GPS{'Longitude' if GPS.GPSLatitude in gps else 'Latitude'}")
    if "gpslatitude" in xmp and "gpslongitude" in xmp:
        place = _xmp_degrees(xmp["gpslatitude"]), _xmp_degrees(xmp["gpslongitude"])
        if _is_place(*place):
            return place
        faults.append("bad coordinates")
    raise PictureError(faults[0] if faults else "no position")


def _is_place(lat_deg: float, lng_deg: float) -> bool:
    return on_earth(lat_deg, lng_deg) and not lat_deg == lng_deg == 0


def _degrees(parts: Any) -> float:
    """From degrees, minutes and seconds. A part that is not used may be written as 0/0."""
    whole, *rest = (parts if isinstance(parts, tuple | list) else [parts]) or [None]
    used = [0 if getattr(part, "numerator", 1) == 0 else number(part) for part in rest[:2]]
    size_deg = abs(number(whole)) + sum(abs(part) / 60**i for i, part in enumerate(used, 1))
    return math.copysign(size_deg, number(whole))


def _signed(angle_deg: float, side: str) -> float:
    return -abs(angle_deg) if side in ("S", "W") else angle_deg


def _xmp_degrees(value: str) -> float:
    """From `48,32.5N`, or a signed decimal."""
    side = value[-1:].upper()
    if side in ("N", "S", "E", "W"):
        return _signed(_degrees(value[:-1].split(",")), side)
    return number(value)


def _time_s(value: Any, decimals: Any = "") -> float:
    """0 for a blank, and for the very start of 1970, which is also written for one."""
    try:
        year, month, day, hour, minute, second = map(int, re.findall(r"\d+", text(value))[:6])
        whole_s = datetime(year, month, day, hour, minute, second, tzinfo=timezone.utc).timestamp()
    except (ValueError, OverflowError):
        return 0.0
    return whole_s + float("0." + re.sub(r"[^0-9]", "", text(decimals)))


def _fix_time_s(meta: Metadata) -> float:
    day_s = _time_s(f"{text(meta.gps.get(GPS.GPSDateStamp))} 0:0:0")
    hours = _degrees(meta.gps.get(GPS.GPSTimeStamp))
    return round(day_s + 3600 * hours, 3) if day_s and 0 <= hours <= 24 else 0.0
