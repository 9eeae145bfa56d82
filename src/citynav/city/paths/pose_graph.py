"""Fitting poses in the plane to measured motions between them, by sparse least squares."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu

from citynav.city.geodesy import between, wrap_rad

EARTH = -1  # as a constraint's start, it stands for the origin
_BIAS_ERRORS = np.array([0.02, 0.002, 0.02])  # of lengths, of the turn in a metre, and of turns
_DAMPING = 1e-6


class Constraints(NamedTuple):
    """M measurements of the motion from a pose `start` to a pose `end`."""

    start: np.ndarray
    end: np.ndarray
    motion: np.ndarray  # [M, 3]
    weight: np.ndarray  # [M, 3, 3], which turns its error into standard deviations
    odometer: np.ndarray  # [M], whose bias it has, or -1
    may_be_wrong: np.ndarray  # bool [M]

    @classmethod
    def of(
        cls,
        start: np.ndarray | int,
        end: np.ndarray,
        motion: np.ndarray,
        error: np.ndarray,
        odometer: np.ndarray | int = -1,
        may_be_wrong: bool = False,
    ) -> "Constraints":
        """With independent standard deviations `[M, 3]`, of which any may be infinite."""
        each = np.zeros(len(end), int)
        motion, weight = motion + each[:, None], np.eye(3) / (error + each[:, None])[:, None]
        return cls(start + each, end, motion, weight, odometer + each, each + may_be_wrong > 0)

    @classmethod
    def joined(cls, parts: Sequence["Constraints"]) -> "Constraints":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))


def optimise(
    poses: np.ndarray, constraints: Constraints, widths: Sequence[float], has_scale: np.ndarray
) -> np.ndarray:
    """`[K, 3]`, after a step of Gauss-Newton for each of the `widths` of Cauchy's loss.

    Each odometer's errors of turning are fitted too, since they add up along a path. So is its
    error of scale, if it `has_scale`.
    """
    start, end, motion, weight, odometer, may_be_wrong = constraints
    count, odometers = len(poses), len(has_scale)
    start = np.where(start == EARTH, count, start)
    poses, bias = np.vstack([poses, np.zeros(3)]), np.zeros((odometers, 3))
    by_bias = np.zeros((len(end), 3, 3))
    by_bias[:, :2, 0], by_bias[:, 2, 2] = motion[:, :2], motion[:, 2]
    by_bias[:, 2, 1] = motion[:, 0]
    by_bias[~has_scale[odometer], :, 0] = by_bias[odometer < 0] = 0
    blocks = np.stack([start, end, count + 1 + odometer.clip(0)], axis=1)
    columns = np.repeat(3 * blocks, 3, axis=1) + np.tile(np.arange(3), 3)
    cells = np.arange(3 * len(end)).repeat(9), columns.repeat(3, axis=0).ravel()
    stiffness = np.r_[[_DAMPING] * poses.size, np.tile(_BIAS_ERRORS**-2, odometers)]
    for width in widths:
        found = between(poses[start], poses[end])
        error = found - motion - np.einsum("mij,mj->mi", by_bias, bias[odometer])
        error[:, 2] = wrap_rad(error[:, 2])
        error = np.einsum("mij,mj->mi", weight, error)
        trust = (1 + may_be_wrong * (error**2).sum(axis=1) / width**2) ** -0.5
        by_start, by_end = _jacobians(poses[start, 2], found)
        by_start[start == count] = 0
        entries = trust[:, None, None] * weight @ np.concatenate([by_start, by_end, -by_bias], 2)
        jacobian = sparse.csr_array((entries.ravel(), cells), (error.size, len(stiffness)))
        gradient = jacobian.T @ (trust[:, None] * error).ravel()
        gradient[poses.size :] += stiffness[poses.size :] * bias.ravel()
        system = sparse.csc_matrix(jacobian.T @ jacobian + sparse.diags(stiffness))
        factors = splu(system, "MMD_AT_PLUS_A", 0.0, options={"SymmetricMode": True})
        step = factors.solve(gradient).reshape(-1, 3)
        poses, bias = poses - step[: count + 1], bias - step[count + 1 :]
    return poses[:count]


def _jacobians(yaw_rad: np.ndarray, motion: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Of motions `[M, 3]`, by their starts and by their ends: each `[M, 3, 3]`."""
    cos, sin, zero = np.cos(yaw_rad), np.sin(yaw_rad), np.zeros_like(yaw_rad)
    by_end = np.array([[cos, sin, zero], [-sin, cos, zero], [zero, zero, zero + 1]])
    by_end = by_end.transpose(2, 0, 1)
    by_start = -by_end
    by_start[:, 0, 2], by_start[:, 1, 2] = motion[:, 1], -motion[:, 0]
    return by_start, by_end
