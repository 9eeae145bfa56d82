"""Visual odometry: following corners through views, for the camera's steps and the corners' depths.

A step is the pose `[6]` of one view's camera in the level frame of the next view.
"""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
from scipy.ndimage import gaussian_filter1d

from citynav.city.geodesy import as_complex, between, compose
from citynav.city.paths.registration import (
    FOCAL_PX,
    LEAST_POINTS,
    PIXEL_ERROR,
    View,
    ViewAt,
    project,
    robust_fit,
    rotations,
    shift_between,
    track,
)

_MOST_POINTS = 128
_CORNER_SPACING_PX, _CORNER_QUALITY = 7, 0.03
_NEIGHBOURS = 4  # views on each side, in which a keyframe's corners are triangulated
_USUAL_INVERSE_DEPTH, _MOST_DEPTH_ERROR = 0.1, 0.15
_MOST_DROP_M = 4.0  # a corner that seems further below the camera has slid along an edge
# Standard deviations around a step's guess. Those of its position are shares of its length.
_BY_WHEELS = np.array([1e-3, 0.02, 0.005, 0.02, 0.05, 0.03])
_BY_PICTURES = np.array([1e-3, 0.1, 0.1, 0.05, 0.05, 0.03])
_SCALE_LEAK, _SCALE_STEPS = 0.05, 40  # how soon the pictures' scale gives way to the track's


class Corners(NamedTuple):
    ids: np.ndarray  # [N], ascending; a corner keeps its number from view to view
    pixels: np.ndarray  # [N, 2]


class Tracks(NamedTuple):
    """The corners that were followed through K views, and the steps between those."""

    view: ViewAt
    corners: list[Corners]
    steps: np.ndarray  # [K - 1, 6]
    is_measured: np.ndarray  # bool [K - 1]: enough corners were followed across the step

    def poses(self) -> np.ndarray:
        """The cameras' poses in the plane, `[K, 3]`, relative to the first."""
        poses = [np.zeros(3)]
        for step in between(self.steps[:, :3], np.zeros(3)):
            poses.append(compose(poses[-1], step))
        return np.array(poses)

    def points(self, index: int) -> np.ndarray:
        """Triangulate one view's corners, as the `points` of a `Reference`."""
        own, sightings = self.corners[index], []
        for way in (-1, 1):
            level = np.eye(4)  # from another view's level frame to this one's
            for other in range(index + way, index + way * (_NEIGHBOURS + 1), way):
                if not 0 <= other < len(self.corners):
                    break
                view = self.view(other)
                link = self._link(min(other, other - way))
                level = level @ (link if way < 0 else np.linalg.inv(link))
                theirs, pixels = self.corners[other], np.full_like(own.pixels, np.nan)
                _, rows, at = np.intersect1d(own.ids, theirs.ids, True, return_indices=True)
                pixels[rows] = theirs.pixels[at]
                sightings.append((level[:3, :3] @ view.tilt, level[:3, 3], view, pixels))
        rays = self.view(index).rays(own.pixels)
        inverse_depths, errors = _inverse_depths(rays, sightings)
        is_sound = (errors < _MOST_DEPTH_ERROR) & (inverse_depths > -2 * errors)
        is_sound &= -rays[:, 2] < _MOST_DROP_M * (inverse_depths + errors) + 0.05
        return np.column_stack([own.pixels, inverse_depths.clip(0), errors])[is_sound]

    def _link(self, index: int) -> np.ndarray:
        """The transform `[4, 4]` from that view's level frame to the next one's."""
        link, step = np.eye(4), self.steps[index]
        link[:3, :3], link[:3, 3] = rotations(step) @ self.view(index).tilt.T, step[[0, 1, 3]]
        return link


def follow_corners(view_at: ViewAt, steps: np.ndarray, by_wheels: bool) -> Tracks:
    """Track corners through K views, and refine the `steps` `[K - 1, 3]` between them.

    With `by_wheels` the steps are odometry's. Otherwise they give only rough lengths. It works
    backwards, since what a camera drives towards then stays in its picture.
    """
    steps, lengths_m = np.pad(steps, ((0, 0), (0, 3))), np.hypot(*steps[:, :2].T)
    corners, count, is_measured = [], 0, np.zeros(len(steps), bool)
    ids, pixels, inverse_depths = np.zeros(0, int), np.zeros((0, 2)), np.zeros(0)
    for index in range(len(steps), -1, -1):
        view = view_at(index)
        if len(ids):
            later, step = view_at(index + 1), steps[index] + (0, 0, 0, 0, view.pitch_rad, 0)
            if not by_wheels:
                turn = shift_between(later, view)[1]
                chord = np.r_[np.cos(turn[2] / 2), np.sin(turn[2] / 2), [0] * 4]
                step = turn - lengths_m[index] * chord
            rays = later.rays(pixels)
            assumed = np.nan_to_num(inverse_depths, nan=_USUAL_INVERSE_DEPTH)
            guessed = project(rays, assumed, step, view)
            pixels, kept = track(later, view, pixels, guessed, 2)
            if kept.sum() >= LEAST_POINTS:
                prior = _BY_WHEELS if by_wheels else _BY_PICTURES
                step, is_inlier = _on_epipolar_lines(rays[kept], view, pixels[kept], step, prior)
                kept[kept], is_measured[index] = is_inlier, is_inlier.sum() >= LEAST_POINTS
            sighting = rotations(step), step[[0, 1, 3]], view, pixels
            found, errors = _inverse_depths(rays, [sighting])
            if not by_wheels:
                ratio = _ratio(found[kept], errors[kept], inverse_depths[kept]) ** (1 - _SCALE_LEAK)
                step[[0, 1, 3]] *= ratio
                found, errors = found / ratio, errors / ratio
            inverse_depths = np.where(errors < _MOST_DEPTH_ERROR, found.clip(0, 1), inverse_depths)
            inverse_depths /= 1 + inverse_depths * abs(step[0])
            kept[kept] = _is_first_in_cell(pixels[kept])
            ids, pixels, inverse_depths = ids[kept], pixels[kept], inverse_depths[kept]
            steps[index] = step
        fresh = _fresh_corners(view, pixels)
        ids, pixels = np.r_[ids, count + np.arange(len(fresh))], np.vstack([pixels, fresh])
        inverse_depths, count = np.r_[inverse_depths, [np.nan] * len(fresh)], count + len(fresh)
        corners.append(Corners(ids, pixels))
    if not by_wheels:
        expected_m = gaussian_filter1d(lengths_m, _SCALE_STEPS)
        seen_m = gaussian_filter1d(np.hypot(*steps.T[:2]), _SCALE_STEPS)
        steps[:, [0, 1, 3]] *= (expected_m / seen_m.clip(min=1e-6))[:, None]
    return Tracks(view_at, corners[::-1], steps, is_measured)


def _ratio(found: np.ndarray, errors: np.ndarray, known: np.ndarray) -> float:
    """The factor on a step's length that makes its inverse depths `[N]` match the `known` ones."""
    telling = known > 2 * errors
    return (
        float(np.median(found[telling] / known[telling]).clip(0.1, 4)) if telling.sum() > 5 else 1
    )


def _is_first_in_cell(pixels: np.ndarray) -> np.ndarray:
    """Keep one corner in each cell, or they would crowd into the distance."""
    firsts = np.unique(as_complex(pixels // _CORNER_SPACING_PX), return_index=True)[1]
    return np.isin(np.arange(len(pixels)), firsts)


def _fresh_corners(view: View, taken: np.ndarray) -> np.ndarray:
    free = np.pad(np.ones(np.array(view.grey.shape) - 8, np.uint8), 4)
    for pixel in taken.round().astype(int).tolist():
        cv2.circle(free, pixel, _CORNER_SPACING_PX, 0, cv2.FILLED)
    found = cv2.goodFeaturesToTrack(
        view.grey, _MOST_POINTS, _CORNER_QUALITY, _CORNER_SPACING_PX, mask=free, blockSize=5
    )
    return np.zeros((0, 2)) if found is None else found[: _MOST_POINTS - len(taken), 0]


def _on_epipolar_lines(
    rays: np.ndarray, view: View, pixels: np.ndarray, guess: np.ndarray, prior: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Fit the camera that puts `pixels` on the epipolar lines of `rays`, and find the inliers."""
    own, length_m = view.rays(pixels) @ view.tilt, max(np.hypot(*guess[:2]), 1e-3)

    def misses(cameras: np.ndarray) -> np.ndarray:
        normals = np.cross(cameras[:, None, [0, 1, 3]], rays) @ rotations(cameras)
        scale = np.hypot(normals[..., 1], normals[..., 2]) + 0.05 * length_m
        return ((normals * own).sum(axis=-1) / scale * FOCAL_PX / PIXEL_ERROR)[..., None]

    prior = prior * (length_m, length_m, 1, length_m, 1, 1)
    camera, _, is_inlier = robust_fit(misses, guess, prior)
    return camera, is_inlier


def _inverse_depths(
    rays: np.ndarray, sightings: Sequence[tuple[np.ndarray, np.ndarray, View, np.ndarray]]
) -> tuple[np.ndarray, np.ndarray]:
    """Triangulate `rays` by least squares. Returns inverse depths and their errors, `[N]`.

    A sighting is a camera's rotation, its position, its view, and its pixels or NaNs.
    """
    slopes, offsets = np.zeros((2, len(rays), 2 * len(sightings)))
    for index, (turn, position_m, view, pixels) in enumerate(sightings):
        seen, (ahead_m, *aside_m) = rays @ turn, position_m @ turn
        tangents, columns = (view.middle - pixels) / FOCAL_PX, slice(2 * index, 2 * index + 2)
        slopes[:, columns] = np.nan_to_num(aside_m - tangents * ahead_m)
        offsets[:, columns] = np.nan_to_num(seen[:, 1:] - tangents * seen[:, :1])
    weights = (slopes**2).sum(axis=1) + 1e-9
    inverse_depths = (slopes * offsets).sum(axis=1) / weights
    misfit = np.linalg.norm(offsets - inverse_depths[:, None] * slopes, axis=1)
    return inverse_depths, np.maximum(PIXEL_ERROR / FOCAL_PX, misfit) / np.sqrt(weights)
