"""Time `citynav city import` on made-up LevelDBs in StreetLearn's layout, of growing sizes.

Usage: python benchmarks/leveldb_import.py [PANORAMAS ...]   (needs 10 GB in TMPDIR for 56,000)
"""

import io
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import plyvel
from PIL import Image

from citynav.evaluation.bench import run_measured
from citynav.importers.leveldb import Pano, StreetLearnGraph

ROW = 250


def pictures() -> list[bytes]:
    """Blurred noise that compresses about as a street does."""
    rng, files = np.random.default_rng(0), [io.BytesIO() for _ in range(64)]
    for file in files:
        noise = Image.fromarray(rng.integers(256, size=(52, 104, 3), dtype=np.uint8))
        noise.resize((416, 208)).save(file, "JPEG")
    return [file.getvalue() for file in files]


def write_leveldb(folder: Path, count: int) -> None:
    graph, jpegs = StreetLearnGraph(), pictures()
    ids = [np.random.default_rng(n).bytes(11).hex() for n in range(count)]
    with plyvel.DB(str(folder), create_if_missing=True, compression=None) as database:
        for n in np.argsort(ids).tolist():
            coords = {"lat": 40.7 + n // ROW * 9e-5, "lng": -74 + n % ROW * 12e-5}
            graph.pano.add(id=ids[n], coords=coords)
            before = n - 1 if n % ROW else max(n - ROW, 0)
            graph.connection.add(id=ids[n], neighbor=[ids[before]])
            pano = Pano(id=ids[n], heading_deg=n % 360, compressed_image=jpegs[n % len(jpegs)])
            database.put(ids[n].encode(), pano.SerializeToString())
        database.put(b"panos_connectivity", graph.SerializeToString())


def measure(source: Path, out: Path) -> tuple[float, float]:
    """Seconds, and the peak of private memory in MB."""
    start_s = time.monotonic()
    _, peak_mb = run_measured([sys.executable, "-m", "citynav.cli", "city", "import", source, out])
    return time.monotonic() - start_s, peak_mb


if __name__ == "__main__":
    for count in map(int, sys.argv[1:] or (14_000, 28_000, 56_000)):
        with tempfile.TemporaryDirectory() as scratch:
            write_leveldb(Path(scratch, "source"), count)
            seconds, peak_mb = measure(Path(scratch, "source"), Path(scratch, "city"))
        print(f"{count:,} panoramas: {seconds:.0f} s, {peak_mb:.0f} MB of private memory")
