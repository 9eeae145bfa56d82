"""A city's fingerprint, which tells it from others, and the checksums of its files."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np
from xxhash import xxh3_128

from citynav.files import reading_stored

_SAMPLED_PANORAMAS = 16
_STEPS = dict.fromkeys(("lat_deg", "lng_deg", "landmarks"), 2**-24)  # under a centimetre
_STEPS |= dict.fromkeys(("heading_deg", "altitude_m"), 2**-10)
_BLOCKS, _BLOCK_BYTES = 128, 4096
_CHUNK_BYTES = 2**20


def fingerprint_of(
    graph_arrays: Iterable[np.ndarray], columns: np.ndarray, day: int, seen: np.ndarray | None
) -> str:
    """`columns` are the panoramas as they are stored. Runs hold it, so it must never change."""
    digest = hashlib.sha256()
    # The same streets with other pictures are another city.
    for array in (*graph_arrays, *columns[:: len(columns) // _SAMPLED_PANORAMAS + 1]):
        digest.update(array.tobytes())
    if day:  # The pictures sampled, as in a tunnel, may look alike on two days.
        digest.update(f"day {day}".encode())
    if seen is not None:
        digest.update(seen.tobytes())
    return digest.hexdigest()[:16]


def without_last_bits(graph_arrays: Mapping[str, np.ndarray]) -> Iterator[np.ndarray]:
    """For a fingerprint that owes nothing to how a processor rounds, as in `np.arctan2`.

    The steps are powers of two, since a source's decimals often lie just between two decimal ones.
    """
    for name, array in graph_arrays.items():
        if name in _STEPS:
            steps = np.rint(np.nan_to_num(array.astype(np.float64), nan=-1e9) / _STEPS[name])
            steps = steps % (360 / _STEPS[name]) if name == "heading_deg" else steps
            yield steps + 0.0  # which takes the sign from -0.0
        else:
            yield array


def checksum(path: Path, sampled: bool = False) -> str:
    """Of the whole file, or of blocks that are spread evenly from its start to its end."""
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
    """It passes if `checksums` have none under its name, as in an older city."""
    if name in checksums:
        with reading_stored(city / name, max_mb) as path:
            if checksum(path, sampled) != checksums[name]:
                raise ValueError("it does not match its checksum in city.json")
