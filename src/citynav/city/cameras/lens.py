"""A flat or fisheye camera's calibration."""

import math
from typing import NamedTuple

import numpy as np

_FISHEYE_FROM_DEG = 150.0
_COEFFICIENTS = {"plumb_bob": (4, 5, 8), "rational_polynomial": (8, 12, 14), "equidistant": (4,)}
# The pairs of OpenCV's coefficients that turn with the picture: tangential, prism and tilt.
_DIRECTED = ((3, 2), (8, 10), (9, 11), (12, 13))


class Lens(NamedTuple):
    """A calibration, with `camera_info`'s meanings."""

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
