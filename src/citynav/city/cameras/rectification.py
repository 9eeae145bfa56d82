"""The view by which places are recognised: what one standard pinhole camera would have seen."""

import math
from functools import lru_cache

import cv2
import numpy as np
from scipy.spatial.transform import Rotation

from citynav.city.cameras.patches import Optics, Photograph, Tilt, through_lens, tilted
from citynav.city.cameras.pictures import Cover

FOCAL_PX = 190.0
PATCH_PX = 14
MOST_ROWS, MOST_COLUMNS = 14, 19  # of patches: 55 by 70 degrees
_LEAST_PATCHES = 2  # on a side


def rectified(photograph: Photograph, turn_deg: float = 0.0) -> np.ndarray | None:
    """RGB uint8 `[H, W, 3]` in whole patches, or None if the camera saw too little that way.

    It faces `turn_deg` clockwise from the picture's middle. Every such view has one focal length,
    so a narrower camera gives a smaller one. A lens keeps its pitch, as it will on the robot.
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
    share, seen = (
        _on_sphere(rays, optics) if isinstance(optics, Cover) else through_lens(rays, optics)
    )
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
    downwards = (
        np.arctan2(down, np.hypot(right, ahead)) / math.pi + 0.5 - cover.top
    ) / cover.height
    share = np.dstack([across, downwards])
    return share, (abs(share - 0.5) <= 0.5).all(axis=-1)
