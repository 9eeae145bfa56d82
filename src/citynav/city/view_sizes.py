"""How large a view may be, and how large the panoramas must be that it is cut from."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from citynav.errors import CitynavError

VIEW_SIZE = 84
FIELD_OF_VIEW_DEG = 60.0
MIN_VIEW_PX, MAX_VIEW_PX = 32, 224
MIN_FIELD_DEG, MAX_FIELD_DEG = 20.0, 120.0
_WIDTH_STEP_PX = 32  # so that the default band's 67.5 degrees are an even number of rows
_ROUNDING = 1e-9


class Band(NamedTuple):
    """The size of a stored panorama: all the way round the horizon, in square pixels."""

    width_px: int
    height_px: int

    @classmethod
    def of(cls, panoramas: np.ndarray) -> "Band":
        """The band of `panoramas` `[N, H, W, 3]`."""
        return cls(panoramas.shape[2], panoramas.shape[1])

    @classmethod
    def for_view(cls, size_px: int, field_of_view_deg: float) -> "Band":
        """The smallest band that shows this view sharply, but at least the default one."""
        steps = math.ceil(size_px * 360 / field_of_view_deg / _WIDTH_STEP_PX - _ROUNDING)
        width_px = max(steps * _WIDTH_STEP_PX, DEFAULT_BAND.width_px)
        height_deg = max(field_of_view_deg, DEFAULT_BAND.height_deg)
        return cls(width_px, 2 * math.ceil(width_px * height_deg / 720))

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.height_px, self.width_px, 3

    @property
    def height_deg(self) -> float:
        """The band's vertical angle. Views are square, so it is also the widest field that fits."""
        return self.height_px * 360 / self.width_px

    def sharpest_view_px(self, field_of_view_deg: float = FIELD_OF_VIEW_DEG) -> int:
        """The size of the largest view with that field that needs no upsampling."""
        return min(int(self.width_px * field_of_view_deg / 360 + _ROUNDING), MAX_VIEW_PX)

    def require_field(self, field_of_view_deg: float, city: object = "the city") -> None:
        """Refuse a view whose top and bottom were not stored. The message names `city`."""
        if field_of_view_deg > self.height_deg + _ROUNDING:
            raise CitynavError(
                f"{city} has panoramas {self.height_deg:g} degrees high, too low for a view of"
                f" {field_of_view_deg:g}: narrow the view, or import or generate the city again"
                f" with --view-field {field_of_view_deg:g}"
            )


DEFAULT_BAND = Band(512, 96)  # within 33.75 degrees of the horizon


Picture = Callable[[Band], np.ndarray]
"""A function that returns a node's panorama at a band's size. Any thread may call it."""
