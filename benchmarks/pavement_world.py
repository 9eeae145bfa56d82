"""A block with pavements of 2.5 m, and a robot of 0.6 m on them. It uses nothing of citynav.

One pavement rings the block, between its walls and a road, and a passage cuts through it. Places
are complex numbers, in metres east and north. The walls' pictures are made from a seed.
"""

import cmath
import math
from collections.abc import Iterator, Sequence
from itertools import pairwise

import cv2
import numpy as np
import shapely

SW, S, SE, NE, N, NW = 0j, 20 + 0j, 44 + 0j, 44 + 30j, 20 + 30j, 30j
TOUR = [S, SE, NE, N, NW, SW, S, N, NE, SE, S, SW, NW, N, S]  # each pavement, once each way
DOORS = {"bakery": 44 + 7j, "school": 9 + 30j, "garage": 20 + 11j, "depot": 6, "chemist": 33 + 30j}
LINES = shapely.LineString([(each.real, each.imag) for each in TOUR])
HALF_WIDTH_M, ROAD_M, RADIUS_M, CAMERA_M, WALL_M = 1.25, 9.0, 0.3, 0.6, 6.0
WIDTH_PX, HEIGHT_PX, FOCAL_PX = 160, 120, 95.0
TICK_S = 0.1
# Of walls that face east and north, gains for red, green and blue, the sky, and the pixels' noise.
LIGHTS = {
    "noon": (0.12 - 0.2j, (1.0, 1.0, 1.0), (160, 195, 240), 2),
    "dusk": (-0.25 + 0.05j, (0.6, 0.5, 0.6), (240, 180, 150), 4),
}
_PX_PER_M, _GROUND_PX_PER_M = 24, 10


def _ring(low: complex, high: complex, margin_m: float) -> list[tuple[complex, complex]]:
    low, high = low - margin_m * (1 + 1j), high + margin_m * (1 + 1j)
    corners = [low, complex(high.real, low.imag), high, complex(low.real, high.imag), low]
    return [*pairwise(corners)]


def _grain(rng: np.random.Generator, shape: tuple[int, ...], cell_px: int) -> np.ndarray:
    coarse = rng.normal(size=(shape[0] // cell_px + 2, shape[1] // cell_px + 2))
    return cv2.resize(coarse, shape[1::-1], interpolation=cv2.INTER_CUBIC)[..., None]


def _facades(rng: np.random.Generator, length_m: float) -> np.ndarray:
    """Houses side by side, with windows, doors, posters and stains."""
    height, width = round(WALL_M * _PX_PER_M), round(length_m * _PX_PER_M)
    picture, left = np.zeros((height, width, 3)), 0
    while left < width:
        house = picture[:, left : (left := left + rng.integers(4, 9) * _PX_PER_M)]
        house[:] = rng.uniform(90, 200) + rng.normal(0, 25, 3)
        for _ in range(rng.integers(8, 30)):
            row, column = rng.integers(house.shape[:2])
            tall, wide = rng.integers(4, 36, 2)
            house[row : row + tall, column : column + wide] = rng.uniform(20, 230) + rng.normal(
                0, 30, 3
            )
    picture += 8 * _grain(rng, picture.shape, 12) + 4 * _grain(rng, picture.shape, 3)
    return picture.clip(0, 255).astype(np.uint8)


class World:
    def __init__(self, seed: int = 0) -> None:
        rng = self._rng = np.random.default_rng(seed)
        walls = _ring(SW, N, -HALF_WIDTH_M) + _ring(S, NE, -HALF_WIDTH_M)
        self._walls = np.array(walls + _ring(SW, NE, HALF_WIDTH_M + ROAD_M))
        self.box: complex | None = None
        lengths_m = abs(self._walls[:, 1] - self._walls[:, 0])
        self._offsets_m = lengths_m.cumsum() - lengths_m
        self._facades = _facades(rng, lengths_m.sum())
        self._corner = SW - (HALF_WIDTH_M + ROAD_M) * (1 + 1j)
        size = (NE - 2 * self._corner) * _GROUND_PX_PER_M
        north, east = np.indices((round(size.imag), round(size.real))) / _GROUND_PX_PER_M
        is_paved = (np.minimum(east, north) > ROAD_M) & (east < east.max() - ROAD_M)
        is_paved &= north < north.max() - ROAD_M
        ground = np.where(is_paved, 150, 70)[..., None] + 5 * _grain(rng, north.shape, 4)
        self._ground = ground.repeat(3, axis=2).clip(0, 255).astype(np.uint8)

    def ranges_m(self, place: complex, directions: np.ndarray) -> np.ndarray:
        """To the walls and the box, in lengths of each of the `directions`."""
        return self._hits(place, directions, np.array([*self._walls, *self._box_sides]))[0]

    def touches(self, place: complex) -> bool:
        starts, ends = np.array([*self._walls, *self._box_sides]).T
        share = ((place - starts) / (ends - starts)).real.clip(0, 1)
        return bool(abs(starts + share * (ends - starts) - place).min() < RADIUS_M)

    def picture(self, place: complex, yaw_rad: float, down_rad: float, light: str) -> np.ndarray:
        """RGB uint8. It is drawn level and twice as fine, and then pitched."""
        sun, gains, sky, noise = LIGHTS[light]
        focal_px, columns, rows = 2 * FOCAL_PX, 400, 380
        directions = cmath.exp(1j * yaw_rad) * (
            1 - 1j * (np.arange(columns) - columns / 2) / focal_px
        )
        slopes = (rows / 2 - 0.5 - np.arange(rows))[:, None] / focal_px
        depth_m, wall, along_m = self._hits(place, directions, self._walls)
        up_m = CAMERA_M + slopes * depth_m
        rgb = _sampled(
            self._facades, (self._offsets_m[wall] + along_m + 1j * (WALL_M - up_m)) * _PX_PER_M
        )
        faces = -1j * np.sign(np.diff(self._walls)[wall, 0].view(float)).view(complex)
        rgb = rgb * (0.8 + (faces * np.conj(sun)).real.astype(np.float32))[:, None]
        feet = place - self._corner + directions * CAMERA_M / abs(slopes)
        np.copyto(rgb, _sampled(self._ground, feet * _GROUND_PX_PER_M), where=(up_m < 0)[..., None])
        rgb[up_m > WALL_M] = sky
        if self.box is not None:
            box_m = self._hits(place, directions, np.array(self._box_sides))[0].clip(max=1e3)
            rgb[(box_m < depth_m) & (abs(CAMERA_M + slopes * box_m - 0.4) < 0.4)] = 150, 110, 60
        level = np.array([[focal_px, 0, columns / 2], [0, focal_px, rows / 2 - 0.5], [0, 0, 1]])
        own = np.array([[focal_px, 0, WIDTH_PX - 0.5], [0, focal_px, HEIGHT_PX - 0.5], [0, 0, 1]])
        pitch = cv2.Rodrigues(np.array([down_rad, 0.0, 0.0]))[0]
        rgb = cv2.warpPerspective(
            rgb, own @ pitch @ np.linalg.inv(level), (2 * WIDTH_PX, 2 * HEIGHT_PX)
        )
        rgb = cv2.resize(rgb, (WIDTH_PX, HEIGHT_PX), interpolation=cv2.INTER_AREA) * gains
        return (rgb + noise * self._rng.standard_normal(rgb.shape)).clip(0, 255).astype(np.uint8)

    @property
    def _box_sides(self) -> list[tuple[complex, complex]]:
        return [] if self.box is None else _ring(self.box, self.box, 0.4)

    @staticmethod
    def _hits(place: complex, directions: np.ndarray, walls: np.ndarray) -> tuple[np.ndarray, ...]:
        """For each ray: how far it goes, the wall that stops it, and how far along that."""
        starts, sides = walls[:, 0] - place, walls[:, 1] - walls[:, 0]
        rays = directions[:, None].conj()
        across = (rays * sides).imag + 1e-12
        far, share = (starts.conj() * sides).imag / across, -(rays * starts).imag / across
        far[(far <= 0) | (share < 0) | (share > 1)] = np.inf
        each, wall = np.arange(len(far)), far.argmin(axis=1)
        return far[each, wall], wall, share[each, wall] * abs(sides[wall])


def _sampled(picture: np.ndarray, at: np.ndarray) -> np.ndarray:
    at = at.astype(np.complex64)
    return cv2.remap(picture, at.view(np.float32).reshape(*at.shape, 2), None, cv2.INTER_LINEAR)


class Base:
    """Its odometry is 2% long, turns 1% too far and veers. Its camera nods as it drives."""

    def __init__(self, world: World, place: complex, heading: complex, seed: int = 0) -> None:
        self.world, self._rng = world, np.random.default_rng(seed)
        self._veer_rad_per_m = math.radians(0.04) * (-1) ** seed
        self.left_rad = self.down_rad = 0.0  # of its camera
        self.odometry, self.odometry_rad, self.speed_m_s = 0j, 0.0, 0.0
        self.put(place, heading)

    def put(self, place: complex, heading: complex) -> None:
        self.place, self.yaw_rad = place, cmath.phase(heading)
        self.trail, self.contacts = [place], 0

    def drive(self, speed_m_s: float, turn_rad_s: float) -> None:
        """For one tick. What it touches stops it, but not its wheels."""
        step_m, turn_rad, self.speed_m_s = speed_m_s * TICK_S, turn_rad_s * TICK_S, speed_m_s
        ahead = self.place + cmath.rect(step_m, self.yaw_rad + turn_rad / 2)
        touches = self.world.touches(ahead)
        self.place, self.yaw_rad = self.place if touches else ahead, self.yaw_rad + turn_rad
        self.trail.append(self.place)
        self.contacts += touches
        turn_rad = 1.01 * turn_rad + self._veer_rad_per_m * step_m
        turn_rad += self._rng.normal(0, 0.002 * math.sqrt(abs(step_m)))
        self.odometry += cmath.rect(1.02 * step_m, self.odometry_rad + turn_rad / 2)
        self.odometry_rad += turn_rad

    def picture(self, light: str) -> np.ndarray:
        nod_rad = self._rng.normal(0, 0.012 * self.speed_m_s)
        return self.world.picture(
            self.place, self.yaw_rad + self.left_rad, self.down_rad + nod_rad, light
        )

    def by_hand(self, places: Sequence[complex]) -> Iterator[tuple[float, float]]:
        """The commands of someone who heads for each place in turn, and turns there on the spot."""
        for place in places:
            while abs(place - self.place) > 0.12:
                off_rad = cmath.phase((place - self.place) / cmath.exp(1j * self.yaw_rad))
                yield max(1 - 4 * abs(off_rad), 0), max(min(3 * off_rad, 0.9), -0.9)

    def asides_m(self) -> np.ndarray:
        """From the pavement's middle, at each tick in which it moved."""
        trail = np.array(self.trail)
        trail = trail[np.r_[True, abs(np.diff(trail)) > 0.01]]
        return shapely.distance(shapely.points(trail.real, trail.imag), LINES)
