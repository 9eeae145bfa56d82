"""Measuring where a picture was taken, relative to a keyframe whose corners have known depths.

A camera's pose is six numbers in the level frame of a keyframe: metres ahead and to the left, yaw,
metres upwards, pitch upwards, and roll. The first three are a pose in the plane.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import cv2
import numpy as np
from scipy.spatial.transform import Rotation

from citynav.city.cameras import patches

FOCAL_PX = patches.FOCAL_PX / 2
YAW, PITCH = 2, 4
LEAST_POINTS = 12
PIXEL_ERROR = 0.6
_WINDOW_PX = 11
_LEAST_CORRELATION, _LEAST_SHARE = 0.6, 0.25
_PRIOR = np.array([2.0, 2.0, 0.5, 0.3, 0.1, 0.05])  # standard deviations around a guess
_CORRELATED = 4.0  # neighbouring corners err alike, so each says this much less


class View(NamedTuple):
    """A rectified view, reduced for registration."""

    grey: np.ndarray  # uint8 [H, W], of even brightness and contrast
    pitch_rad: float = 0.0  # of its camera, upwards

    @classmethod
    def of(cls, rectified: np.ndarray, pitch_rad: float = 0.0) -> "View":
        grey = cv2.pyrDown(cv2.cvtColor(rectified, cv2.COLOR_RGB2GRAY).astype(np.float32))
        detail = grey - cv2.GaussianBlur(grey, (0, 0), 4)
        # The constant keeps a blank wall's noise from becoming texture.
        detail /= np.sqrt(cv2.GaussianBlur(detail**2, (0, 0), 4)) + 2 + grey.mean() / 50
        return cls((128 + 60 * detail).clip(0, 255).astype(np.uint8), pitch_rad)

    @property
    def middle(self) -> np.ndarray:
        return (np.array(self.grey.shape[::-1]) - 1.5) / 2  # pyrDown keeps the even pixels

    @property
    def tilt(self) -> np.ndarray:
        """The rotation `[3, 3]` from the camera's own axes to its level frame."""
        cos, sin = math.cos(self.pitch_rad), math.sin(self.pitch_rad)
        return np.array([[cos, 0, -sin], [0, 1, 0], [sin, 0, cos]])

    def rays(self, pixels: np.ndarray) -> np.ndarray:
        """The rays `[N, 3]` of `pixels` `[N, 2]`: ahead, left and up in the level frame."""
        rays = np.column_stack([np.ones(len(pixels)), (self.middle - pixels) / FOCAL_PX])
        return rays @ self.tilt.T

    def shows(self, pixels: np.ndarray) -> np.ndarray:
        return (abs(pixels - self.middle) < self.middle - 2).all(axis=-1)


ViewAt = Callable[[int], View]


class Reference(NamedTuple):
    view: View
    points: np.ndarray  # [N, 4]: a corner's pixel, its inverse depth, and the error of that


class Match(NamedTuple):
    camera: np.ndarray  # [6]
    information: np.ndarray  # [3, 3], the inverse covariance of the pose in the plane
    inliers: int


def rotations(cameras: np.ndarray) -> np.ndarray:
    """The rotations `[..., 3, 3]` from the axes of `cameras` `[..., 6]` to the level frame."""
    return Rotation.from_euler("ZYX", cameras[..., [YAW, PITCH, 5]] * (1, -1, 1)).as_matrix()


def project(
    rays: np.ndarray, inverse_depths: np.ndarray, cameras: np.ndarray, onto: View
) -> np.ndarray:
    """The pixels `[..., N, 2]` at which `cameras` `[..., 6]` see N points."""
    seen = (rays - inverse_depths[:, None] * cameras[..., None, [0, 1, 3]]) @ rotations(cameras)
    return onto.middle - FOCAL_PX * seen[..., 1:] / seen[..., :1].clip(min=0.05)


def track(
    before: View, after: View, pixels: np.ndarray, guessed: np.ndarray, levels: int
) -> tuple[np.ndarray, np.ndarray]:
    """Follow `pixels` `[N, 2]` by Lucas-Kanade. Returns their new places, and which still match."""
    if not len(pixels):
        return guessed, np.zeros(0, bool)
    size = np.maximum(before.grey.shape, after.grey.shape)
    grey = [
        np.pad(each.grey, np.c_[[0, 0], size - each.grey.shape], "edge") for each in (before, after)
    ]
    found = cv2.calcOpticalFlowPyrLK(
        grey[0],
        grey[1],
        pixels.astype(np.float32),
        guessed.astype(np.float32),
        winSize=(_WINDOW_PX, _WINDOW_PX),
        maxLevel=levels,
        flags=cv2.OPTFLOW_USE_INITIAL_FLOW,
    )[0]
    correlation = (_windows(before, pixels) * _windows(after, found)).sum(axis=1)
    return found.astype(float), after.shows(found) & (correlation > _LEAST_CORRELATION)


def _windows(view: View, pixels: np.ndarray) -> np.ndarray:
    """The neighbourhoods `[N, 121]` of `pixels`, each of zero mean and unit length."""
    offsets = np.indices((_WINDOW_PX,) * 2).reshape(2, -1).T - _WINDOW_PX // 2
    at = (pixels[:, None] + offsets).astype(np.float32)
    windows = cv2.remap(view.grey, at, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
    windows = windows - windows.mean(axis=1, keepdims=True)
    return windows / (np.linalg.norm(windows, axis=1, keepdims=True) + 1e-6)


def robust_fit(
    errors: Callable[[np.ndarray], np.ndarray], guess: np.ndarray, prior: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Gauss-Newton with Cauchy's loss, which narrows step by step, and a `prior` around `guess`.

    `errors` maps cameras `[B, 6]` to `[B, N, D]`, in standard deviations. Gives the camera, the
    information `[6, 6]` that the points alone hold, and which of them are inliers.
    """
    camera, nudges, stiffness = guess, np.vstack([np.zeros(6), 1e-5 * np.eye(6)]), prior**-2
    for width in (8.0, 5.0, 3.0, 2.0, 1.5, 1.5):
        error, *nudged = errors(camera + nudges)
        jacobian = (np.stack(nudged, axis=-1) - error[..., None]).reshape(-1, 6) / 1e-5
        squares = (error**2).sum(axis=1)
        weighted = jacobian.T / (1 + squares / width**2).repeat(error.shape[1])
        information = weighted @ jacobian
        gradient = weighted @ error.ravel() + stiffness * (camera - guess)
        camera = camera - np.linalg.solve(information + np.diag(stiffness), gradient)
    return camera, information, squares < 2.5**2


def register(reference: Reference, view: View, guess: np.ndarray, levels: int = 1) -> Match | None:
    """Find the camera of `view`, from a `guess` `[6]` good to about 2 ** levels * 3 pixels."""
    pixels, (inverse_depths, errors) = reference.points[:, :2], reference.points[:, 2:].T
    rays = reference.view.rays(pixels)
    guessed = project(rays, inverse_depths, guess, view)
    shown = np.flatnonzero(view.shows(guessed))
    found, is_found = track(reference.view, view, pixels[shown], guessed[shown], levels)
    if is_found.sum() < LEAST_POINTS:
        return None
    found, rows = found[is_found], shown[is_found]
    error_px = np.hypot(PIXEL_ERROR, FOCAL_PX * math.hypot(*guess[:2]) * errors[rows] / 2)[:, None]

    def misses(cameras: np.ndarray) -> np.ndarray:
        return (project(rays[rows], inverse_depths[rows], cameras, view) - found) / error_px

    camera, information, is_inlier = robust_fit(misses, guess, _PRIOR)
    if (inliers := int(is_inlier.sum())) < max(LEAST_POINTS, _LEAST_SHARE * len(shown)):
        return None
    information /= _CORRELATED
    others = np.linalg.solve(information[3:, 3:] + np.diag(_PRIOR[3:] ** -2), information[3:, :3])
    return Match(camera, information[:3, :3] - information[:3, 3:] @ others, inliers)


def shift_between(reference: View, view: View) -> tuple[float, np.ndarray]:
    """Find the middle of `view` in `reference` by template matching.

    Returns the correlation, and the camera `[6]` that a turn on the spot would explain it by.
    """
    height, width = np.minimum(reference.grey.shape, view.grey.shape) // 4
    row, column = np.array(view.grey.shape) // 2
    middle = view.grey[row - height : row + height, column - width : column + width]
    scores = cv2.matchTemplate(reference.grey, middle, cv2.TM_CCOEFF_NORMED)
    _, best, _, corner = cv2.minMaxLoc(scores)
    [(ahead, left, up)] = reference.rays(np.add([corner], (width, height)))
    return best, np.array([0, 0, math.atan2(left, ahead), 0, math.atan2(up, ahead), 0])


def search(reference: Reference, view: View, guess: np.ndarray) -> Match | None:
    """As `register`, from a `guess` whose position may be a metre off."""
    guesses = [np.add(guess, (0, left_m, 0, 0, 0, 0)) for left_m in (0.0, -0.5, 0.5)]
    found = [match for each in guesses if (match := register(reference, view, each, 2))]
    if not found:
        return None
    return register(reference, view, max(found, key=lambda match: match.inliers).camera)
