"""A picture's EXIF and XMP, as they were written."""

import math
from collections.abc import Mapping
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

from PIL import Image
from PIL.ExifTags import IFD, Base

from citynav.city.cameras.pictures import open_picture

_TURNED_ORIENTATIONS = (5, 6, 7, 8)


class Metadata(NamedTuple):
    size: tuple[int, int]  # width and height, once turned upright
    mode: str  # Pillow's
    exif: Mapping[int, Any]
    gps: Mapping[int, Any]
    xmp: Mapping[str, str]  # by lower-case name without a namespace


def read_metadata(path: Path) -> Metadata:
    with open_picture(path) as picture:
        exif, (width, height) = picture.getexif(), picture.size
        size = (height, width) if exif.get(Base.Orientation) in _TURNED_ORIENTATIONS else None
        tags, gps = {**exif, **exif.get_ifd(IFD.Exif)}, exif.get_ifd(IFD.GPSInfo)
        return Metadata(size or picture.size, picture.mode, tags, gps, _xmp(picture))


def number(value: Any) -> float:
    """NaN for whatever is no finite number, such as the rational 0/0."""
    try:
        found = float(Fraction(value) if isinstance(value, str) and "/" in value else value)
    except (TypeError, ValueError, ArithmeticError):
        return math.nan
    return found if math.isfinite(found) else math.nan


def text(value: Any) -> str:
    """On one line, without the padding that cameras add."""
    plain = value.decode(errors="replace") if isinstance(value, bytes) else str(value or "")
    return " ".join("".join(c if c.isprintable() else " " for c in plain).split())


def _xmp(picture: Image.Image) -> dict[str, str]:
    """Whether written as attributes or as elements."""
    try:
        root = ElementTree.fromstring(picture.info.get("xmp", b"").rstrip(b"\0"))
    except (ElementTree.ParseError, ValueError, LookupError):
        return {}
    pairs = (pair for each in root.iter() for pair in [(each.tag, each.text), *each.items()])
    return {name.rpartition("}")[2].lower(): value.strip() for name, value in pairs if value}
