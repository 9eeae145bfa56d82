"""A flat or fisheye camera's calibration."""

import math
from typing import NamedTuple

import numpy as np

_COEFFICIENTS = {"plumb_bob": (4, 5, 8), "rational_polynomial": (8, 12, 14), "equidistant": (4,)}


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
        """A ValueError says why it cannot be used."""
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
