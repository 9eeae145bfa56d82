import numpy as np
import pytest
from scipy.optimize import least_squares

from citynav.city.paths.alignment import EARTH, Constraints, optimise

COUNT = 12
ANGLES = np.arange(COUNT) * 2 * np.pi / COUNT
RING = np.column_stack([10 * np.sin(ANGLES), 10 - 10 * np.cos(ANGLES), ANGLES])
ERROR = np.array([0.1, 0.05, 0.02])
ANCHOR = Constraints.of(EARTH, np.array([0]), np.zeros(3), np.full(3, 1e-3))


def matrix(pose):
    cos, sin = np.cos(pose[2]), np.sin(pose[2])
    return np.array([[cos, -sin, pose[0]], [sin, cos, pose[1]], [0, 0, 1]])


def motion(start, end):
    moved = np.linalg.solve(matrix(start), matrix(end))
    return np.array([*moved[:2, 2], np.arctan2(moved[1, 0], moved[0, 0])])


def measured(starts, ends, noise=0.0, **more):
    motions = np.array([motion(RING[a], RING[b]) for a, b in zip(starts, ends, strict=True)])
    motions += noise * ERROR * np.random.default_rng(0).normal(size=motions.shape)
    return Constraints.of(np.array(starts), np.array(ends), motions, ERROR, **more)


@pytest.mark.parametrize("odometer", [-1, 0])
def test_it_agrees_with_scipy(odometer):
    steps = measured(range(COUNT - 1), range(1, COUNT), 1, odometer=odometer)
    steps = steps._replace(motion=steps.motion * (1.03, 1.03, 1.02))
    graph = Constraints.joined([ANCHOR, steps, measured([11, 2], [0, 7], 1)])
    guess = RING + np.random.default_rng(1).normal(0, 0.2, RING.shape)

    def misses(unknowns):
        poses, (scale, veer, gain) = np.r_[unknowns[:-3], 0, 0, 0].reshape(-1, 3), unknowns[-3:]
        found = [unknowns[-3:] / (0.02, 0.002, 0.02)]
        for start, end, reported, weight, biased, _ in zip(*graph, strict=True):
            if biased == 0:
                reported = reported * (1 + scale, 1 + scale, 1 + gain) + (0, 0, veer * reported[0])
            found.append(weight @ (motion(poses[start], poses[end]) - reported))
        return np.concatenate(found)

    expected = least_squares(misses, np.r_[guess.ravel(), 0, 0, 0], method="lm", ftol=1e-14).x
    found = optimise(guess, graph, [1] * 10, np.array([True]))
    np.testing.assert_allclose(found.ravel(), expected[:-3], atol=1e-4)


def test_a_false_closure_is_outvoted_only_if_it_may_be_wrong():
    ring = measured(range(COUNT), [*range(1, COUNT), 0])

    def worst_m(may_be_wrong):
        false = Constraints.of(2, np.array([5]), np.zeros(3), ERROR, may_be_wrong=may_be_wrong)
        graph = Constraints.joined([ANCHOR, ring, false])
        return abs(optimise(RING, graph, (30, 10, 3, 3, 3), np.array([True])) - RING)[:, :2].max()

    assert worst_m(True) < 0.1 and worst_m(False) > 3


def test_an_infinite_error_leaves_that_direction_alone():
    sideways = Constraints.of(EARTH, np.array([0]), np.zeros(3), np.array([np.inf, 1, np.inf]))
    found = optimise(np.array([[3.0, 2.0, 1.0]]), sideways, (1, 1), np.array([False]))
    np.testing.assert_allclose(found, [[3, 0, 1]], atol=1e-6)
