"""The compressed parts of a bag, which the libraries would unpack however large they get."""

import bz2
import struct
from collections.abc import Iterator
from functools import partial
from io import SEEK_END, BytesIO
from typing import IO, Any

import lz4.frame
import zstandard
from mcap.reader import SeekingReader
from mcap.records import Chunk, Footer
from mcap.stream_reader import StreamReader
from rosbags import rosbag1
from rosbags.rosbag1.reader import Header

MAX_UNPACKED_BYTES = 200 * 2**20  # of a chunk or a message; a raw 11K panorama takes 160 MB
_PIECE_BYTES, _ZSTD_HEADER_BYTES = 2**20, 18
_PACKERS: dict[str, Any] = {"bz2": bz2, "lz4": lz4.frame}
_MISSTATED = "a chunk unpacks to more than the size that it states"
_MCAP_FOOTER_BYTES = 37  # with the file's closing mark
_MCAP_CHUNK = struct.Struct("<25xQ4xI")  # its size unpacked, and that of its compression's name


class Ros1Reader(rosbag1.Reader):
    """Checks each chunk's stated size on opening, and unpacks no chunk beyond that size."""

    def read_chunk(self) -> rosbag1.reader.Chunk:
        assert self.bio
        start, header = self.bio.tell(), Header.read(self.bio)
        self.bio.seek(start)
        chunk = super().read_chunk()
        if (compression := header.get_string("compression")) not in _PACKERS:
            return chunk
        _check_size(size := header.get_uint32("size"))
        return chunk._replace(decompressor=partial(_unpacked, compression, size))


def mcap_reader(stream: IO[bytes]) -> SeekingReader:
    """Of a file whose chunks have been checked, wherever the library will meet one."""
    bag, first_record = SeekingReader(stream, validate_crcs=True), stream.tell()
    stream.seek(-_MCAP_FOOTER_BYTES, SEEK_END)
    footer = next(StreamReader(stream, skip_magic=True, emit_chunks=True).records)
    if isinstance(footer, Footer) and footer.summary_start:
        _check_mcap_records(stream, footer.summary_start)
    if (summary := bag.get_summary()) and summary.chunk_indexes:
        for each in summary.chunk_indexes:
            _check_indexed_chunk(stream, each.chunk_start_offset)
    else:
        _check_mcap_records(stream, first_record)
    return bag


def unpacked_message(packed: bytes) -> bytes:
    # The library heeds the limit only where the frame does not tell its size.
    _check_size(zstandard.frame_content_size(packed), "a message")
    return zstandard.decompress(packed, MAX_UNPACKED_BYTES)


def _check_mcap_records(stream: IO[bytes], start: int) -> None:
    """The chunks from byte `start` to the file's end."""
    stream.seek(start)
    for record in StreamReader(stream, skip_magic=True, emit_chunks=True).records:
        if isinstance(record, Chunk):
            _check_mcap_chunk(record.compression, record.uncompressed_size, record.data)


def _check_indexed_chunk(stream: IO[bytes], start: int) -> None:
    """By its own header, since the index may say otherwise. Only lz4 needs all of its bytes."""
    stream.seek(start)
    size, name_bytes = _MCAP_CHUNK.unpack(stream.read(_MCAP_CHUNK.size))
    compression = stream.read(name_bytes).decode()
    packed_bytes = int.from_bytes(stream.read(8), "little")
    packed = stream.read(packed_bytes if compression == "lz4" else _ZSTD_HEADER_BYTES)
    _check_mcap_chunk(compression, size, packed)


def _check_mcap_chunk(compression: str, size: int, packed: bytes) -> None:
    if compression:
        _check_size(size)
    # A zstd frame that does not tell its own size is held to the chunk's by the library.
    if compression == "zstd" and zstandard.frame_content_size(packed) > size:
        raise ValueError(_MISSTATED)
    if compression == "lz4":
        for _ in _pieces(compression, size, packed):
            pass


def _check_size(size: int, what: str = "a chunk") -> None:
    if size > MAX_UNPACKED_BYTES:
        raise ValueError(f"{what} unpacks to more than the {MAX_UNPACKED_BYTES >> 20} MB allowed")


def _unpacked(compression: str, size: int, packed: bytes) -> bytes:
    unpacked = BytesIO()  # which grows in place, where joining the pieces would take twice the room
    unpacked.writelines(_pieces(compression, size, packed))
    return unpacked.getvalue()


def _pieces(compression: str, size: int, packed: bytes) -> Iterator[bytes]:
    with _PACKERS[compression].open(BytesIO(packed)) as stream:
        while piece := stream.read(_PIECE_BYTES):
            if (size := size - len(piece)) < 0:
                raise ValueError(_MISSTATED)
            yield piece
