"""A city's cached descriptors, and what agents see of them or of its pixels while they train."""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import safetensors.numpy
from array_api_compat import array_namespace, device

from citynav.city.projection import nearest_bin
from citynav.city.store import City
from citynav.city.visits import Visit
from citynav.errors import CitynavError
from citynav.files import reading_stored

DESCRIPTOR_SIZE = 128
BEARINGS = 32

Array = Any  # NumPy's or PyTorch's

# The noise of training days.
_PLAIN_SHARE = 0.1  # of the days, which have no errors
# The scale of the others' errors. At 1 they are as large as those of an augmented view.
LEAST_SCALE, MOST_SCALE = 0.3, 1.5
_TURN_DEG = 5.0
_MOST_CONFUSION = 1.1
_MOST_BIAS_SHARE = 0.5
_SECTOR_DEG = 45.0
_BLACK_DAYS = 0.4  # on which what was not seen is mostly black; on the others it is unfamiliar
_BLACK_SECTORS = 0.75
_SPLITMIX = [n - 2**64 for n in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB)]
_DAYS = 2**62


@dataclass(frozen=True, eq=False)
class CityFeatures:
    """The descriptors of N nodes in L layers: the city's own pictures, then each visit's."""

    table: np.ndarray  # int8 [L, N, 32, 128], by bearing from north; see `quantise`
    covered: np.ndarray  # bool [L, N]
    kept: np.ndarray  # [M], the cosine between each of M changed views and its original
    errors: np.ndarray  # [M, 128], the rest of that changed view's descriptor
    lookalikes: np.ndarray  # [N, 32, 8], rows of a flattened layer that belong to other nodes
    centroids: np.ndarray  # these three are those of `retrieval.cluster`
    start: np.ndarray
    rows: np.ndarray
    # These two are None where every picture is a whole panorama.
    seen: np.ndarray | None = None  # bool [L, N, 32]; the table is zero at the other poses
    blank: np.ndarray | None = None  # [128], the descriptor of a black view

    @classmethod
    def read(cls, path: Path) -> "CityFeatures":
        with reading_stored(path):
            stored, names = safetensors.numpy.load_file(path), {each.name for each in fields(cls)}
            return cls(**{name: stored[name] for name in names & stored.keys()})

    def to_bytes(self) -> bytes:
        arrays = {k: np.ascontiguousarray(v) for k, v in vars(self).items() if v is not None}
        return safetensors.numpy.save(arrays)

    @property
    def indexed(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The centroids, starts and vectors from which a `PlaceIndex` is built."""
        return self.centroids, self.start, self.table.reshape(-1, DESCRIPTOR_SIZE)[self.rows]

    def at(self, layer: Array, node: Array, bearing_deg: Array) -> Array:
        """Unit descriptors `[B, 128]`, blended from those of the two nearest bearings."""
        bearing = bearing_deg * (BEARINGS / 360)
        left, share = _floor_index(bearing), _float32(bearing % 1)[:, None]
        before, after = (self.table[layer, node, (left + turn) % BEARINGS] for turn in (0, 1))
        return unit(before * (1 - share) + after * share)


def quantise(descriptors: np.ndarray) -> np.ndarray:
    """Scale each descriptor into int8, keeping its direction but not its length."""
    peaks = abs(descriptors).max(axis=-1, keepdims=True).clip(min=1e-9)
    return np.rint(descriptors * (127 / peaks)).astype(np.int8)


def unit(vectors: Array) -> Array:
    vectors = _float32(vectors)
    return vectors / ((vectors * vectors).sum(-1)[..., None] ** 0.5).clip(min=1e-9)


def _floor_index(values: Array) -> Array:
    xp = array_namespace(values)
    return xp.astype(xp.floor(values), xp.int64)


def _float32(values: Array) -> Array:
    xp = array_namespace(values)
    return xp.astype(values, xp.float32, copy=False)


class SeenPoses:
    """Which poses each visit saw: bool `[V, N, 32]`, by bearing from north. 0 is the city."""

    def __init__(self, by_visit: np.ndarray) -> None:
        self.by_visit = by_visit
        self._rows = np.flatnonzero(by_visit)

    @classmethod
    def of(cls, city: City, visits: Sequence[Visit]) -> "SeenPoses | None":
        """Find the seen poses, or return None if every picture is a whole panorama."""
        if all(each.seen is None for each in (city, *(visit.source for visit in visits))):
            return None
        node, bearing = np.indices((len(city.graph), BEARINGS))
        layers: list[City | Visit] = [city, *visits]
        by_visit = np.stack([each.has_seen(node, bearing * 360 / BEARINGS) for each in layers])
        if not by_visit.any():
            raise CitynavError(f"{city.path} has no picture to learn from: nothing in it was seen")
        return cls(by_visit)

    def has(self, node: np.ndarray, bearing_deg: np.ndarray) -> np.ndarray:
        """Bool `[V, B]`: whether each visit saw each of B poses."""
        return self.by_visit[:, node, nearest_bin(bearing_deg, BEARINGS)]

    def visit_for(
        self, wanted: np.ndarray, node: np.ndarray, bearing_deg: np.ndarray
    ) -> np.ndarray:
        """The `wanted` visits `[B]`, or the next that saw each pose; -1 if none did."""
        has, count = self.has(node, bearing_deg), len(self.by_visit)
        later = (np.arange(count)[:, None] - wanted) % count
        return np.where(has.any(axis=0), np.where(has, later, count).argmin(axis=0), -1)

    def pick(self, draw: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The visit, node and bearing in degrees of a seen pose, for each `draw` from 0 to 1."""
        rows = self._rows[(draw * len(self._rows)).astype(np.int64)]
        visit, node, bearing = np.unravel_index(rows, self.by_visit.shape)
        return visit, node, bearing * 360 / BEARINGS


def views_of(
    layers: Sequence[City | Visit], layer: np.ndarray, node: np.ndarray, bearing_deg: np.ndarray
) -> np.ndarray:
    """RGB uint8 `[B, H, W, 3]`, each from its own one of the `layers`."""
    views = layers[0].views(node, bearing_deg)
    for number, each in enumerate(layers[1:], 1):
        shown = layer == number
        views[shown] = each.views(node[shown], bearing_deg[shown])
    return views


class NoisyFeatures:
    """Cached descriptors with the errors of a `day`, which is any whole number.

    A day always errs alike at one pose, so looking again is no help, and an agent has to move on
    and add up what it sees. The `features` and the poses may be tensors on any device, if the city
    was seen all round.
    """

    def __init__(self, features: CityFeatures, most_scale: float = MOST_SCALE) -> None:
        self._features, self._most_scale = features, most_scale
        self.seen = None if features.seen is None else SeenPoses(features.seen)

    def at(self, day: Array, node: Array, bearing_deg: Array) -> Array:
        """The unit descriptors `[B, 128]` that B agents see, each on its own day."""
        xp, scale_range = array_namespace(day), self._most_scale - LEAST_SCALE
        visit, plain, harshness, confusion, bias, bias_share = _uniform(6, day)
        error, other, other_share = _uniform(3, day, node, _sector(bearing_deg))
        severity = (LEAST_SCALE + harshness * scale_range) * (plain > _PLAIN_SHARE)

        radius, angle = _uniform(2, day, node)
        turn = xp.sqrt(-2 * xp.log(radius)) * xp.cos(2 * np.pi * angle)  # normal, by Box-Muller
        faced_deg, bearing_deg = bearing_deg, bearing_deg + severity * _TURN_DEG * turn
        layer = _floor_index(visit * len(self._features.table))
        layer *= self._features.covered[layer, node]  # or else the city's own picture
        if self.seen:
            # Show a visit that saw the pose, and err only towards a bearing that it saw too.
            layer = self.seen.visit_for(layer, node, faced_deg)
            may_err = self.seen.has(node, bearing_deg)[layer, np.arange(len(node))]
            bearing_deg = np.where(may_err, bearing_deg, faced_deg)
            layer, known = layer.clip(0), layer >= 0
        seen = self._features.at(layer, node, bearing_deg)
        share = (_MOST_CONFUSION * confusion * other_share * severity).clip(max=1)[:, None]
        seen = unit((1 - share) * seen + share * self._lookalike(other, node, bearing_deg))
        if self.seen:
            seen[~known] = self._unfamiliar(self.seen, day[~known], node[~known], faced_deg[~known])

        # The pose's own error and the whole day's, in shares of their power.
        rows = _floor_index(xp.stack([error, bias]) * len(self._features.kept))
        power = xp.stack([1 - _MOST_BIAS_SHARE * bias_share, _MOST_BIAS_SHARE * bias_share])
        errors = ((xp.sqrt(power) * severity)[..., None] * self._features.errors[rows]).sum(0)
        kept = xp.sqrt((power * self._features.kept[rows] ** 2).sum(0)).clip(min=1e-3)
        described = unit(kept[:, None] * seen + errors)
        if self.seen:
            described[_is_black(self.seen, day, node, faced_deg)] = self._features.blank
        return described

    def _unfamiliar(
        self, seen: SeenPoses, day: np.ndarray, node: np.ndarray, bearing_deg: np.ndarray
    ) -> np.ndarray:
        """Stand in for a view that was never recorded with a blend of two other places."""
        draws = (_lasting_draw(each, node, bearing_deg) for each in (day, day + 1))
        first, second = (self._features.at(*seen.pick(draw)) for draw in draws)
        return unit(first + second)

    def _lookalike(self, draw: Array, node: Array, bearing_deg: Array) -> Array:
        """The descriptor of a view from another node that resembles this one."""
        lookalikes = self._features.lookalikes
        bearing = _floor_index(bearing_deg * BEARINGS / 360 + 0.5) % BEARINGS
        row = lookalikes[node, bearing, _floor_index(draw * lookalikes.shape[2])]
        other, facing = row // BEARINGS, row % BEARINGS
        layer = self.seen.by_visit[:, other, facing].argmax(axis=0) if self.seen else 0
        return unit(self._features.table[layer, other, facing])


def _is_black(
    seen: SeenPoses, day: np.ndarray, node: np.ndarray, bearing_deg: np.ndarray
) -> np.ndarray:
    """Bool `[B]`: whether that day shows black at a pose, as a recording does where it saw nothing.

    It may be blind where another visit was not.
    """
    black_day, visit, alone = _uniform(3, day, np.ones_like(day))
    [sector] = _uniform(1, day, node, _sector(bearing_deg), np.zeros_like(node))
    has, visit = seen.has(node, bearing_deg), (visit * len(seen.by_visit)).astype(int)
    visit *= seen.by_visit[visit, node].any(axis=1)
    shown = np.where(alone < 0.5, has[visit, np.arange(len(node))], has.any(axis=0))
    return ~shown & (black_day < _BLACK_DAYS) & (sector < _BLACK_SECTORS)


def _lasting_draw(day: np.ndarray, node: np.ndarray, bearing_deg: np.ndarray) -> np.ndarray:
    """Draw numbers `[B]` from 0 to 1 that repeat whenever that day comes back to that pose."""
    return _uniform(1, day, node, _sector(bearing_deg, _SECTOR_DEG / 2), np.ones_like(node))[0]


def _sector(bearing_deg: Array, width_deg: float = _SECTOR_DEG) -> Array:
    return _floor_index(bearing_deg % 360 / width_deg)


def _uniform(count: int, *keys: Array) -> Array:
    """Numbers `[count, B]` between 0 and 1 that depend only on the whole `keys`, each `[B]`.

    It is SplitMix64 in signed integers, which wrap as unsigned ones do.
    """
    xp, (step, first, second) = array_namespace(*keys), _SPLITMIX
    state = xp.arange(count, device=device(keys[0]))[:, None]
    for key in (0, *keys):
        state = (state ^ key) + step
        state = (state ^ _shifted(state, 30)) * first
        state = (state ^ _shifted(state, 27)) * second
        state = state ^ _shifted(state, 31)
    return (xp.astype(_shifted(state, 32), xp.float64) + 0.5) / 2**32


def _shifted(state: Array, bits: int) -> Array:
    """Shift right as if the integers had no sign."""
    return state >> bits & 2 ** (64 - bits) - 1


class Pose(Protocol):
    """The poses of B agents, and which of them begin an episode."""

    @property
    def node(self) -> np.ndarray: ...
    @property
    def bearing_deg(self) -> np.ndarray: ...
    @property
    def first(self) -> np.ndarray: ...


class TrainingViews:
    """What agents see in training: descriptors `[B, 128]`, or without `features` pixels.

    Where no camera looked it gives black, or another place's view, so that agents learn to turn
    through both. Doing so for pixels `[B, H, W, 3]` needs the `city`.
    """

    def __init__(
        self,
        visits: Sequence[Visit],
        features: CityFeatures | None,
        seed: int,
        city: City | None = None,
        error_scale: float = MOST_SCALE,
    ) -> None:
        self._visits, self._city = visits, city
        self.features = features
        self.noisy = NoisyFeatures(features, error_scale) if features else None
        self.seen = self.noisy.seen if self.noisy else None
        if city and not features:
            self.seen = SeenPoses.of(city, visits)
        self._rng, self._day = np.random.default_rng(seed), np.zeros(0, np.int64)

    def of_episodes(self, poses: Pose, own: Callable[[], np.ndarray]) -> np.ndarray:
        """Show each episode one day. `own` cuts the views from the city's own pictures."""
        self._day = np.resize(self._day, len(poses.first))
        self._day[poses.first] = self.draw_days(int(poses.first.sum()))
        return self.on_days(self._day, poses.node, poses.bearing_deg, own)

    def forked(self) -> "TrainingViews":
        """Copy it for other agents, with a random stream of their own."""
        other = copy(self)
        other._rng, other._day = self._rng.spawn(1)[0], self._day.copy()
        return other

    def draw_days(self, count: int) -> np.ndarray:
        return self._rng.integers(_DAYS, size=count)

    def on_days(
        self,
        day: np.ndarray,
        node: np.ndarray,
        bearing_deg: np.ndarray,
        own: Callable[[], np.ndarray],
    ) -> np.ndarray:
        if self.noisy:
            return self.noisy.at(day, node, bearing_deg)
        views, wanted = own(), day % (len(self._visits) + 1)
        if self.seen:
            wanted = self.seen.visit_for(wanted, node, bearing_deg)
        for number, visit in enumerate(self._visits, 1):
            shown = (wanted == number) & visit.covered[node]
            views[shown] = visit.views(node[shown], bearing_deg[shown])
        if self.seen and self._city:
            # Of the other days, half keep the stored pixels, with their stretched edges.
            unfamiliar = (wanted < 0) & (day >= _DAYS // 2)
            elsewhere = self.seen.pick(_lasting_draw(day, node, bearing_deg)[unfamiliar])
            views[unfamiliar] = views_of([self._city, *self._visits], *elsewhere)
            views[_is_black(self.seen, day, node, bearing_deg)] = 0
        return views
