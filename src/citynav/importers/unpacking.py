"""Unpacking a compressed file, but not a tiny one that would fill the memory or the disk."""

from collections.abc import Iterator
from pathlib import Path
from typing import IO

from citynav.errors import CitynavError

_CHUNK_BYTES = 1 << 16


def unpacked_chunks(
    path: Path, stream: IO[bytes], max_ratio: int, any_ratio_bytes: int
) -> Iterator[bytes]:
    """From the `stream` that unpacks `path`. The ratio counts only past `any_ratio_bytes`."""
    left_bytes = max(max_ratio * path.stat().st_size, any_ratio_bytes)
    while chunk := stream.read(_CHUNK_BYTES):
        if (left_bytes := left_bytes - len(chunk)) < 0:
            raise CitynavError(
                f"{path} unpacks to more than the {max_ratio:,} times its size allowed:"
                " if you trust it, unpack it yourself"
            )
        yield chunk
