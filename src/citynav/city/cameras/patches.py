"""Lenses, and projecting a camera's picture onto a city's band or into a standard pinhole view."""

import math
from functools import lru_cache
from typing import NamedTuple

import cv2
import numpy as np
from scipy.spatial.transform import Rotation

from citynav.city.cameras.pictures import Cover, to_band
from citynav.city.view_sizes import Band

_FISHEYE_FROM_DEG = 150.0
_COEFFICIENTS = {"plumb_bob": (4, 5, 8), "rational_polynomial": (8, 12, 14), "equidistant": (4,)}
# The pairs of OpenCV's coefficients that turn with the picture: tangential, prism and tilt.
_DIRECTED = ((3, 2), (8, 10), (9, 11), (12, 13))

KEYFRAME_FOCAL_PX = 250.0  # pixels to a radian in a keyframe's middle, at most
_FINER = 1.5  # a picture is sampled this much finer than the band, against blur and aliasing
_MARGIN_DEG = 30.0  # over which a lens's edges are stretched

FOCAL_PX = 190.0  # of every rectified view
PATCH_PX = 14  # the sides of a rectified view are multiples of this
MOST_ROWS, MOST_COLUMNS = 14, 19  # of patches: 55 by 70 degrees
_LEAST_PATCHES = 2  # on a side


class Lens(NamedTuple):
    """A camera's calibration. The fields mean what they do in `camera_info`."""

    width: int
    height: int
    matrix: tuple[float, ...]  # 3 x 3, row by row
    distortion_model: str = ""
    distortion: tuple[float, ...] = ()

    @classmethod
    def ideal(cls, width: int, height: int, field_of_view_deg: float) -> "Lens":
        focal_px = width / 2 / math.tan(math.radians(field_of_view_deg / 2))
        middle_x, middle_y = (width - 1) / 2, (height - 1) / 2
        return cls(width, height, (focal_px, 0.0, middle_x, 0.0, focal_px, middle_y, 0.0, 0.0, 1.0))

    def checked(self) -> "Lens":
        """Drop a distortion of zeros, or raise a ValueError that says what is wrong."""
        if not np.isfinite([*self.matrix, *self.distortion]).all():
            raise ValueError("the calibration is not finite")
        if min(self.width, self.height, self.matrix[0], self.matrix[4]) <= 0:
            raise ValueError("the camera is not calibrated")
        if not any(self.distortion) and self.distortion_model != "equidistant":
            return self._replace(distortion_model="", distortion=())
        if len(self.distortion) not in _COEFFICIENTS.get(self.distortion_model, ()):
            raise ValueError(
                f"distortion {self.distortion_model!r} with {len(self.distortion)} coefficients"
                " is unknown"
            )
        return self

    def turned(self) -> "Lens":
        """The calibration of its picture after a quarter turn clockwise."""
        focal_x, _, middle_x, _, focal_y, middle_y, *last_row = self.matrix
        matrix = focal_y, 0.0, self.height - 1 - middle_y, 0.0, focal_x, middle_x, *last_row
        distortion = list(self.distortion)
        for x, y in _DIRECTED if self.distortion_model != "equidistant" else ():
            if max(x, y) < len(distortion):
                distortion[x], distortion[y] = -distortion[y], distortion[x]
        return Lens(self.height, self.width, matrix, self.distortion_model, tuple(distortion))


def lens_of(
    width: int,
    height: int,
    field_deg: float,
    across_px: float | None = None,
    is_fisheye: bool = False,
) -> Lens:
    """Make a lens that sees `field_deg` along a line of `across_px` through the picture's middle.

    The line is by default the picture's width. A field too wide for a pinhole makes a fisheye.
    """
    is_fisheye |= field_deg >= _FISHEYE_FROM_DEG
    half_rad = math.radians(field_deg / 2)
    focal_px = (across_px or width) / 2 / (half_rad if is_fisheye else math.tan(half_rad))
    matrix = (focal_px, 0.0, (width - 1) / 2, 0.0, focal_px, (height - 1) / 2, 0.0, 0.0, 1.0)
    if is_fisheye:
        return Lens(width, height, matrix, "equidistant", (0.0,) * 4)
    return Lens(width, height, matrix)


Optics = Cover | Lens
"""How a picture's pixels map to directions: a part of the sphere, or a lens."""


class Tilt(NamedTuple):
    """A camera's angles from level. It is pitched first, and then rolled about where it points."""

    pitch_deg: float = 0.0  # upwards
    roll_deg: float = 0.0  # clockwise as seen from behind, so that its right side dips


LEVEL = Tilt()


class Photograph(NamedTuple):
    """A camera's picture, which may have been scaled since its lens was calibrated."""

    rgb: np.ndarray  # uint8 [H, W, 3]
    optics: Optics
    tilt: Tilt = LEVEL

    def reduced(self) -> "Photograph":
        """Scale it down to a keyframe's resolution, if it is finer."""
        size = _size_px(self.optics, KEYFRAME_FOCAL_PX)
        if self.rgb.shape[1] <= size[0]:
            return self
        return self._replace(rgb=cv2.resize(self.rgb, size, interpolation=cv2.INTER_AREA))


class Patch(NamedTuple):
    """A level band whose middle column faces the way that the picture's middle did.

    Beyond a lens's picture its edges are stretched for a way, as they are in a robot's view.
    Everything else that was not seen is black.
    """

    rgb: np.ndarray  # uint8 [H, W, 3]
    seen: np.ndarray  # bool [H, W]
    source: Photograph | None = None  # unless it was composed of several


def enough_px(optics: Optics, band: Band) -> tuple[int, int]:
    """A width and a height at which to decode a picture, for that band and for a keyframe."""
    finer = 1 if isinstance(optics, Cover) else _FINER
    return _size_px(optics, max(finer * band.width_px / math.tau, KEYFRAME_FOCAL_PX))


def _size_px(optics: Optics, focal_px: float) -> tuple[int, int]:
    if isinstance(optics, Cover):
        return optics.size_px(Band(2 * round(math.pi * focal_px), 0))
    scale = min(focal_px / optics.matrix[0], 1.0)
    return max(2, round(optics.width * scale)), max(2, round(optics.height * scale))


def span_deg(optics: Optics) -> float:
    """How much of the horizon a cover, or a lens from `lens_of`, takes in."""
    if isinstance(optics, Cover):
        return 360 * optics.width
    reach = optics.width / 2 / optics.matrix[0]
    return min(360.0, 2 * math.degrees(reach if optics.distortion_model else math.atan(reach)))


def patch_of(rgb: np.ndarray, optics: Optics, band: Band, tilt: Tilt = LEVEL) -> Patch:
    """Project a picture `[H, W, 3]` onto the band, and level it."""
    source = Photograph(rgb, optics, tilt)
    if isinstance(optics, Cover) and tilt == LEVEL:
        return Patch(to_band(rgb, optics, band), _level_cover(optics, band), source)
    if isinstance(optics, Cover):
        return _tilted_sphere(rgb, optics, band, tilt)._replace(source=source)
    size = _size_px(optics, _FINER * band.width_px / math.tau)
    x, y, seen, near = _lens_maps(optics, size, band, tilt)
    small = cv2.resize(rgb, size, interpolation=cv2.INTER_AREA)
    laid = cv2.remap(small, x, y, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
    return Patch(laid * near[..., None], seen, source)


@lru_cache(maxsize=4)
def _level_rays(band: Band) -> np.ndarray:
    """The direction `[H, W, 3]` of each of the band's pixels: right, down and ahead."""
    columns, rows = (np.arange(count) - (count - 1) / 2 for count in band)
    right_rad, down_rad = np.meshgrid(
        columns * math.tau / band.width_px, rows * math.tau / band.width_px
    )
    level = np.cos(down_rad)
    return np.stack([level * np.sin(right_rad), np.sin(down_rad), level * np.cos(right_rad)], -1)


def tilted(rays: np.ndarray, tilt: Tilt) -> np.ndarray:
    """Turn level `rays` `[..., 3]` into the tilted camera's own axes."""
    return rays @ Rotation.from_euler("XZ", tilt, degrees=True).as_matrix()


@lru_cache(maxsize=16)
def _level_cover(cover: Cover, band: Band) -> np.ndarray:
    return to_band(np.ones((2, 2, 3), np.uint8), cover, band)[..., 0] > 0


def _tilted_sphere(rgb: np.ndarray, cover: Cover, band: Band, tilt: Tilt) -> Patch:
    whole = Band(band.width_px, band.width_px // 2)
    right, down, ahead = np.moveaxis(tilted(_level_rays(band), tilt), -1, 0)
    px_per_rad = band.width_px / math.tau
    x = np.arctan2(right, ahead) * px_per_rad + (whole.width_px - 1) / 2
    y = np.arcsin(down.clip(-1, 1)) * px_per_rad + (whole.height_px - 1) / 2
    maps = x.astype(np.float32), y.clip(0, whole.height_px - 1).astype(np.float32)
    sphere, shown = to_band(rgb, cover, whole), _level_cover(cover, whole).astype(np.uint8)
    laid = cv2.remap(sphere, *maps, cv2.INTER_LINEAR, borderMode=cv2.BORDER_WRAP)
    return Patch(laid, cv2.remap(shown, *maps, cv2.INTER_NEAREST, borderMode=cv2.BORDER_WRAP) > 0)


@lru_cache(maxsize=16)
def _lens_maps(lens: Lens, size: tuple[int, int], band: Band, tilt: Tilt) -> tuple[np.ndarray, ...]:
    """Where the band's pixels lie in a picture of that `size`, and which are in it or near it."""
    share, seen = through_lens(tilted(_level_rays(band), tilt), lens)
    margin = np.ones((1, 2 * round(_MARGIN_DEG * band.width_px / 360) + 1), np.uint8)
    near = cv2.dilate(seen.max(axis=0, keepdims=True).astype(np.uint8), margin) > 0
    x, y = np.moveaxis(share * size - 0.5, -1, 0).astype(np.float32)
    return x, y, seen, np.broadcast_to(near, seen.shape)


def through_lens(rays: np.ndarray, lens: Lens) -> tuple[np.ndarray, np.ndarray]:
    """Where `rays` `[H, W, 3]` fall, in shares of the picture's sides, and which fall within it."""
    is_fisheye = lens.distortion_model == "equidistant"
    matrix, distortion = np.reshape(lens.matrix, (3, 3)), np.array(lens.distortion or [0.0] * 4)
    sideways = np.hypot(rays[..., 0], rays[..., 1]).clip(min=1e-9)
    off_axis_rad, outwards = np.arctan2(sideways, rays[..., 2]), rays[..., :2] / sideways[..., None]
    # Past the picture's corners a distortion's polynomial may bend back into it.
    corner_rad = _corner_rad(lens)
    angle_rad = np.minimum(off_axis_rad, corner_rad)
    if is_fisheye:
        radius = angle_rad * np.polyval([*distortion[::-1], 1], angle_rad**2)
        pixels = outwards * radius[..., None] @ matrix[:2, :2].T + matrix[:2, 2]
    else:
        points = np.dstack([outwards * np.tan(angle_rad)[..., None], np.ones(angle_rad.shape)])
        still = np.zeros(3)
        pixels = cv2.projectPoints(points.reshape(-1, 3), still, still, matrix, distortion)[0]
    share = (pixels.reshape(*angle_rad.shape, 2) + 0.5) / (lens.width, lens.height)
    return share, (abs(share - 0.5) <= 0.5).all(axis=-1) & (off_axis_rad < corner_rad)


def _corner_rad(lens: Lens) -> float:
    """The angle from the axis to the picture's furthest corner, or to where its model ends."""
    matrix, distortion = np.reshape(lens.matrix, (3, 3)), np.array(lens.distortion or [0.0] * 4)
    corners = np.array([(x, y) for x in (-1, lens.width) for y in (-1, lens.height)], float)
    reach = np.linalg.norm((corners - matrix[:2, 2]) / matrix.diagonal()[:2], axis=1).max()
    if lens.distortion_model == "equidistant":
        angle_rad = np.linspace(0, math.radians(120), 481)
        radius = angle_rad * np.polyval([*distortion[::-1], 1], angle_rad**2)
    else:
        angle_rad, still = np.linspace(0, math.radians(88), 353), np.zeros(3)
        points = np.stack([np.tan(angle_rad), 0 * angle_rad, 0 * angle_rad + 1], axis=1)
        bent = cv2.projectPoints(points, still, still, np.eye(3), distortion)[0]
        radius = bent[:, 0, 0].astype(float)
    ends = (radius[1:] >= reach) | (np.diff(radius) <= 0)
    return float(angle_rad[1:][ends.argmax() if ends.any() else -1])


def rectified(photograph: Photograph, turn_deg: float = 0.0) -> np.ndarray | None:
    """Redraw a photograph as a pinhole view, RGB uint8 `[H, W, 3]`; None if too little was seen.

    The view faces `turn_deg` clockwise from the picture's middle. All views have one focal length
    and whole patches, so a narrower camera gives a smaller one. A lens keeps its pitch, as it will
    on the robot.
    """
    rgb, optics, tilt = photograph.reduced()
    tilt = tilt if isinstance(optics, Cover) else Tilt(0.0, tilt.roll_deg)
    if (share := _shares(optics, tilt, turn_deg)) is None:
        return None
    pixels = share * np.array(rgb.shape[1::-1], np.float32) - np.float32(0.5)
    return cv2.remap(rgb, pixels, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)


@lru_cache(maxsize=16)
def _shares(optics: Optics, tilt: Tilt, turn_deg: float) -> np.ndarray | None:
    """Where each of the view's pixels lies in the picture, `[H, W, 2]`, in shares of its sides."""
    right, down = np.meshgrid(*(_offsets(count) for count in (MOST_COLUMNS, MOST_ROWS)))
    rays = np.dstack([right, down, np.ones_like(right)])
    rays = tilted(rays @ Rotation.from_euler("y", -turn_deg, degrees=True).as_matrix(), tilt)
    if isinstance(optics, Cover):
        share, seen = _on_sphere(rays, optics)
    else:
        share, seen = through_lens(rays, optics)
    height, width = seen.shape
    if not len(seen_rows := np.flatnonzero(seen[:, width // 2])):
        return None
    # The sides are cut alike, so that the middle column still faces the view's way.
    across = seen[seen_rows[len(seen_rows) // 2]]
    rows, columns = (
        round(count / PATCH_PX) for count in (len(seen_rows), (across & across[::-1]).sum())
    )
    if min(rows, columns) < _LEAST_PATCHES:
        return None
    top = np.clip(round(seen_rows.mean() - rows * PATCH_PX / 2), 0, height - rows * PATCH_PX)
    left = (width - columns * PATCH_PX) // 2
    return share[top : top + rows * PATCH_PX, left : width - left].astype(np.float32)


def _offsets(patches: int) -> np.ndarray:
    pixels = patches * PATCH_PX
    return (np.arange(pixels) - (pixels - 1) / 2) / FOCAL_PX


def _on_sphere(rays: np.ndarray, cover: Cover) -> tuple[np.ndarray, np.ndarray]:
    right, down, ahead = np.moveaxis(rays, -1, 0)
    across = (np.arctan2(right, ahead) / math.tau + 0.5 - cover.left) % 1 / cover.width
    down_rad = np.arctan2(down, np.hypot(right, ahead))
    share = np.dstack([across, (down_rad / math.pi + 0.5 - cover.top) / cover.height])
    return share, (abs(share - 0.5) <= 0.5).all(axis=-1)
