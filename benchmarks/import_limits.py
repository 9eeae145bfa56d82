"""The time and the memory that `citynav city import` takes to refuse a source beyond a limit.

python benchmarks/import_limits.py FOLDER [NAME...]

The sources are made in FOLDER and kept there. Each import is held to 4 GB and 60 s of CPU time.
"""

import bz2
import os
import resource
import struct
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from unittest.mock import patch

MB = 2**20


def zeros(packer: str, size_mb: int) -> bytes:
    import lz4.frame
    import zstandard

    if packer == "bz2":
        return bz2.compress(bytes(64 * MB)) * (size_mb // 64)
    if packer == "lz4":
        lz4_stream = lz4.frame.LZ4FrameCompressor(block_size=lz4.frame.BLOCKSIZE_MAX4MB)
        start = lz4_stream.begin()
        parts = [lz4_stream.compress(bytes(MB)) for _ in range(size_mb)]
        return b"".join([start, *parts, lz4_stream.flush()])
    stream = zstandard.ZstdCompressor().compressobj(size_mb * MB)
    return b"".join([*(stream.compress(bytes(MB)) for _ in range(size_mb)), stream.flush()])


def ros1(packer: str, path: Path) -> None:
    """Its chunk states the most that is allowed, which is the costliest to refuse."""
    from rosbags import rosbag1

    bag = rosbag1.Writer(path)
    bag.set_compression(bag.CompressionFormat[packer.upper()])
    bag.compressor = lambda _: zeros(packer, 8192 if packer == "bz2" else 3072)
    with bag:
        for kind in ("Image", "NavSatFix"):
            told = {"msgdef": "int8 a", "md5sum": "0" * 32}
            bag.write(bag.add_connection(f"/{kind}", f"sensor_msgs/msg/{kind}", **told), 1, b"a")
    data = bytearray(path.read_bytes())
    struct.pack_into("<I", data, data.index(b"size=") + 5, 200 * MB)
    path.write_bytes(data)


def mcap(packer: str, path: Path) -> None:
    from mcap.writer import CompressionType, Writer

    library = "zstandard" if packer == "zstd" else "lz4.frame"
    packed = zeros(packer, 3072)
    with path.open("wb") as file, patch(f"{library}.compress", lambda _: packed):
        (bag := Writer(file, compression=CompressionType[packer.upper()])).start()
        for kind in ("Image", "NavSatFix"):
            schema = bag.register_schema(f"sensor_msgs/msg/{kind}", "ros2msg", b"")
            bag.add_message(bag.register_channel(f"/{kind}", "cdr", schema), 1, b"a", 1)
        bag.finish()


def long_ways(ways: int, path: Path) -> None:
    """Of 90 km each."""
    way = (
        '<node id="{0}1" lat="{1}" lon="0"/><node id="{0}2" lat="{1}" lon="0.81"/>'
        '<way id="{0}"><nd ref="{0}1"/><nd ref="{0}2"/><tag k="highway" v="road"/></way>'
    )
    path.write_text(f"<osm>{''.join(way.format(n + 1, n / 1000) for n in range(ways))}</osm>")


def many_points(path: Path) -> None:
    import osmium

    with osmium.SimpleWriter(str(path)) as file:
        for node in range(2_002_000):
            place = node % 1000 * 1e-5, node // 1000 * 1e-4
            file.add_node(osmium.osm.mutable.Node(id=node + 1, location=place))
        for way in range(2002):
            nodes = range(1000 * way + 1, 1000 * way + 1001)
            file.add_way(osmium.osm.mutable.Way(id=way + 1, nodes=nodes, tags={"highway": "road"}))


def leveldb(path: Path) -> None:
    import plyvel

    from citynav.importers.leveldb import StreetLearnGraph

    graph = StreetLearnGraph()
    for node in range(2_000_001):
        graph.pano.add(id=f"{node:022}", coords={"lat": 1, "lng": 2})
    with plyvel.DB(str(path), create_if_missing=True) as database:
        database.put(b"panos_connectivity", graph.SerializeToString())
        database.compact_range()


def star(path: Path) -> None:
    path.mkdir()
    nodes = (f"n{n},0,{1 + n // 55 * 1e-4},{2 + n % 55 * 1e-4}\n" for n in range(3001))
    (path / "nodes.txt").write_text("".join(nodes))
    (path / "links.txt").write_text("".join(f"n0,0,n{n}\n" for n in range(1, 3001)))


SOURCES = {
    "bz2.bag": partial(ros1, "bz2"),
    "lz4.bag": partial(ros1, "lz4"),
    "zstd.mcap": partial(mcap, "zstd"),
    "lz4.mcap": partial(mcap, "lz4"),
    "250-ways.osm": partial(long_ways, 250),
    "200-ways.osm": partial(long_ways, 200),
    "points.osm.pbf": many_points,
    "leveldb": leveldb,
    "star": star,
}


def hold() -> None:
    resource.setrlimit(resource.RLIMIT_AS, (4096 * MB,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (60,) * 2)


def main(folder: Path, names: list[str]) -> None:
    folder.mkdir(exist_ok=True)
    for name in names or SOURCES:
        if not (path := folder / name).exists():
            # Apart, since a child's peak memory counts what its parent held.
            with ProcessPoolExecutor(1) as maker:
                maker.submit(SOURCES[name], path).result()
        command = [sys.executable, "-m", "citynav.cli", "city", "import", name, f"{name}.city"]
        child = subprocess.Popen(command, cwd=folder, stderr=subprocess.PIPE, preexec_fn=hold)
        said = child.stderr.read().decode().strip()
        used = os.wait4(child.pid, 0)[2]
        print(f"{name}: {used.ru_utime + used.ru_stime:.1f} s, {used.ru_maxrss / 1024:.0f} MB")
        print(f"  {said}", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
