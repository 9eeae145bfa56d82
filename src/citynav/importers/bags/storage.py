"""One file of a bag. Its first bytes give its format, and it is unpacked only within limits.

Its message definitions and QoS profiles are never read.
"""

import bz2
import sqlite3
import struct
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from io import SEEK_END, BytesIO
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO, Any, NamedTuple

import lz4.frame
import zstandard
from mcap.exceptions import EndOfFile
from mcap.reader import SeekingReader
from mcap.records import Chunk, Footer
from mcap.stream_reader import StreamReader
from rosbags import rosbag1
from rosbags.rosbag1.reader import Header

from citynav.errors import CitynavError
from citynav.files import reading
from citynav.importers.source import unpacked_chunks

MAX_UNPACKED_BYTES = 200 * 2**20  # of a chunk or a message; a raw 11K panorama takes 160 MB
_ZSTD_HEADER_BYTES = 18
_PACKERS: dict[str, Any] = {"bz2": bz2, "lz4": lz4.frame}
_MISSTATED = "a chunk unpacks to more than the size that it states"
_MCAP_FOOTER_BYTES = 37  # with the file's closing mark
_MCAP_CHUNK = struct.Struct("<25xQ4xI")  # its size unpacked, and that of its compression's name
ROS1, MCAP, SQLITE, ZSTD = b"#ROSBAG V", b"\x89MCAP0\r\n", b"SQLite format 3\0", b"\x28\xb5\x2f\xfd"
_SQLITE_HEADER_BYTES = 100
_MAX_RATIO, _ANY_RATIO_BYTES = 1000, 250_000_000

Row = tuple[str, int, bytes]
"""A message's topic, the time in nanoseconds at which it was received, and its bytes."""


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


def unpacked_message(packed: bytes) -> bytes:
    # The library heeds the limit only where the frame does not tell its size.
    _check_size(zstandard.frame_content_size(packed), "a message")
    return zstandard.decompress(packed, MAX_UNPACKED_BYTES)


def mcap_reader(stream: IO[bytes]) -> SeekingReader:
    """A reader, once every chunk that it could come to has been checked."""
    bag, first_record = SeekingReader(stream, validate_crcs=True), stream.tell()
    stream.seek(-_MCAP_FOOTER_BYTES, SEEK_END)
    footer = next(StreamReader(stream, skip_magic=True, emit_chunks=True).records)
    if isinstance(footer, Footer) and footer.summary_start:
        _check_mcap_records(stream, footer.summary_start)
    if not ((summary := bag.get_summary()) and summary.chunk_indexes):
        _check_mcap_records(stream, first_record)
    for each in summary.chunk_indexes if summary else ():
        # A chunk's own header counts, whatever the index says. Only lz4 needs all of its bytes.
        stream.seek(each.chunk_start_offset)
        size, name_bytes = _MCAP_CHUNK.unpack(stream.read(_MCAP_CHUNK.size))
        compression = stream.read(name_bytes).decode()
        packed_bytes = int.from_bytes(stream.read(8), "little")
        packed = stream.read(packed_bytes if compression == "lz4" else _ZSTD_HEADER_BYTES)
        _check_mcap_chunk(compression, size, packed)
    return bag


def _check_mcap_records(stream: IO[bytes], start: int) -> None:
    """Checks the chunks from byte `start` to the file's end."""
    stream.seek(start)
    for record in StreamReader(stream, skip_magic=True, emit_chunks=True).records:
        if isinstance(record, Chunk):
            _check_mcap_chunk(record.compression, record.uncompressed_size, record.data)


def _check_mcap_chunk(compression: str, size: int, packed: bytes) -> None:
    if compression:
        _check_size(size)
    # A zstd frame that does not tell its own size is held to the chunk's by the library.
    if compression == "zstd" and zstandard.frame_content_size(packed) > size:
        raise ValueError(_MISSTATED)
    if compression == "lz4":
        _unpacked(compression, size, packed)


def _check_size(size: int, what: str = "a chunk") -> None:
    if size > MAX_UNPACKED_BYTES:
        raise ValueError(f"{what} unpacks to more than the {MAX_UNPACKED_BYTES >> 20} MB allowed")


def _unpacked(compression: str, size: int, packed: bytes) -> bytes:
    with _PACKERS[compression].open(BytesIO(packed)) as stream:
        if len(unpacked := stream.read(size + 1)) > size:
            raise ValueError(_MISSTATED)
    return unpacked


class UnclosedError(CitynavError):
    """The recorder stopped before it had written a ROS 1 bag's index."""


class Part(NamedTuple):
    path: Path
    is_ros1: bool
    kinds: dict[str, str]  # each topic's type
    counts: Counter[str]
    start_s: float
    end_s: float
    rows: Callable[[Collection[str]], Iterator[Row]]  # of those topics, as they were received


def magic_of(path: Path) -> bytes:
    with reading(path), path.open("rb") as file:
        start = file.read(len(SQLITE))
    return next((magic for magic in (ROS1, MCAP, SQLITE, ZSTD) if start.startswith(magic)), b"")


@contextmanager
def reading_records(path: Path) -> Iterator[None]:
    """Gives words to the errors that the libraries raise without any."""
    with reading(path):
        try:
            yield
        except (AssertionError, EndOfFile) as error:
            raise ValueError("a record is not where, or as long as, it is said to be") from error
        except MemoryError as error:
            raise ValueError("a record claims to be larger than the memory") from error


def open_part(path: Path, opened: ExitStack) -> Part:
    file, openers = path, {ROS1: _open_ros1, MCAP: _open_mcap, SQLITE: _open_sqlite}
    with reading_records(path):
        if magic_of(path) == ZSTD:
            file = Path(opened.enter_context(TemporaryDirectory())) / "part"
            with path.open("rb") as packed, file.open("wb") as unpacked:
                stream = zstandard.ZstdDecompressor().stream_reader(packed, read_across_frames=True)
                unpacked.writelines(unpacked_chunks(path, stream, _MAX_RATIO, _ANY_RATIO_BYTES))
        if (magic := magic_of(file)) not in openers:
            raise CitynavError(f"{path} is damaged: it begins like no ROS 1, MCAP or SQLite bag")
        return openers[magic](path, file, opened)


def _open_ros1(path: Path, file: Path, opened: ExitStack) -> Part:
    try:
        bag = opened.enter_context(Ros1Reader(file))
    except rosbag1.ReaderError as error:
        if "not indexed" in str(error):
            raise UnclosedError(f"{path} was never closed: run `rosbag reindex` on it") from error
        raise
    kinds = {each.topic: each.msgtype for each in bag.connections if each.msgcount}
    connections = [each for each in bag.connections if kinds.get(each.topic) == each.msgtype]
    counts: Counter[str] = Counter()
    for each in connections:
        counts[each.topic] += each.msgcount

    def rows(topics: Collection[str]) -> Iterator[Row]:
        found = bag.messages([each for each in connections if each.topic in topics])
        return ((connection.topic, time_ns, raw) for connection, time_ns, raw in found)

    return Part(path, True, kinds, counts, bag.start_time / 1e9, bag.end_time / 1e9, rows)


def _open_mcap(path: Path, file: Path, opened: ExitStack) -> Part:
    stream = opened.enter_context(file.open("rb"))
    stream.seek(max(file.stat().st_size - len(MCAP), 1))
    if stream.read() != MCAP:
        raise CitynavError(f"{path} is cut short, or was never closed: run `mcap recover` on it")
    stream.seek(0)
    bag = mcap_reader(stream)
    summary, tally = bag.get_summary(), Counter[int]()
    if summary and summary.channels and summary.schemas and (told := summary.statistics):
        channels, schemas = summary.channels, summary.schemas
        tally.update(told.channel_message_counts)
        start_ns, end_ns = told.message_start_time, told.message_end_time
    else:
        channels, schemas, start_ns, end_ns = {}, {}, 2**64, 0
        for schema, channel, message in bag.iter_messages(log_time_order=False):
            channels[channel.id] = channel
            schemas |= {schema.id: schema} if schema else {}
            tally[channel.id] += 1
            start_ns, end_ns = min(start_ns, message.log_time), max(end_ns, message.log_time)
    kinds, counts, is_ros1 = {}, Counter[str](), False
    for channel in (each for each in channels.values() if tally[each.id]):
        schema, encoding = schemas.get(channel.schema_id), channel.message_encoding
        is_ros1 |= encoding == "ros1"
        kinds[channel.topic] = schema.name if schema and encoding in ("cdr", "ros1") else encoding
        counts[channel.topic] += tally[channel.id]

    def rows(topics: Collection[str]) -> Iterator[Row]:
        # With no index, the library would sort the whole file in memory.
        found = bag.iter_messages(topics, log_time_order=bool(summary and summary.chunk_indexes))
        return ((channel.topic, message.log_time, message.data) for _, channel, message in found)

    return Part(path, is_ros1, kinds, counts, start_ns / 1e9, end_ns / 1e9, rows)


def _open_sqlite(path: Path, file: Path, opened: ExitStack) -> Part:
    with file.open("rb") as stream:
        header = stream.read(_SQLITE_HEADER_BYTES)
    page_bytes, pages = (int.from_bytes(field, "big") for field in (header[16:18], header[28:32]))
    page_bytes = 65_536 if page_bytes == 1 else page_bytes
    # SQLite itself reads the lost part of a last page as zeros.
    if file.stat().st_size < max(page_bytes * pages, _SQLITE_HEADER_BYTES):
        raise CitynavError(f"{path} is cut short, or was never closed")
    address = f"{file.resolve().as_uri()}?immutable=1"
    bag = opened.enter_context(closing(sqlite3.connect(address, uri=True, check_same_thread=False)))
    # A view is a query of the file's own, which need never end.
    views = bag.execute("SELECT lower(name) FROM sqlite_master WHERE lower(type) = 'view'")
    if {"messages", "topics"} & {name for (name,) in views}:
        raise ValueError("its messages or topics are no table")
    tally = dict(bag.execute("SELECT topic_id, count(*) FROM messages GROUP BY topic_id"))
    kinds, counts, names = {}, Counter[str](), {}
    topics = bag.execute("SELECT id, name, type, serialization_format FROM topics")
    for key, name, kind, form in topics:
        if key in tally:
            if not all(isinstance(each, str) for each in (name, kind, form)):
                raise ValueError("a topic lacks its name, its type or its format")
            kinds[name], names[key] = kind if form in ("cdr", "") else form, name
            counts[name] += tally[key]
    start_ns, end_ns = bag.execute("SELECT min(timestamp), max(timestamp) FROM messages").fetchone()

    def rows(topics: Collection[str]) -> Iterator[Row]:
        keys = [key for key, name in names.items() if name in topics]
        found = bag.execute(
            "SELECT topic_id, timestamp, data FROM messages"
            f" WHERE topic_id IN ({','.join('?' * len(keys))}) ORDER BY timestamp",
            keys,
        )
        return ((names[key], time_ns, raw) for key, time_ns, raw in found)

    return Part(path, False, kinds, counts, (start_ns or 0) / 1e9, (end_ns or 0) / 1e9, rows)
