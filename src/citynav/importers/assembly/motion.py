"""A camera's motion between two pictures, from the corners that both show.

It works on level bands, so flat cameras and spheres are alike. The fit is that of an essential
matrix, held near to a motion on level ground. `cv2.findEssentialMat` holds it to nothing and gives
no errors, so that its guesses on distant scenery cannot be told from its measurements.
"""

import math
from collections.abc import Iterable
from itertools import islice, pairwise, starmap
from typing import NamedTuple

import cv2
import numpy as np

from citynav.city.cameras.patches import Patch
from citynav.city.geodesy import wrap_rad

_WIDTH_PX, _BATCH = 512, 32
_PIXEL_RAD = math.tau / _WIDTH_PX
_LEAST_CORNERS, _CORNERS_PER_COLUMN = 90, 0.4
_GRID_PX = 2 * (np.indices((7, 7), np.float32).reshape(2, -1) - 3)  # describes a corner
_ZOOMS = np.array([(1, 1), (1.35, 1.22), (1.85, 1.5)], np.float32)  # walls grow faster across
_LEAST_LIKENESS, _RATIO = 0.75, 0.75
_LEAST_INLIERS, _LEAST_INLIER_SHARE = 10, 0.4
_STARTS_RAD = np.arange(5) * math.pi / 5  # directions; the opposite ones fit the same
_TOLERANCES_RAD = [px * _PIXEL_RAD for px in (5, 2.5, 1.2, 0.7)]  # by round
# A fit is a turn, a direction, a change of pitch and of roll, and the slope of the travel.
_DAMPING = np.diag(np.radians([180, 60, 3, 3, 8]) ** -2)
_LEVELLING = _DAMPING * [0, 0, 1, 1, 1]
_RIVAL_INLIERS = 1.5  # a fit that is only so much worse than the best may be the true one
_MOST_ERRORS_DEG = (12.0, 20.0)  # of a turn, and of a direction


class Corners(NamedTuple):
    angles_rad: np.ndarray  # [C, 2], to the right of the picture's middle and below the horizon
    descriptors: np.ndarray  # [zooms, C, D], of unit length


def measure_motions(patches: Iterable[Patch]) -> np.ndarray:
    """From each of R pictures to the next, `[R - 1, 3]`, with NaN for what they do not tell.

    The columns are the turn and the direction of travel, in degrees clockwise from the earlier
    picture's middle, and how far off the further corners are, in lengths of that step.
    """
    pairs, found = starmap(_matches, pairwise(map(_corners, patches))), [np.zeros((0, 3))]
    while batch := list(islice(pairs, _BATCH)):
        counts = np.array([len(each) for each in batch])
        found.append(np.full((len(batch), 3), np.nan))
        if len(at := np.flatnonzero(counts >= _LEAST_INLIERS)):
            padded = np.array([np.resize(batch[index], (counts.max(), 4)) for index in at], "f")
            found[-1][at] = _fitted(padded, np.arange(counts.max()) < counts[at, None])
    return np.vstack(found)


def _corners(patch: Patch) -> Corners:
    size = _WIDTH_PX, round(len(patch.rgb) * _WIDTH_PX / patch.rgb.shape[1])
    rgb = cv2.resize(patch.rgb, size, interpolation=cv2.INTER_AREA)
    seen = cv2.resize(patch.seen.astype(np.uint8), size, interpolation=cv2.INTER_NEAREST)
    left, _, width, _ = cv2.boundingRect(seen)
    rgb, seen = (each[:, left : left + max(width, 1)] for each in (rgb, seen))
    grey = cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY)
    inside = cv2.erode(seen, np.ones((5, 5)), borderValue=(0,))
    count = max(_LEAST_CORNERS, round(_CORNERS_PER_COLUMN * width))
    found = cv2.goodFeaturesToTrack(grey, count, 0.01, 3, mask=inside)
    if found is None:
        return Corners(np.zeros((0, 2)), np.zeros((len(_ZOOMS), 0, 0)))
    # Parallax is a few pixels, so each corner is moved to the centroid of its response.
    pixels, near = found.reshape(-1, 2), np.indices((3, 3)).reshape(2, -1).T - 1
    x, y = (pixels.astype(int)[:, None] + near).T
    response = cv2.cornerMinEigenVal(grey, 3)[y, x].T
    pixels += 1.5 * response @ near / response.sum(axis=1, keepdims=True)
    samples = pixels.T[:, None, :, None] + _ZOOMS.T[..., None, None] * _GRID_PX[:, None, None]
    xs, ys = samples.reshape(2, -1, _GRID_PX.shape[1])
    blurred = cv2.GaussianBlur(rgb, (5, 5), 0.9)
    colours = cv2.remap(blurred, xs, ys, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
    descriptors = colours.reshape(len(_ZOOMS), len(pixels), -1).astype(np.float32)
    descriptors -= descriptors.mean(axis=2, keepdims=True)
    descriptors /= np.sqrt(np.einsum("zcd,zcd->zc", descriptors, descriptors))[..., None] + 1e-3
    middle = np.array([size[0] / 2 - left, size[1] / 2], np.float32) - 0.5
    return Corners((pixels - middle) * _PIXEL_RAD, descriptors)


def _matches(before: Corners, after: Corners) -> np.ndarray:
    """The angles in both, `[M, 4]`, of corners that are clearly each other's best match."""
    (a, ours), (b, theirs) = before, after
    if not len(a) or not len(b):
        return np.zeros((0, 4))
    grown, shrunk = ours[0] @ theirs.swapaxes(1, 2), ours[1:] @ theirs[0].T
    likeness = np.maximum(grown.max(axis=0), shrunk.max(axis=0))
    likeness *= abs(a[:, 1:] - b[:, 1]) < 0.1 + 0.6 * abs(a[:, 1:])
    i, j = np.arange(len(a)), likeness.argmax(axis=1)
    best = likeness[i, j]
    kept = (likeness.argmax(axis=0)[j] == i) & (best > _LEAST_LIKENESS)
    likeness[i, j] = 0
    kept &= 1 - best < _RATIO * (1 - likeness.max(axis=1))
    # What stays on its pixel may be a bonnet or a caption, or the whole of a frozen frame.
    moved = kept & (np.hypot(*(a - b[j]).T) > 0.2 * _PIXEL_RAD)
    return np.hstack([a, b[j]])[moved & (moved.sum() > kept.sum() / 3)]


def _fitted(matches: np.ndarray, is_real: np.ndarray) -> np.ndarray:
    """The motions `[P, 3]` of P pairs, whose `matches` `[P, M, 4]` are padded.

    It is robust Gauss-Newton on their epipolar errors, from S starts at once.
    """
    right_a, down_a, right_b, down_b = np.moveaxis(matches, 2, 0)
    shifts, each = right_a - right_b, np.arange(len(matches))
    support = (np.cos(shifts[..., None] - shifts[:, None]) > 0.985).sum(axis=2)
    fits = np.zeros((len(_DAMPING), len(_STARTS_RAD), len(matches), 1), np.float32)
    fits[0, ..., 0], fits[1] = shifts[each, support.argmax(axis=1)], _STARTS_RAD[:, None, None]
    low_a, low_b, sin, cos = np.tan(down_a), np.tan(down_b), np.sin(right_b), np.cos(right_b)
    # How a pitch and a roll move the later picture's corners, `[2, 1, P, M]`.
    across, down = (low_b * [sin, cos])[:, None], ((1 + low_b**2) * [cos, -sin])[:, None]
    for tolerance in _TOLERANCES_RAD:
        turn, direction, tilt, slope = fits[0], fits[1], fits[2:4], fits[4]
        # The rays `[S, P, M]`, in axes x to the right of the travel, y below it and z along it.
        off_a, off_b = right_a - direction, right_b + turn - direction + (tilt * across).sum(0)
        xa, za, xb, zb = np.sin(off_a), np.cos(off_a), np.sin(off_b), np.cos(off_b)
        ya, yb = low_a - slope * za, low_b + (tilt * down).sum(0) - slope * zb
        scale = 1 / np.sqrt(xa**2 + xb**2 + ya**2 + yb**2 + 1e-4) / tolerance
        errors, by_turn = (yb * xa - ya * xb) * scale, -ya * zb
        columns = [by_turn, -by_turn - yb * za, *(xa * down + by_turn * across), za * xb - zb * xa]
        roots = is_real / (1 + errors**2)
        jacobian = np.stack(columns, axis=2) * (scale * roots)[:, :, None]
        precision = jacobian @ jacobian.swapaxes(2, 3) + _DAMPING
        gradient = jacobian @ (roots * errors)[..., None] + _LEVELLING @ np.moveaxis(fits, 0, 2)
        fits -= np.moveaxis(np.linalg.solve(precision, gradient), 2, 0)
    # Corners move away from where the camera goes.
    from_pole = np.arctan2(np.hypot(xb, yb), zb)
    parallax = from_pole - np.arctan2(np.hypot(xa, ya), za)
    is_reversed = (roots**2 * (parallax / 3 / tolerance).clip(-1, 1)).sum(axis=2) < 0
    parallax[is_reversed] *= -1
    fits[1, is_reversed] += math.pi
    weights = roots**2 * (parallax > -2 * tolerance) * (parallax < 1) * (xa * xb > -0.01)
    scores = weights.sum(axis=2) - np.einsum("kk,ksp->sp", _LEVELLING, fits[..., 0] ** 2) / 4
    best, angles = (scores.argmax(axis=0), each), np.moveaxis(fits[:2, ..., 0], 0, 2)
    rivals = wrap_rad(angles - angles[best]) * (scores > scores[best] - _RIVAL_INLIERS)[..., None]
    variances = np.linalg.inv(precision[best])[:, [0, 1], [0, 1]] + (rivals**2).max(axis=0)
    inliers, parallax = weights[best] > 0.25, parallax[best]
    count = inliers.sum(axis=1)
    is_sure = variances < np.radians(_MOST_ERRORS_DEG) ** 2
    is_sure &= (count >= (_LEAST_INLIER_SHARE * is_real.sum(axis=1)).clip(_LEAST_INLIERS))[:, None]
    is_sure[:, 1] &= (inliers & (parallax > 1.5 * _PIXEL_RAD)).sum(axis=1) >= count / 4
    depths = np.where(inliers, np.sin(from_pole[best]) / parallax.clip(min=1e-4), np.inf)
    found = np.c_[np.degrees(wrap_rad(angles[best])), np.sort(depths)[each, count * 3 // 4]]
    return np.where(is_sure[:, [0, 1, 1]], found, np.nan)
