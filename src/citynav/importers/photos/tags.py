"""What a picture's EXIF and XMP say about its place, time, heading, tilt and lens."""

import math
import re
from collections.abc import Mapping
from datetime import datetime, timezone
from fractions import Fraction
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

from PIL import Image
from PIL.ExifTags import GPS, IFD, Base
from pillow_heif import register_heif_opener
from pygeomag import GeoMag

from citynav.city.cameras.patches import LEVEL, Tilt
from citynav.city.cameras.pictures import WHOLE, Cover, PictureError, is_two_to_one, open_picture
from citynav.city.geodesy import on_earth

HEIC = (".heic", ".heif", ".hif")
_MODES_OF_DATA = ("1", "I", "F", "I;16", "I;16B", "I;16L")
_MOST_LENSES = 8  # a sphere of more pictures was swept by hand, which takes minutes
_FLAT_PROJECTIONS = ("flat", "rectilinear", "perspective")
_WIDEST_FLAT_LENS_MM, _WIDEST_MAIN_LENS_MM = 12, 20
_FILM_WIDTH_MM, FILM_DIAGONAL_MM = 36.0, math.hypot(36, 24)
_MM_PER_UNIT = {2: 25.4, 3: 10.0, 4: 1.0, 5: 0.001}
_WIDEST_FRAME = 2.4  # times as wide as high; beyond it are phones' swept panoramas
_NARROWEST_DEG, _WIDEST_DEG = 20.0, 170.0
_YEAR_S = 365.25 * 86_400

register_heif_opener()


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
    heading_is_magnetic: bool
    course_deg: float  # of travel, by the receiver
    tilt: Tilt
    cover: Cover | None  # where it is told to be a sphere, or a part of one
    is_flat: bool  # is told to be
    field_deg: float  # NaN if it is not told


class _Metadata(NamedTuple):
    size: tuple[int, int]  # width and height, once turned upright
    orientation: int | None
    exif: Mapping[int, Any]
    gps: Mapping[int, Any]
    xmp: Mapping[str, str]  # by lower-case name without a namespace

    def of_gps(self, tag: GPS) -> Any:
        return self.gps.get(tag, self.xmp.get(tag.name.lower()))


def read_tags(path: Path) -> Tags:
    """A `PictureError` says why the file is no photograph that can serve."""
    meta = _read_metadata(path)
    exif, xmp, cover = meta.exif, meta.xmp, _cover(meta)
    try:
        place, why_no_place = _place(meta), ""
    except PictureError as error:
        place, why_no_place = (math.nan, math.nan), str(error)
    taken_s = (
        exif_time_s(exif.get(Base.DateTimeOriginal), exif.get(Base.SubsecTimeOriginal))
        or exif_time_s(exif.get(Base.DateTimeDigitized), exif.get(Base.SubsecTimeDigitized))
        or exif_time_s(xmp.get("datetimeoriginal"))
    )
    is_swept = number(xmp.get("sourcephotoscount")) > _MOST_LENSES
    error_m = number(meta.of_gps(GPS.GPSHPositioningError))
    credits = dict.fromkeys(one_line(exif.get(tag)) for tag in (Base.Artist, Base.Copyright))
    is_moving = number(meta.gps.get(GPS.GPSSpeed)) != 0
    has_flat_lens = number(exif.get(Base.FocalLengthIn35mmFilm)) >= _WIDEST_FLAT_LENS_MM
    return Tags(
        meta.size,
        one_line(f"{one_line(exif.get(Base.Model))} {one_line(exif.get(Base.BodySerialNumber))}"),
        ", ".join(filter(None, credits)),
        taken_s or exif_time_s(exif.get(Base.DateTime)),
        not taken_s,
        0.0 if is_swept else _fix_time_s(meta),
        *place,
        why_no_place,
        one_line(meta.of_gps(GPS.GPSStatus)).upper() in ("V", "VOID", "INVALID"),
        error_m if error_m > 0 else math.nan,
        *_heading(meta, cover is not None),
        _angle_deg(meta.of_gps(GPS.GPSTrack)) if is_moving else math.nan,
        _tilt(meta, cover is not None),
        cover,
        has_flat_lens or xmp.get("projectiontype", "").lower() in _FLAT_PROJECTIONS,
        _field_deg(meta),
    )


def true_heading_deg(tags: Tags) -> float:
    """A magnetic heading is turned by the World Magnetic Model's declination, there and then."""
    if not tags.heading_is_magnetic:
        return tags.heading_deg
    year = 1970 + tags.time_s / _YEAR_S
    # The models span these years, and an earlier date is that of a clock that was never set.
    year = min(year, 2029.9) if year >= 2010 else 2025.0
    return tags.heading_deg + _declination_deg(
        *(round(each, 1) for each in (tags.lat_deg, tags.lng_deg, year))
    )


@lru_cache
def _declination_deg(lat_deg: float, lng_deg: float, year: float) -> float:
    return GeoMag(base_year=int(year)).calculate(lat_deg, lng_deg, 0, year).d


def _read_metadata(path: Path) -> _Metadata:
    bad_heic = "HEIC files that cannot be decoded: export them again, or convert them to JPEG"
    with open_picture(path, bad_heic if path.suffix.lower() in HEIC else "") as picture:
        if picture.mode in _MODES_OF_DATA:
            raise PictureError("depth maps or masks")
        exif, (width, height) = picture.getexif(), picture.size
        orientation = exif.get(Base.Orientation)
        return _Metadata(
            (height, width) if orientation in (5, 6, 7, 8) else (width, height),
            # libheif turns a picture itself, and then resets the tag.
            picture.info.get("original_orientation") or orientation,
            {**exif, **exif.get_ifd(IFD.Exif)},
            exif.get_ifd(IFD.GPSInfo),
            _xmp(picture),
        )


def _xmp(picture: Image.Image) -> dict[str, str]:
    """Whether written as attributes or as elements."""
    try:
        root = ElementTree.fromstring((picture.info.get("xmp") or b"").rstrip(b"\0"))
    except (ElementTree.ParseError, ValueError, LookupError):
        return {}
    pairs = (pair for each in root.iter() for pair in [(each.tag, each.text), *each.items()])
    return {name.rpartition("}")[2].lower(): value.strip() for name, value in pairs if value}


def number(value: Any, default: float = math.nan) -> float:
    """`default` for whatever is no finite number, such as the rational 0/0."""
    try:
        found = float(Fraction(value) if isinstance(value, str) and "/" in value else value)
    except (TypeError, ValueError, ArithmeticError):
        return default
    return found if math.isfinite(found) else default


def one_line(value: Any) -> str:
    """On one line, without the padding that cameras add."""
    plain = value.decode(errors="replace") if isinstance(value, bytes) else str(value or "")
    return " ".join("".join(c if c.isprintable() else " " for c in plain).split())


def _heading(meta: _Metadata, is_sphere: bool) -> tuple[float, bool]:
    """Degrees, and whether they count from magnetic north."""
    direction_deg = _angle_deg(meta.of_gps(GPS.GPSImgDirection))
    pose_deg = _angle_deg(meta.xmp.get("poseheadingdegrees"))
    upright = not is_sphere and abs(number(meta.xmp.get("gimbalrolldegree"))) < 90
    gimbal_deg = _angle_deg(meta.xmp.get("gimbalyawdegree")) if upright else math.nan
    is_magnetic = one_line(meta.of_gps(GPS.GPSImgDirectionRef)).upper().startswith("M")
    told_deg = [pose_deg, direction_deg] if is_magnetic else [direction_deg, pose_deg]
    told_deg = [each for each in (*told_deg, gimbal_deg) if math.isfinite(each)]
    # A zero beside a real heading is a placeholder.
    heading_deg = next(filter(None, told_deg), 0.0) if told_deg else math.nan
    return heading_deg, is_magnetic and heading_deg == direction_deg


def _angle_deg(value: Any) -> float:
    return number(value) % 360 if abs(number(value)) <= 360 else math.nan


def _place(meta: _Metadata) -> tuple[float, float]:
    """EXIF's, else XMP's. The `PictureError` is about the first that is there."""
    gps, xmp, faults = meta.gps, meta.xmp, []
    if GPS.GPSLatitude in gps and GPS.GPSLongitude in gps:
        lat_deg, lng_deg = _degrees(gps[GPS.GPSLatitude]), _degrees(gps[GPS.GPSLongitude])
        sides = {GPS.GPSLatitudeRef: ("N", "S"), GPS.GPSLongitudeRef: ("E", "W")}
        letters = [one_line(gps.get(tag)).upper()[:1] for tag in sides]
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


def exif_time_s(value: Any, decimals: Any = "") -> float:
    """0 for a blank, and for the very start of 1970, which is also written for one."""
    try:
        year, month, day, hour, minute, second = map(int, re.findall(r"\d+", one_line(value))[:6])
        whole_s = datetime(year, month, day, hour, minute, second, tzinfo=timezone.utc).timestamp()
    except (ValueError, OverflowError):
        return 0.0
    return whole_s + float("0." + re.sub(r"[^0-9]", "", one_line(decimals)))


def _fix_time_s(meta: _Metadata) -> float:
    day_s = exif_time_s(f"{one_line(meta.gps.get(GPS.GPSDateStamp))} 0:0:0")
    hours = _degrees(meta.gps.get(GPS.GPSTimeStamp))
    return round(day_s + 3600 * hours, 3) if day_s and 0 <= hours <= 24 else 0.0


def _cover(meta: _Metadata) -> Cover | None:
    """GPano's sizes may be those before a downsizing, so only their ratios count."""
    (width, height), projection = meta.size, meta.xmp.get("projectiontype", "").lower()
    if projection in (*_FLAT_PROJECTIONS, "cubemap"):
        return None
    if projection not in ("", "equirectangular"):
        raise PictureError("not equirectangular")
    left, top, across, down = (
        number(meta.xmp.get(f"croppedarea{name}pixels"))
        for name in ("left", "top", "imagewidth", "imageheight")
    )
    full_across, full_down = (
        number(meta.xmp.get(f"fullpano{name}pixels")) for name in ("width", "height")
    )
    full_down = full_down if full_down > 0 else full_across / 2
    fits = 0 < across <= full_across and 0 < down <= full_down
    if fits and abs(left) <= full_across and abs(top) <= full_down:
        if abs(width * down / across - height) > 1 + 0.02 * height:
            raise PictureError("cropped since their GPano tags were written")
        return Cover(left / full_across, top / full_down, across / full_across, down / full_down)
    return WHOLE if projection and is_two_to_one(width, height) else None


def _field_deg(meta: _Metadata) -> float:
    """Across the upright picture. NaN where it is not told, or the picture was cropped since."""
    short_px, long_px = sorted(meta.size)
    aspect = long_px / short_px
    short_taken_px, long_taken_px = sorted(
        number(meta.exif.get(tag)) for tag in (Base.ExifImageWidth, Base.ExifImageHeight)
    )
    if aspect > _WIDEST_FRAME or abs(short_taken_px * aspect - long_taken_px) > long_taken_px / 30:
        return math.nan
    zoom = max(1.0, number(meta.exif.get(Base.DigitalZoomRatio)))
    film_mm = number(meta.exif.get(Base.FocalLengthIn35mmFilm))
    if film_mm > 0:
        # Some makers count the zoom in. It cannot be, if that leaves too wide a lens.
        if film_mm / zoom < _WIDEST_MAIN_LENS_MM and one_line(meta.exif.get(Base.Make)) != "Apple":
            film_mm *= zoom
        # Equivalence is by the diagonal, but wider frames are cut from the sensor's whole width.
        long_mm = min(FILM_DIAGONAL_MM / math.hypot(1, 1 / aspect), _FILM_WIDTH_MM)
        return _across_deg(meta.size[0], film_mm / long_mm * long_px)
    unit_mm = _MM_PER_UNIT.get(meta.exif.get(Base.FocalPlaneResolutionUnit, 2), math.nan)
    px_per_mm = number(meta.exif.get(Base.FocalPlaneXResolution)) / unit_mm
    scale = long_px / long_taken_px if long_taken_px > 0 else 1.0
    focal_px = number(meta.exif.get(Base.FocalLength)) * zoom * px_per_mm * scale
    field_deg = _across_deg(meta.size[0], focal_px)
    # An editor that downsizes may rewrite the size and leave the resolution.
    return field_deg if field_deg >= _NARROWEST_DEG else math.nan


def _across_deg(width_px: int, focal_px: float) -> float:
    field_deg = math.degrees(2 * math.atan2(width_px / 2, focal_px))
    return field_deg if 0 < field_deg < _WIDEST_DEG else math.nan


def _tilt(meta: _Metadata, is_sphere: bool) -> Tilt:
    """GPano's pose, else a DJI gimbal's, whose spheres are stitched level whatever it says."""
    pitch_deg, roll_deg = (number(meta.xmp.get(f"pose{a}degrees")) for a in ("pitch", "roll"))
    if math.isnan(pitch_deg) and math.isnan(roll_deg) and not is_sphere:
        pitch_deg, roll_deg = (number(meta.xmp.get(f"gimbal{a}degree")) for a in ("pitch", "roll"))
        roll_deg = math.remainder(roll_deg, 180)  # some gimbals write 180 for upright
    pitch_deg, roll_deg = (each if abs(each) <= 360 else 0.0 for each in (pitch_deg, roll_deg))
    if meta.orientation in (3, 6, 8):  # which has undone the quarter turns
        roll_deg = math.remainder(roll_deg, 90)
    return Tilt(pitch_deg, roll_deg) if pitch_deg or roll_deg else LEVEL
