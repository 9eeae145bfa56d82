"""Checking a PBF file's blocks for the damage that osmium does not notice."""

import zlib
from collections.abc import Iterator
from pathlib import Path

import lz4.block

from citynav.errors import CitynavError
from citynav.importers.protos import Blob, BlobHeader, PrimitiveBlock

_LENGTH_BYTES, _MAX_HEADER_BYTES, _MAX_BLOCK_BYTES = 4, 64 * 1024, 32 * 1024**2  # of the format
_MAX_RATIO, _ANY_RATIO_BYTES = 100, 100_000_000  # a map's blocks pack to about a half


def check_blocks(path: Path) -> None:
    places = list(_blob_places(path))
    left_bytes = max(_MAX_RATIO * path.stat().st_size, _ANY_RATIO_BYTES)
    with path.open("rb") as file:
        for start, size in places[1:]:  # the first is the file's header
            file.seek(start)
            for block in _unpacked(file.read(size)):
                if (left_bytes := left_bytes - len(block)) < 0:
                    raise ValueError(f"it unpacks to more than {_MAX_RATIO} times its size")
                # Osmium ends strings with zeros, and would crash on reading past the last tag.
                if b"\0" in b"".join(PrimitiveBlock.FromString(block).table.strings):
                    raise ValueError("a tag or a name holds a zero byte")


def _blob_places(path: Path) -> Iterator[tuple[int, int]]:
    """Starts and sizes. Osmium takes a file that ends inside a block's length for whole."""
    size, end = path.stat().st_size, 0
    with path.open("rb") as file:
        while end < size:
            file.seek(end)
            header_bytes = int.from_bytes(file.read(_LENGTH_BYTES), "big")
            if header_bytes > _MAX_HEADER_BYTES:
                raise ValueError("it is not in the PBF format")
            end += _LENGTH_BYTES + header_bytes
            if end <= size:
                blob_bytes = BlobHeader.FromString(file.read(header_bytes)).datasize
                if not 0 < blob_bytes <= _MAX_BLOCK_BYTES:
                    raise ValueError(f"it has a block of {blob_bytes:,} bytes")
                yield end, blob_bytes
                end += blob_bytes
    if end > size:
        raise CitynavError(f"{path} is cut short: it ends inside a block")


def _unpacked(data: bytes) -> Iterator[bytes]:
    blob = Blob.FromString(data)
    yield from blob.raw
    for packed in blob.zlib_data:
        yield zlib.decompressobj().decompress(packed, _MAX_BLOCK_BYTES)
    for packed in blob.lz4_data:
        yield lz4.block.decompress(packed, _MAX_BLOCK_BYTES)
