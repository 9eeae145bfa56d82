"""A compressed chunk is never unpacked beyond its stated size, nor that beyond the limit."""

import bz2
import io
import struct
import tracemalloc
from contextlib import ExitStack

import lz4.frame
import pytest
import zstandard
from mcap.writer import CompressionType, IndexType, Writer
from rosbags import rosbag1

from citynav.errors import CitynavError
from citynav.importers.bags.drives import Bag
from citynav.importers.bags.storage import open_part

MESSAGE, BOMB_BYTES = b"a" * 3000, 2**24
PACK = {"bz2": bz2.compress, "lz4": lz4.frame.compress, "zstd": zstandard.compress}
KINDS = ["bag bz2", "bag lz4", "mcap zstd", "mcap lz4", "unindexed zstd", "unindexed lz4"]


@pytest.fixture
def write(tmp_path, monkeypatch):
    """A bag of one message, whose chunk holds `surplus` bytes more than it states."""

    def make(kind, surplus=0, message=MESSAGE):
        (form, packer), path = kind.split(), tmp_path / "drive"

        def pack(data):
            return PACK[packer](bytes(data) + bytes(surplus))

        if form == "bag":
            (bag := rosbag1.Writer(path)).set_compression(bag.CompressionFormat[packer.upper()])
            bag.compressor = pack
            with bag:
                bag.write(bag.add_connection("/a", "a/msg/A", msgdef="_", md5sum="0"), 1, message)
            return path
        monkeypatch.setattr("zstandard.compress", pack)
        monkeypatch.setattr("lz4.frame.compress", pack)
        index = IndexType.NONE if form == "unindexed" else IndexType.ALL
        bag = Writer(file := io.BytesIO(), 2**20, CompressionType[packer.upper()], index)
        bag.start()
        topic = bag.register_channel("/a", "cdr", bag.register_schema("a/msg/A", "ros2msg", b""))
        bag.add_message(topic, 1, message, 1)
        bag.finish()
        path.write_bytes(file.getvalue())
        return path

    return make


def messages(path):
    with ExitStack() as opened:
        return [raw for _, _, raw in Bag(path, [open_part(path, opened)]).rows(["/a"])]


def assert_refused_unpacked(path, cause):
    tracemalloc.start()
    try:
        with pytest.raises(CitynavError, match=cause):
            messages(path)
        assert tracemalloc.get_traced_memory()[1] < BOMB_BYTES / 2
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("kind", KINDS)
def test_a_chunk_is_read_up_to_the_limit(write, monkeypatch, kind):
    path = write(kind)
    assert messages(path) == [MESSAGE]
    monkeypatch.setattr("citynav.importers.bags.storage.MAX_UNPACKED_BYTES", len(MESSAGE))
    with ExitStack() as opened, pytest.raises(CitynavError, match=r"a chunk .* MB allowed"):
        open_part(path, opened)


@pytest.mark.parametrize("kind", KINDS)
def test_a_chunk_that_misstates_its_size(write, kind):
    assert_refused_unpacked(write(kind, BOMB_BYTES), "more than the size that it states")


def test_a_chunk_where_the_summary_should_be(write):
    data = bytearray((path := write("mcap zstd", BOMB_BYTES)).read_bytes())
    struct.pack_into("<Q", data, len(data) - 28, 8)  # the footer's offset of the summary
    path.write_bytes(data)
    assert_refused_unpacked(path, "more than the size that it states")


def test_a_message_beyond_the_limit(write, monkeypatch):
    path = write("mcap none", message=zstandard.compress(bytes(BOMB_BYTES)))
    assert messages(path) == [bytes(BOMB_BYTES)]
    monkeypatch.setattr("citynav.importers.bags.storage.MAX_UNPACKED_BYTES", 2**20)
    assert_refused_unpacked(path, "a message unpacks to more than the 1 MB allowed")
