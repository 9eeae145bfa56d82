"""A city's array files: reading them safely, and checking their shapes, values and checksums."""

import hashlib
import math
import os
import struct
import sys
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import starmap
from pathlib import Path
from typing import IO

import numpy as np
from xxhash import xxh3_128

from citynav.city.graph import StreetGraph
from citynav.city.render.scene import BAY_M, FACADE_COLUMNS, STOREY_M, Scene
from citynav.files import reading_stored

MAX_ARCHIVE_MB = 512
_MAX_DIRECTORY_BYTES = 4096
_ZIP_END = struct.Struct("<4s16x4s8xI6x")  # where ZIP64 is marked, the end's mark, the list's size

MAX_NODES, MAX_LINKS = 500_000, 4_000_000
MAX_EXTENT_M = 100_000.0
MAX_LANDMARKS = 2048
_MAX_PANORAMA_PX = 4096, 2048
_MAX_SCENE_LENGTH_M = 2e8
_FRAME_SLACK = 1.05  # a part of a city has a frame of its own, and so another extent
_LARGEST = 1e7  # no stored length or angle is larger
WHOLE, FLOAT = ("int32", "int64"), ("float32", "float64")

_SAMPLED_PANORAMAS = 16
# The portable fingerprint rounds to powers of two, since decimal input often lies on decimal ties.
_STEPS = dict.fromkeys(("lat_deg", "lng_deg", "landmarks"), 2**-24)  # under a centimetre
_STEPS |= dict.fromkeys(("heading_deg", "altitude_m"), 2**-10)
_BLOCKS, _BLOCK_BYTES = 128, 4096
_CHUNK_BYTES = 2**20


@contextmanager
def stored_archive(path: Path) -> Iterator[dict[str, np.ndarray]]:
    """Yield the arrays of an .npz. Any error within the block is reported as damage to it."""
    with reading_stored(path, MAX_ARCHIVE_MB), path.open("rb") as file:
        size, arrays = _checked_zip_size(file), {}
        with zipfile.ZipFile(file) as archive:
            members = archive.infolist()
            if any(each.compress_type != zipfile.ZIP_STORED for each in members):
                raise ValueError("it is compressed, and citynav reads only what numpy.savez writes")
            if sum(max(each.file_size, each.compress_size) for each in members) > size:
                raise ValueError("its arrays claim more bytes than it has")
            for each in members:
                with archive.open(each) as member:
                    _check_header(member, each.file_size)
                    member.seek(0)
                    arrays[each.filename.removesuffix(".npy")] = np.lib.format.read_array(member)
        yield arrays


def mapped_bytes(path: Path) -> np.ndarray:
    """A read-only map of a uint8 .npy. Call it within `reading_stored`."""
    with path.open("rb") as file:
        _check_header(file, path.stat().st_size)
    array = np.lib.format.open_memmap(path, "r")
    if array.dtype != np.uint8:
        raise ValueError("it does not hold bytes")
    return array


def write_bytes_header(file: IO[bytes], shape: tuple[int, ...]) -> None:
    """Begin a uint8 .npy. NumPy pads the header, so it can be rewritten with a final length."""
    file.seek(0)
    header = {"descr": "|u1", "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file, header)


def _checked_zip_size(file: IO[bytes]) -> int:
    """Return the file's size, unless it lists so many members that `zipfile` would choke."""
    size = file.seek(0, os.SEEK_END)
    file.seek(max(size - _ZIP_END.size, 0))
    zip64, end, directory_bytes = _ZIP_END.unpack(file.read().rjust(_ZIP_END.size))
    if end != b"PK\x05\x06":
        raise ValueError("it does not end as a zip file does")
    if zip64 == b"PK\x06\x07" or directory_bytes > _MAX_DIRECTORY_BYTES:
        raise ValueError("it holds too many arrays")
    return size


def _check_header(file: IO[bytes], size: int) -> None:
    if np.lib.format.read_magic(file) != (1, 0):  # a later one may claim a header of 4 GB
        raise ValueError("an array is not in version 1.0 of NumPy's format")
    shape, _, dtype = np.lib.format.read_array_header_1_0(file)
    if dtype.kind not in "biufU" or not dtype.itemsize:
        raise ValueError("an array holds neither numbers nor text")
    if min(shape, default=0) < 0 or file.tell() + math.prod(shape) * dtype.itemsize != size:
        raise ValueError("an array is not of the size that its header claims")


def check_graph(graph: StreetGraph) -> None:
    if graph.ids.ndim != 1 or graph.ids.dtype.kind != "U":
        raise ValueError("its ids are not a list of texts")
    if not 1 <= (nodes := len(graph)) <= MAX_NODES:
        raise ValueError(f"it has {nodes:,} nodes, and a city has 1 to {MAX_NODES:,}")
    if np.ascontiguousarray(graph.ids).view(np.uint32).max() > sys.maxunicode:
        raise ValueError("its ids are not Unicode")
    for name, largest in {"lat_deg": 90, "lng_deg": 360, "heading_deg": _LARGEST}.items():
        check_numbers(name, getattr(graph, name), (nodes,), largest)
    check_rows("edges", graph.edges, (None, 2), nodes)
    if len(graph.edges) > MAX_LINKS:
        raise ValueError(f"it has more than the {MAX_LINKS:,} links allowed")
    if graph.altitude_m is not None:  # NaN is an altitude that the source did not tell
        check_layout("altitude_m", graph.altitude_m, (nodes,), FLOAT + WHOLE)
    if graph.in_tunnel is not None:
        check_layout("in_tunnel", graph.in_tunnel, (nodes,), ("bool",))
    if max(map(np.ptp, graph.xy_m.T)) > _FRAME_SLACK * MAX_EXTENT_M:
        raise ValueError(f"its nodes span more than the {MAX_EXTENT_M / 1000:.0f} km allowed")


def check_landmarks(landmarks: np.ndarray) -> None:
    check_numbers("landmarks", landmarks, (None, 2), np.array([90, 360]))
    if not 1 <= len(landmarks) <= MAX_LANDMARKS:
        raise ValueError(
            f"it has {len(landmarks):,} landmarks, and a city has 1 to {MAX_LANDMARKS:,}"
        )


def check_panoramas(columns: np.ndarray, nodes: int) -> None:
    """Check panoramas in their stored layout, `[N, W, H, 3]`."""
    fits = columns.ndim == 4 and columns.shape[::3] == (nodes, 3) and columns.flags.c_contiguous
    if not fits or min(columns.shape[1:3]) < 2:
        raise ValueError(f"it does not hold {nodes} RGB panoramas")
    if np.greater(columns.shape[1:3], _MAX_PANORAMA_PX).any():
        raise ValueError(
            "its panoramas are larger than the {}x{} allowed".format(*_MAX_PANORAMA_PX)
        )


def check_scene(scene: Scene) -> None:
    segments = {"walls": scene.walls, "streets": scene.streets, "water": scene.water}
    for name, array in segments.items():
        check_numbers(name, array, (None, 4), dtypes=FLOAT)
    check_numbers("junctions", scene.junctions, (None, 2), dtypes=FLOAT)
    check_numbers("facades", scene.facades, (None, FACADE_COLUMNS), dtypes=FLOAT)
    check_numbers("verge_rgb", scene.verge_rgb, (3,), 1)
    check_numbers("skyline_m", scene.skyline_m, ())
    check_rows("wall_building", scene.wall_building, (len(scene.walls),), len(scene.facades))
    if (scene.facades[:, [STOREY_M, BAY_M]] <= 0).any():
        raise ValueError("facades has a storey or a bay of no size")
    # The renderer indexes points all along them.
    length_m = sum(np.hypot(*(each[:, 2:] - each[:, :2]).T).sum() for each in segments.values())
    if length_m > _MAX_SCENE_LENGTH_M:
        raise ValueError(
            f"its lines are longer than the {_MAX_SCENE_LENGTH_M / 1000:,.0f} km allowed"
        )


def check_layout(
    name: str, array: np.ndarray, shape: tuple[int | None, ...], dtypes: tuple[str, ...]
) -> None:
    """Raise ValueError unless the array has that shape, where None is any length, and type."""
    sides = zip(array.shape, shape, strict=False)
    if array.ndim != len(shape) or any(wanted not in (None, side) for side, wanted in sides):
        wanted = ", ".join("any" if side is None else str(side) for side in shape)
        raise ValueError(f"{name} has shape {list(array.shape)}, not [{wanted}]")
    if array.dtype not in dtypes:
        raise ValueError(f"{name} cannot be of type {array.dtype}")


def check_numbers(
    name: str,
    array: np.ndarray,
    shape: tuple[int | None, ...],
    largest: float | np.ndarray = _LARGEST,
    dtypes: tuple[str, ...] = FLOAT + WHOLE,
) -> None:
    check_layout(name, array, shape, dtypes)
    if not np.isfinite(array).all():
        raise ValueError(f"{name} is not finite")
    if ((array > largest) | (array < -largest)).any():
        raise ValueError(f"{name} is out of range")


def check_rows(name: str, array: np.ndarray, shape: tuple[int | None, ...], rows: int) -> None:
    check_layout(name, array, shape, WHOLE)
    if ((array < 0) | (array >= rows)).any():
        raise ValueError(f"{name} names a row that is not there")


def check_starts(starts: np.ndarray, count: int, total: int) -> None:
    """Check the offsets `[count + 1]` that divide `total` items into `count` lists."""
    check_layout("starts", starts, (count + 1,), WHOLE)
    if starts[0] or starts[-1] != total or (starts[1:] < starts[:-1]).any():
        raise ValueError("its arrays do not fit together")


def fingerprints(
    graph_arrays: Mapping[str, np.ndarray], columns: np.ndarray, day: int, seen: np.ndarray | None
) -> tuple[str, str]:
    """Hash a city exactly, and portably: without the last bits, in which processors differ.

    `columns` are the stored panoramas `[N, W, H, 3]`. Runs hold these hashes, so they must never
    change. The day counts because the sampled panoramas may look alike on two days, as in a tunnel.
    """
    sample = columns[:: len(columns) // _SAMPLED_PANORAMAS + 1]

    def digest(arrays: Iterable[np.ndarray]) -> str:
        sha256 = hashlib.sha256()
        for array in (*arrays, *sample):
            sha256.update(array.tobytes())
        sha256.update(f"day {day}".encode() if day else b"")
        sha256.update(b"" if seen is None else seen.tobytes())
        return sha256.hexdigest()[:16]

    return digest(graph_arrays.values()), digest(starmap(_rounded, graph_arrays.items()))


def _rounded(name: str, array: np.ndarray) -> np.ndarray:
    if name not in _STEPS:
        return array
    steps = np.rint(np.nan_to_num(array.astype(np.float64), nan=-1e9) / _STEPS[name])
    steps = steps % (360 / _STEPS[name]) if name == "heading_deg" else steps
    return steps + 0.0  # turns -0.0 into 0.0


def checksum(path: Path, sampled: bool = False) -> str:
    """Hash the whole file, or only blocks that are spread evenly from its start to its end."""
    digest = xxh3_128()
    with path.open("rb", buffering=0) as file:
        if sampled:
            last = max(path.stat().st_size - _BLOCK_BYTES, 0)
            for block in range(_BLOCKS):
                file.seek(last * block // (_BLOCKS - 1))
                digest.update(file.read(_BLOCK_BYTES))
        else:
            while chunk := file.read(_CHUNK_BYTES):
                digest.update(chunk)
    return digest.hexdigest()


def check_file(
    city: Path,
    name: str,
    checksums: Mapping[str, str],
    sampled: bool = False,
    max_mb: float = float("inf"),
) -> None:
    """Compare a file with its checksum. One that has none, as in an older city, passes."""
    if name in checksums:
        with reading_stored(city / name, max_mb) as path:
            if checksum(path, sampled) != checksums[name]:
                raise ValueError("it does not match its checksum in city.json")
