"""Cached descriptors with errors as large and as lasting as another day's."""

import numpy as np
from scipy.special import ndtri

from citynav.perception.features import BEARINGS, CityFeatures, unit
from citynav.perception.seen_poses import SeenPoses

PLAIN_SHARE = 0.1  # of the days, which have no errors
SEVERITY = (0.3, 1.5)  # of the others; at 1, errors are as large as those of an augmented view
TURN_DEG = 5.0
MOST_CONFUSION = 1.1
MOST_BIAS_SHARE = 0.5
SECTOR_DEG = 45.0
_BLACK_DAYS = 0.4  # on which what was not seen is mostly black; on the others it is unfamiliar
_BLACK_SECTORS = 0.75
SPLITMIX = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB


class NoisyFeatures:
    """Each agent is on a `day`, any whole number. One day always errs alike at one pose.

    So looking again is no help, and an agent has to move on and add up what it sees.
    """

    def __init__(self, features: CityFeatures) -> None:
        self._features = features
        self.seen = None if features.seen is None else SeenPoses(features.seen[: features.visits])

    def at(
        self, day: np.ndarray, node: np.ndarray, bearing_deg: np.ndarray, xy_m: np.ndarray | None
    ) -> np.ndarray:
        """Unit descriptors `[B, 128]`. `xy_m` `[B, 2]` is where agents stand, if they roam."""
        visit, plain, harshness, confusion, bias, bias_share = _uniform(6, day)
        [turn] = _uniform(1, day, node)
        error, other, other_share = _uniform(3, day, node, bearing_deg % 360 // SECTOR_DEG)
        severity = np.interp(harshness, (0, 1), SEVERITY) * (plain > PLAIN_SHARE)

        faced_deg, bearing_deg = bearing_deg, bearing_deg + severity * TURN_DEG * ndtri(turn)
        layer = self._layer(visit, node, xy_m)
        if self.seen:
            layer, bearing_deg, known = self._among_seen(
                self.seen, layer, node, faced_deg, bearing_deg
            )
        seen = self._features.at(layer, node, bearing_deg)
        share = (MOST_CONFUSION * confusion * other_share * severity).clip(max=1)[:, None]
        seen = unit((1 - share) * seen + share * self._lookalike(other, node, bearing_deg))
        if self.seen:
            seen[~known] = self._unfamiliar(self.seen, day[~known], node[~known], faced_deg[~known])

        # The pose's own error and the whole day's, in shares of their power.
        rows = (np.stack([error, bias]) * len(self._features.kept)).astype(int)
        power = np.stack([1 - MOST_BIAS_SHARE * bias_share, MOST_BIAS_SHARE * bias_share])
        errors = np.einsum("eb,ebd->bd", np.sqrt(power) * severity, self._features.errors[rows])
        kept = np.sqrt((power * self._features.kept[rows] ** 2).sum(axis=0)).clip(min=1e-3)
        described = unit(kept[:, None] * seen + errors)
        if self.seen:
            described[is_black(self.seen, day, node, faced_deg)] = self._features.blank
        return described

    def _among_seen(
        self,
        seen: SeenPoses,
        layer: np.ndarray,
        node: np.ndarray,
        faced_deg: np.ndarray,
        mistaken_deg: np.ndarray,
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The layer and the bearing to show in place of those, and whether any visit saw it."""
        wanted = np.where(layer < self._features.visits, layer, 0)  # lanes are the city's own
        visit = seen.visit_for(wanted, node, faced_deg)
        may_err = seen.has(node, mistaken_deg)[visit, np.arange(len(node))]
        layer = np.where(visit == wanted, layer, visit.clip(0))
        return layer, np.where(may_err, mistaken_deg, faced_deg), visit >= 0

    def _unfamiliar(
        self, seen: SeenPoses, day: np.ndarray, node: np.ndarray, bearing_deg: np.ndarray
    ) -> np.ndarray:
        """A real view that was never recorded resembles those of other places: here, two."""
        draws = (lasting_draw(each, node, bearing_deg) for each in (day, day + 1))
        first, second = (self._features.at(*seen.pick(draw)) for draw in draws)
        return unit(first + second)

    def _layer(self, draw: np.ndarray, node: np.ndarray, xy_m: np.ndarray | None) -> np.ndarray:
        """The day's visit where it has a picture, and otherwise the nearest lane."""
        features = self._features
        visit = (draw * features.visits).astype(int)
        visit *= features.covered[visit, node]
        if xy_m is None:
            return visit
        lane = np.linalg.norm(features.lanes_m[:, node] - xy_m, axis=-1).argmin(axis=0)
        return np.where((visit == 0) & (lane > 0), features.visits - 1 + lane, visit)

    def _lookalike(self, draw: np.ndarray, node: np.ndarray, bearing_deg: np.ndarray) -> np.ndarray:
        """The descriptor of a view from another node that resembles this one."""
        lookalikes, bearing = self._features.lookalikes, np.rint(bearing_deg * BEARINGS / 360)
        rank = (draw * lookalikes.shape[2]).astype(int)
        row = lookalikes[node, bearing.astype(int) % BEARINGS, rank]
        other, facing = np.divmod(row, BEARINGS)
        layer = self.seen.by_visit[:, other, facing].argmax(axis=0) if self.seen else 0
        return unit(self._features.table[layer, other, facing])


def is_black(
    seen: SeenPoses, day: np.ndarray, node: np.ndarray, bearing_deg: np.ndarray
) -> np.ndarray:
    """Bool `[B]`: whether that day shows black at a pose, as one recording does where it is blind.

    It may be blind where another visit was not.
    """
    black_day, visit, alone = _uniform(3, day, np.ones_like(day))
    [sector] = _uniform(1, day, node, bearing_deg % 360 // SECTOR_DEG, np.zeros_like(node))
    has, visit = seen.has(node, bearing_deg), (visit * len(seen.by_visit)).astype(int)
    visit *= seen.by_visit[visit, node].any(axis=1)
    shown = np.where(alone < 0.5, has[visit, np.arange(len(node))], has.any(axis=0))
    return ~shown & (black_day < _BLACK_DAYS) & (sector < _BLACK_SECTORS)


def lasting_draw(day: np.ndarray, node: np.ndarray, bearing_deg: np.ndarray) -> np.ndarray:
    """From 0 to 1, `[B]`, and the same whenever that day comes back to that pose."""
    return _uniform(1, day, node, bearing_deg % 360 // (SECTOR_DEG / 2), np.ones_like(node))[0]


def _uniform(count: int, *keys: np.ndarray) -> np.ndarray:
    """Numbers `[count, B]` between 0 and 1 that depend only on the `keys`, each `[B]`."""
    state = np.arange(count, dtype=np.uint64)[:, None]
    for key in (0, *keys):  # SplitMix64
        state = (state ^ np.asarray(key, np.uint64)) + np.uint64(SPLITMIX[0])
        state = (state ^ state >> np.uint64(30)) * np.uint64(SPLITMIX[1])
        state = (state ^ state >> np.uint64(27)) * np.uint64(SPLITMIX[2])
        state ^= state >> np.uint64(31)
    return ((state >> np.uint64(32)) + 0.5) / 2**32
