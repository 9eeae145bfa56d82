"""What a stored city's arrays must be like. Each check raises an error whose text is the cause."""

import sys

import numpy as np

from citynav.city.graph import StreetGraph
from citynav.city.render.scene import BAY_M, FACADE_COLUMNS, STOREY_M, Scene

MAX_NODES, MAX_LINKS = 500_000, 4_000_000
MAX_EXTENT_M = 100_000.0
MAX_LANDMARKS = 2048
MAX_PANORAMA_PX = 4096, 2048
MAX_SCENE_LENGTH_M = 2e8
_FRAME_SLACK = 1.05  # a part of a city has a frame of its own, and so another extent
_LARGEST = 1e7  # of any metres or degrees
_WHOLE = np.dtype(np.int32), np.dtype(np.int64)
_REAL = np.dtype(np.float32), np.dtype(np.float64), *_WHOLE


def check_graph(graph: StreetGraph) -> None:
    if graph.ids.ndim != 1 or graph.ids.dtype.kind != "U":
        raise ValueError("its ids are not a list of texts")
    if not 1 <= (nodes := len(graph)) <= MAX_NODES:
        raise ValueError(f"it has {nodes:,} nodes, and a city has 1 to {MAX_NODES:,}")
    if np.ascontiguousarray(graph.ids).view(np.uint32).max() > sys.maxunicode:
        raise ValueError("its ids are not Unicode")
    for name, largest in {"lat_deg": 90, "lng_deg": 360, "heading_deg": _LARGEST}.items():
        _check_numbers(name, getattr(graph, name), (nodes,), largest)
    _check_rows("edges", graph.edges, (None, 2), nodes)
    if len(graph.edges) > MAX_LINKS:
        raise ValueError(f"it has more than the {MAX_LINKS:,} links allowed")
    if graph.altitude_m is not None:  # NaN is an altitude that the source did not tell
        _check_layout("altitude_m", graph.altitude_m, (nodes,), _REAL)
    if graph.in_tunnel is not None:
        _check_layout("in_tunnel", graph.in_tunnel, (nodes,), (np.dtype(bool),))
    if max(map(np.ptp, graph.xy_m.T)) > _FRAME_SLACK * MAX_EXTENT_M:
        raise ValueError(f"its nodes span more than the {MAX_EXTENT_M / 1000:.0f} km allowed")


def check_landmarks(landmarks: np.ndarray) -> None:
    _check_numbers("landmarks", landmarks, (None, 2), np.array([90, 360]))
    if not 1 <= len(landmarks) <= MAX_LANDMARKS:
        raise ValueError(
            f"it has {len(landmarks):,} landmarks, and a city has 1 to {MAX_LANDMARKS:,}"
        )


def check_panoramas(columns: np.ndarray, nodes: int) -> None:
    """As they are stored, `[N, W, H, 3]`."""
    fits = columns.ndim == 4 and columns.shape[::3] == (nodes, 3) and columns.flags.c_contiguous
    if not fits or min(columns.shape[1:3]) < 2:
        raise ValueError(f"it does not hold {nodes} RGB panoramas")
    if np.greater(columns.shape[1:3], MAX_PANORAMA_PX).any():
        raise ValueError("its panoramas are larger than the {}x{} allowed".format(*MAX_PANORAMA_PX))


def check_scene(scene: Scene) -> None:
    segments = {"walls": scene.walls, "streets": scene.streets, "water": scene.water}
    for name, array in segments.items():
        _check_numbers(name, array, (None, 4))
    _check_numbers("junctions", scene.junctions, (None, 2))
    _check_numbers("facades", scene.facades, (None, FACADE_COLUMNS))
    for name in (*segments, "junctions", "facades"):
        if getattr(scene, name).dtype.kind != "f":
            raise ValueError(f"{name} cannot be whole numbers")
    _check_numbers("verge_rgb", scene.verge_rgb, (3,), 1)
    _check_numbers("skyline_m", scene.skyline_m, ())
    _check_rows("wall_building", scene.wall_building, (len(scene.walls),), len(scene.facades))
    if (scene.facades[:, [STOREY_M, BAY_M]] <= 0).any():
        raise ValueError("facades has a storey or a bay of no size")
    # The renderer indexes points all along them.
    length_m = sum(np.hypot(*(each[:, 2:] - each[:, :2]).T).sum() for each in segments.values())
    if length_m > MAX_SCENE_LENGTH_M:
        raise ValueError(
            f"its lines are longer than the {MAX_SCENE_LENGTH_M / 1000:,.0f} km allowed"
        )


def _check_layout(
    name: str, array: np.ndarray, shape: tuple[int | None, ...], dtypes: tuple[np.dtype, ...]
) -> None:
    """A length of None may be any."""
    sides = zip(array.shape, shape, strict=False)
    if array.ndim != len(shape) or any(wanted not in (None, side) for side, wanted in sides):
        wanted = ", ".join("any" if side is None else str(side) for side in shape)
        raise ValueError(f"{name} has shape {list(array.shape)}, not [{wanted}]")
    if array.dtype not in dtypes:
        raise ValueError(f"{name} cannot be of type {array.dtype}")


def _check_numbers(
    name: str,
    array: np.ndarray,
    shape: tuple[int | None, ...],
    largest: float | np.ndarray = _LARGEST,
) -> None:
    _check_layout(name, array, shape, _REAL)
    if not np.isfinite(array).all():
        raise ValueError(f"{name} is not finite")
    if ((array > largest) | (array < -largest)).any():
        raise ValueError(f"{name} is out of range")


def _check_rows(name: str, array: np.ndarray, shape: tuple[int | None, ...], rows: int) -> None:
    _check_layout(name, array, shape, _WHOLE)
    if ((array < 0) | (array >= rows)).any():
        raise ValueError(f"{name} names a row that is not there")
