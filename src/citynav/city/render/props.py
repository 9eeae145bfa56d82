"""What stands in the streets: parked vehicles and people, which are made of boxes, and lamps."""

from typing import NamedTuple

import numpy as np
import shapely
from scipy.spatial import KDTree

from citynav.city.render import scene as parts
from citynav.city.render.scene import Scene

# Columns of a table of upright boxes. A box's middle comes first, in metres east and north.
AXIS, HALF_LENGTH_M, HALF_WIDTH_M, BOTTOM_M, TOP_M, RGB = 2, 4, 5, 6, 7, 8
GLOWS = 11  # 1 for a box that gives light instead of taking it
BOX_COLUMNS = 12

LAMP_HEIGHT_M = 6.5
CAMERA_CLEARANCE_M = 1.5
_LAMP_GAP_M, _LAMP_OFFSET_M = 20.0, 3.0
_LANE_HALF_WIDTH_M = 1.7
_JUNCTION_CLEARANCE_M = 8.0
_VAN_SHARE = 0.15

_TYRE, _GLASS, _SHADOW = (0.06, 0.06, 0.06), (0.13, 0.16, 0.20), (0.10, 0.10, 0.11)
_WHITE, _SILVER, _BLACK = (0.90, 0.90, 0.89), (0.64, 0.65, 0.67), (0.10, 0.10, 0.12)
_GREY, _NAVY, _RED = (0.36, 0.37, 0.39), (0.14, 0.21, 0.42), (0.62, 0.12, 0.11)
_BLUE, _GREEN, _BEIGE = (0.22, 0.42, 0.68), (0.20, 0.36, 0.26), (0.72, 0.64, 0.48)
_COLOURFUL = (_NAVY, _RED, _BLUE, _GREEN, _BEIGE)
_SKINS = ((0.90, 0.72, 0.60), (0.72, 0.52, 0.38), (0.40, 0.27, 0.19))


class _Part(NamedTuple):
    """One box of a vehicle's or a person's model, which faces ahead."""

    ahead_m: float
    length_m: float
    width_m: float
    bottom_m: float
    top_m: float
    colours: tuple[tuple[float, float, float], ...]  # parts with equal choices choose alike


_CAR_PAINT = (*(_WHITE, _SILVER, _BLACK, _GREY) * 2, *_COLOURFUL)
_VAN_PAINT = (*(_WHITE,) * 5, _SILVER, _NAVY, _RED)
# A model's first part spans its footprint.
_CAR = (
    _Part(0.0, 4.3, 1.76, 0.28, 0.92, _CAR_PAINT),
    _Part(-0.3, 2.4, 1.56, 0.92, 1.38, (_GLASS,)),
    _Part(-0.3, 0.14, 1.58, 0.92, 1.38, _CAR_PAINT),
    _Part(-0.3, 2.3, 1.52, 1.38, 1.45, _CAR_PAINT),
    _Part(1.35, 0.6, 1.8, 0.0, 0.56, (_TYRE,)),
    _Part(-1.3, 0.6, 1.8, 0.0, 0.56, (_TYRE,)),
    _Part(0.0, 4.3, 1.8, 0.0, 0.02, (_SHADOW,)),
)
_VAN = (
    _Part(0.0, 5.5, 1.96, 0.34, 1.3, _VAN_PAINT),
    _Part(-0.85, 3.8, 1.94, 1.3, 2.4, _VAN_PAINT),
    _Part(1.55, 1.0, 1.86, 1.3, 2.0, (_GLASS,)),
    _Part(1.5, 0.9, 1.9, 2.0, 2.25, _VAN_PAINT),
    _Part(1.8, 0.7, 2.0, 0.0, 0.66, (_TYRE,)),
    _Part(-1.6, 0.7, 2.0, 0.0, 0.66, (_TYRE,)),
    _Part(0.0, 5.5, 2.0, 0.0, 0.02, (_SHADOW,)),
)
_PERSON = (
    _Part(0.0, 0.28, 0.48, 0.82, 1.46, (_BLACK, _GREY, _WHITE, *_COLOURFUL)),
    _Part(0.0, 0.22, 0.34, 0.0, 0.82, (_BLACK, _NAVY, _GREY, _BEIGE)),
    _Part(0.0, 0.19, 0.17, 1.46, 1.66, _SKINS),
    _Part(-0.02, 0.2, 0.18, 1.64, 1.72, (_BLACK, _SKINS[2], _BEIGE)),
)


class _Spots(NamedTuple):
    """Places beside the streets; each field is `[P, 2]`."""

    street_m: np.ndarray  # the point of the centre line that each lies beside
    xy_m: np.ndarray
    axis: np.ndarray  # a unit vector


def place_props(
    scene: Scene,
    cameras_m: np.ndarray,
    vehicles_per_m: float,
    people_per_m: float,
    rng: np.random.RandomState,
) -> np.ndarray:
    """Boxes `[B, BOX_COLUMNS]`, clear of walls, lanes, each other and `cameras_m` `[N, 2]`.

    The rates are of tries for each metre of kerb; a try that does not fit is dropped.
    """
    is_standing = scene.facades[scene.wall_building, parts.RAISED] == 0
    walls, streets = _tree(scene.walls[is_standing]), _tree(scene.streets)
    cameras = shapely.STRtree(shapely.points(cameras_m))
    junctions = shapely.STRtree(shapely.points(scene.junctions))
    kerb_m = parts.ROAD_HALF_WIDTH_M
    taken, boxes = np.empty(0, object), []
    for model, per_m, offset_m in (
        (_VAN, vehicles_per_m * _VAN_SHARE, (kerb_m - 1.1, kerb_m - 1.0)),
        (_CAR, vehicles_per_m * (1 - _VAN_SHARE), (kerb_m - 1.1, kerb_m - 0.9)),
        (_PERSON, people_per_m, (kerb_m + 0.6, kerb_m + 3.5)),
    ):
        spots = _beside_streets(scene.streets, per_m, offset_m, rng)
        corners = _corners(spots, model[0])
        outlines = shapely.polygons(corners)
        # What stands wholly inside a building touches no wall, but its way to the street does.
        ways = shapely.linestrings(np.concatenate([spots.street_m[:, None], corners], axis=1))
        unfit = _within(walls, shapely.convex_hull(ways), 0.1)
        unfit |= _within(cameras, outlines, CAMERA_CLEARANCE_M)
        unfit |= _within(shapely.STRtree(taken), outlines, 0.5)
        if model is _PERSON:
            unfit |= _within(streets, outlines, kerb_m)
            on_footway = _within(streets, shapely.points(spots.xy_m), parts.BRIDGE_HALF_WIDTH_M)
            unfit |= _within(_tree(scene.water), outlines, parts.WATER_HALF_WIDTH_M) & ~on_footway
        else:
            unfit |= _within(streets, outlines, _LANE_HALF_WIDTH_M)
            unfit |= _within(junctions, outlines, _JUNCTION_CLEARANCE_M)
        fit = np.flatnonzero(~unfit)
        crowding = shapely.STRtree(outlines[fit]).query(outlines[fit], "dwithin", 0.5).T
        fit = fit[_first_come(len(fit), crowding)]
        taken = np.concatenate([taken, outlines[fit]])
        boxes.append(_boxes(model, spots.xy_m[fit], spots.axis[fit], rng))
    return np.concatenate(boxes)


def place_lamps(scene: Scene) -> np.ndarray:
    """East and north of the street lamps, `[L, 2]`, which are the same on every day."""
    offset_m = (_LAMP_OFFSET_M, _LAMP_OFFSET_M)
    spots = _beside_streets(scene.streets, 0.1, offset_m, np.random.RandomState(0))
    arms = shapely.linestrings(np.stack([spots.street_m, spots.xy_m], axis=1))
    # In an alley, the lamp hangs over the middle.
    xy_m = np.where(_within(_tree(scene.walls), arms, 1.0)[:, None], spots.street_m, spots.xy_m)
    too_near = KDTree(xy_m).query_pairs(_LAMP_GAP_M, output_type="ndarray")
    return xy_m[_first_come(len(xy_m), too_near)]


def lamp_heads(lamps_m: np.ndarray, rgb: tuple[float, float, float]) -> np.ndarray:
    """Glowing boxes `[L, BOX_COLUMNS]` for lamps `[L, 2]`."""
    head = [1.0, 0.0, 0.25, 0.25, LAMP_HEIGHT_M, LAMP_HEIGHT_M + 0.3, *rgb, 1.0]
    return np.hstack([lamps_m, np.tile(head, (len(lamps_m), 1))])


def _beside_streets(
    streets: np.ndarray, per_m: float, offset_m: tuple[float, float], rng: np.random.RandomState
) -> _Spots:
    """Draw spots on both sides, in random order, facing as traffic on the right does."""
    both_ways = np.concatenate([streets, streets[:, [2, 3, 0, 1]]])
    along = both_ways[:, 2:] - both_ways[:, :2]
    length_m = np.linalg.norm(along, axis=1)
    street = rng.permutation(np.repeat(np.arange(len(along)), rng.poisson(per_m * length_m)))
    street_m = both_ways[street, :2] + along[street] * rng.uniform(size=(len(street), 1))
    axis = along[street] / length_m[street, None]
    right = axis[:, ::-1] * [1, -1]
    return _Spots(street_m, street_m + right * rng.uniform(*offset_m, (len(street), 1)), axis)


def _corners(spots: _Spots, part: _Part) -> np.ndarray:
    """The corners `[P, 4, 2]` of the part's footprint at each spot."""
    basis = np.stack([spots.axis * part.length_m, spots.axis[:, ::-1] * [-1, 1] * part.width_m], 1)
    return spots.xy_m[:, None] + np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]]) / 2 @ basis


def _boxes(
    model: tuple[_Part, ...], xy_m: np.ndarray, axis: np.ndarray, rng: np.random.RandomState
) -> np.ndarray:
    count = len(xy_m)
    stature = rng.uniform(0.92, 1.1, (count, 1))
    chosen = {part.colours: rng.randint(len(part.colours), size=count) for part in model}
    boxes = np.zeros((len(model), count, BOX_COLUMNS))
    for box, part in zip(boxes, model, strict=True):
        box[:, :AXIS], box[:, AXIS : AXIS + 2] = xy_m + axis * part.ahead_m, axis
        box[:, [HALF_LENGTH_M, HALF_WIDTH_M]] = part.length_m / 2, part.width_m / 2
        box[:, [BOTTOM_M, TOP_M]] = stature * [part.bottom_m, part.top_m]
        box[:, RGB : RGB + 3] = np.array(part.colours)[chosen[part.colours]]
    return boxes.reshape(-1, BOX_COLUMNS)


def _tree(segments: np.ndarray) -> shapely.STRtree:
    return shapely.STRtree(shapely.linestrings(segments.reshape(-1, 2, 2)))


def _within(tree: shapely.STRtree, shapes: np.ndarray, distance_m: float) -> np.ndarray:
    """Bool `[P]`: which of `shapes` come that near to anything in `tree`."""
    return np.isin(np.arange(len(shapes)), tree.query(shapes, "dwithin", distance_m)[0])


def _first_come(count: int, clashes: np.ndarray) -> np.ndarray:
    """Bool `[count]`: which items to keep. Of a clashing pair in `[C, 2]`, the earlier one wins."""
    clashes = clashes[clashes[:, 0] < clashes[:, 1]]
    kept = np.ones(count, bool)
    for earlier, later in clashes[clashes[:, 0].argsort()]:
        if kept[earlier]:
            kept[later] = False
    return kept
