"""Signs that a ROS 2 bag was cut short, where its reader would go on or not say in which file."""

from pathlib import Path
from typing import Any

from rosbags.highlevel import AnyReader

from citynav.errors import CitynavError
from citynav.files import reading

_MCAP_END = b"\x89MCAP0\r\n"
_SQLITE_HEADER_BYTES = 100


def check_files(path: Path) -> None:
    for file in sorted(path.iterdir()) if path.is_dir() else [path]:
        with reading(file):
            if file.suffix in _IS_WHOLE and not _IS_WHOLE[file.suffix](file):
                raise CitynavError(f"{file} is cut short, or was never closed")


def check_counts(path: Path, bag: AnyReader) -> None:
    """The messages that a folder's metadata counts are those on its topics and in its files."""
    if not path.is_dir():
        return
    reader: Any = bag.readers[0]
    on_topics = sum(connection.msgcount for connection in bag.connections)
    in_files = sum(file.metadata.message_count for file in reader.storage.storages)
    if (found := min(on_topics, in_files)) < bag.message_count:
        raise CitynavError(
            f"{path / 'metadata.yaml'} counts {bag.message_count:,} messages, but leads to"
            f" {found:,}: it or the bag is cut short; if both are whole, run `ros2 bag reindex`"
        )


def _is_whole_mcap(path: Path) -> bool:
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - len(_MCAP_END), 1))
        return file.read() == _MCAP_END


def _is_whole_sqlite(path: Path) -> bool:
    """SQLite itself reads the lost part of a last page as zeros."""
    with path.open("rb") as file:
        header = file.read(_SQLITE_HEADER_BYTES)
    page_bytes, pages = int.from_bytes(header[16:18]), int.from_bytes(header[28:32])
    page_bytes = 65_536 if page_bytes == 1 else page_bytes
    return path.stat().st_size >= max(page_bytes * pages, _SQLITE_HEADER_BYTES)


_IS_WHOLE = {".mcap": _is_whole_mcap, ".db3": _is_whole_sqlite}
