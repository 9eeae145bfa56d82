"""What a video's frames show: the sphere, a part of it, or the view through a lens."""

import logging
import math
import struct
from contextlib import suppress
from pathlib import Path
from typing import Any

import av

from citynav.city.cameras.lens import lens_of
from citynav.city.cameras.patches import Optics
from citynav.city.cameras.pictures import WHOLE, Cover, is_two_to_one
from citynav.errors import CitynavError
from citynav.importers.video.gpmf import Field

_EQUIRECTANGULAR, _TILE, _HALF, _RECTILINEAR = 0, 2, 3, 4  # FFmpeg's AVSphericalProjection
_GOPRO_LINEAR, _GOPRO_STRETCHED = ("L", "N"), ("S", "X")  # Linear, Narrow; Super- and HyperView


def quarter_turns(frame: av.VideoFrame) -> int:
    return round(frame.rotation / 90) % 4


def optics_of(
    file: Path,
    frame: av.VideoFrame,
    pixel_aspect: float,
    gopro: dict[bytes, Field],
    field_of_view_deg: float | None,
) -> Optics:
    """Of the frame once it is upright and its pixels are square."""
    warn = logging.getLogger(__name__).warning
    width, height = round(frame.width * pixel_aspect), frame.height
    if quarter_turns(frame) % 2:
        width, height = height, width
    if cover := _tagged_cover(file, frame):
        return cover
    if field_of_view_deg == 360 or (field_of_view_deg is None and is_two_to_one(width, height)):
        return WHOLE
    style = gopro[b"VFOV"].text() if b"VFOV" in gopro else ""
    is_fisheye = bool(style) and style not in _GOPRO_LINEAR
    if style in _GOPRO_STRETCHED:
        warn(f"{file} is in SuperView or HyperView, whose stretch is not undone; film in Wide")
    if field_of_view_deg is not None:
        if is_two_to_one(width, height):
            warn(f"{file} is taken as flat; if it shows the whole sphere, give no --field-of-view")
        return lens_of(width, height, field_of_view_deg, width, is_fisheye)
    with suppress(KeyError, ValueError, IndexError):
        if 10 <= (diagonal_deg := gopro[b"ZFOV"].numbers()[0]) < 360:
            return lens_of(width, height, diagonal_deg, math.hypot(width, height), is_fisheye)
    raise CitynavError(
        f"{file} is flat ({width}x{height}) and does not say how wide it sees: give"
        " --field-of-view, in degrees from its left edge to its right"
    )


def _tagged_cover(file: Path, frame: av.VideoFrame) -> Cover | None:
    # By name, since PyAV 17 cannot list them.
    side_data: Any = frame.side_data
    found = {name: side_data.get(name) for name in ("STEREO3D", "SPHERICAL")}
    tags = {name: bytes(data) for name, data in found.items() if data is not None}
    if any(tags.get("STEREO3D", b"")[:4]) and "SPHERICAL" in tags:
        raise CitynavError(f"{file} is stereoscopic: export one eye's view")
    if "SPHERICAL" not in tags:
        return None
    projection, *bounds = struct.unpack_from("=i12x4I", tags["SPHERICAL"])
    left, top, right, bottom = (bound / 2**32 for bound in bounds)
    if projection in (_EQUIRECTANGULAR, _TILE):
        return Cover(left, top, 1 - left - right, 1 - top - bottom)
    if projection == _HALF:
        return Cover(0.25, 0.0, 0.5, 1.0)
    if projection == _RECTILINEAR:
        return None
    raise CitynavError(f"{file} holds a cube map or fisheyes: export it as equirectangular")
