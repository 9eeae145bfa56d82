"""Reading .npy and .npz files without believing the sizes that their headers claim."""

import math
import os
import struct
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np

from citynav.files import reading_stored

MAX_ARCHIVE_MB = 512
_MAX_DIRECTORY_BYTES = 4096
_ZIP_END = struct.Struct("<4s16x4s8xI6x")  # where ZIP64 is marked, the end's mark, the list's size


@contextmanager
def stored_archive(path: Path) -> Iterator[dict[str, np.ndarray]]:
    """The arrays of an .npz. What is raised while they are looked into names the file."""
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


def _checked_zip_size(file: IO[bytes]) -> int:
    """`zipfile` would make an object for each of millions of members."""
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
