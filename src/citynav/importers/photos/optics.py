"""What a picture's tags say about its lens, its place on the sphere and its tilt."""

import math

from PIL.ExifTags import Base

from citynav.city.cameras.patches import LEVEL, Tilt
from citynav.city.cameras.pictures import WHOLE, Cover, PictureError, is_two_to_one
from citynav.importers.photos.metadata import Metadata, number, text

_PROJECTIONS = ("", "equirectangular", "flat", "rectilinear", "perspective", "cubemap")
_WIDEST_FLAT_LENS_MM, _WIDEST_MAIN_LENS_MM = 12, 20
_FILM_WIDTH_MM, _FILM_DIAGONAL_MM = 36.0, math.hypot(36, 24)
_MM_PER_UNIT = {2: 25.4, 3: 10.0, 4: 1.0, 5: 0.001}
_WIDEST_FRAME = 2.4  # times as wide as high; beyond it are phones' swept panoramas
_NARROWEST_DEG, _WIDEST_DEG = 20.0, 170.0


def told_cover(meta: Metadata) -> Cover | None:
    """GPano's sizes may be those before a downsizing, so only their ratios count."""
    (width, height), projection = meta.size, meta.xmp.get("projectiontype", "").lower()
    if projection not in _PROJECTIONS:
        raise PictureError("not equirectangular")
    if projection not in ("", "equirectangular"):
        return None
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


def is_told_flat(meta: Metadata) -> bool:
    if meta.xmp.get("projectiontype", "").lower() in ("flat", "rectilinear", "perspective"):
        return True
    return number(meta.exif.get(Base.FocalLengthIn35mmFilm)) >= _WIDEST_FLAT_LENS_MM


def told_field_deg(meta: Metadata) -> float:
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
        if film_mm / zoom < _WIDEST_MAIN_LENS_MM and text(meta.exif.get(Base.Make)) != "Apple":
            film_mm *= zoom
        # Equivalence is by the diagonal, but wider frames are cut from the sensor's whole width.
        long_mm = min(_FILM_DIAGONAL_MM / math.hypot(1, 1 / aspect), _FILM_WIDTH_MM)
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


def told_tilt(meta: Metadata, is_sphere: bool) -> Tilt:
    """GPano's pose, else a DJI gimbal's, whose spheres are stitched level whatever it says."""
    pitch_deg, roll_deg = (number(meta.xmp.get(f"pose{a}degrees")) for a in ("pitch", "roll"))
    if math.isnan(pitch_deg) and math.isnan(roll_deg) and not is_sphere:
        pitch_deg, roll_deg = (number(meta.xmp.get(f"gimbal{a}degree")) for a in ("pitch", "roll"))
        roll_deg = math.remainder(roll_deg, 180)  # some gimbals write 180 for upright
    pitch_deg, roll_deg = (each if abs(each) <= 360 else 0.0 for each in (pitch_deg, roll_deg))
    if meta.exif.get(Base.Orientation) in (3, 6, 8):  # which has undone the quarter turns
        roll_deg = math.remainder(roll_deg, 90)
    return Tilt(pitch_deg, roll_deg) if pitch_deg or roll_deg else LEVEL


def all_round(size: tuple[int, int]) -> Cover:
    """Of a picture said to be a sphere. One wider than 2:1 is a band around the horizon."""
    share = 1.0 if is_two_to_one(*size) else min(2 * size[1] / size[0], 1.0)
    return Cover(0.0, (1 - share) / 2, 1.0, share)
