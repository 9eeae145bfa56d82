"""Signs that a PBF file was cut between two of its blocks, where osmium sees a proper end."""

from pathlib import Path
from typing import Any

import osmium

from citynav.city.sources.protos import BlobHeader
from citynav.errors import CitynavError

_FULL_BLOCK = 8000  # objects, as osmium and Osmosis write them
_LENGTH_BYTES, _MAX_HEADER_BYTES = 4, 64 * 1024


def check_whole(path: Path, file: osmium.io.File) -> None:
    """Nodes come first, then ways, then relations; and only the last block of each has room."""
    last: Any = osmium.FileProcessor(osmium.io.FileBuffer(_first_and_last_blocks(path), "pbf"))
    kinds = [each.type_str() for each in last]
    if len(kinds) == _FULL_BLOCK and kinds[-1] == "w" and (unused := _unused_nodes(file)):
        raise CitynavError(
            f"{path} seems cut short: it ends on a full block of ways, and {unused:,} nodes with no"
            " tags are in no way; if it is whole, convert it to .osm.bz2 with `osmium cat`"
        )


def _first_and_last_blocks(path: Path) -> bytes:
    """A valid file by themselves, since the first is the header."""
    size, starts = path.stat().st_size, [0]
    with path.open("rb") as file:
        while starts[-1] < size:
            file.seek(starts[-1])
            header_bytes = int.from_bytes(file.read(_LENGTH_BYTES))
            if header_bytes > _MAX_HEADER_BYTES:
                raise ValueError("it is not in the PBF format")
            end = starts[-1] + _LENGTH_BYTES + header_bytes
            if end <= size:
                end += BlobHeader.FromString(file.read(header_bytes)).datasize
            starts.append(end)
        if starts[-1] > size or not size:
            raise CitynavError(f"{path} is cut short: it ends inside a block")
        file.seek(0)
        header = file.read(starts[1])
        file.seek(max(starts[-2], starts[1]))
        return header + file.read()


def _unused_nodes(file: osmium.io.File) -> int:
    objects: Any = osmium.FileProcessor(file, osmium.osm.NODE | osmium.osm.WAY)
    unused: set[int] = set()
    for each in objects:
        if each.is_way():
            unused.difference_update(node.ref for node in each.nodes)
        elif not each.tags:
            unused.add(each.id)
    return len(unused)
