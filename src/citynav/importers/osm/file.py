"""Telling an OpenStreetMap file's format from its first bytes, since its name may say nothing."""

import bz2
import gzip
import html
import lzma
import re
from pathlib import Path
from typing import IO, Any

from citynav.errors import CitynavError
from citynav.files import reading
from citynav.importers.osm.elements import OsmFile
from citynav.importers.osm.merged import MergedFile
from citynav.importers.osm.pbf import open_pbf
from citynav.importers.osm.text import quoted, read_json, read_xml
from citynav.importers.source import unpacked_chunks

CREDIT = "Map data © OpenStreetMap contributors (ODbL)"
MAX_FILE_BYTES = 1_000_000_000
_MAX_RATIO, _ANY_RATIO_BYTES = 100, 10_000_000  # a map packs to about a fifteenth
_HEAD_BYTES = 16_384
_PACKERS: dict[bytes, Any] = {b"\x1f\x8b": gzip, b"BZh": bz2, b"\xfd7zXZ": lzma}
_NAME = re.compile(r"(.*\.(osm|osh|osc|pbf)|map|interpreter)(\.(gz|bz2|xz))?", re.IGNORECASE)
_PROLOGUE = re.compile(r"(?:\s|<\?.*?\?>|<!--.*?-->|<![^>]*>)*", re.DOTALL)
_OF_OSM = re.compile(r'"elements"\s*:|overpass|osm3s', re.IGNORECASE)


def is_osm(path: Path) -> bool:
    """Whether it is meant as one. An error page that was saved in its place counts."""
    if not path.is_file():
        return False
    if _NAME.fullmatch(path.name):
        return True
    try:
        head = _head(path)
    except CitynavError:
        return False
    form = _format(head)
    return form in ("pbf", "osm", "osmchange") or (
        form in ("json", "html") and bool(_OF_OSM.search(head))
    )


def checked_format(path: Path) -> str:
    """`pbf`, `osm` for XML, or `json`. Only the file's beginning is read."""
    if not is_osm(path):
        raise CitynavError(f"{path} is not an OpenStreetMap file (XML, PBF or Overpass's JSON)")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise CitynavError(
            f"{path} is larger than the {MAX_FILE_BYTES / 1e9:g} GB allowed:"
            " cut the city out with `osmium extract`"
        )
    head = _head(path)
    if (form := _format(head)) == "pbf" and _packer(path):
        raise CitynavError(f"{path} is a PBF file that was compressed again: unpack it")
    if form not in ("pbf", "osm", "json"):
        raise CitynavError(f"{path} {_what_else(form, head)}")
    return form


def open_osm(path: Path) -> OsmFile:
    form = checked_format(path)
    if form == "pbf":
        return open_pbf(path)
    with _unpacked(path) as file:
        chunks = unpacked_chunks(path, file, _MAX_RATIO, _ANY_RATIO_BYTES)
        return MergedFile((read_json if form == "json" else read_xml)(path, chunks))


def _packer(path: Path) -> Any:
    with path.open("rb") as file:
        start = file.read(8)
    return next((packer for magic, packer in _PACKERS.items() if start.startswith(magic)), None)


def _unpacked(path: Path) -> IO[bytes]:
    return packer.open(path) if (packer := _packer(path)) else path.open("rb")


def _head(path: Path) -> str:
    """Without zero bytes and a byte-order mark, so that UTF-16 looks like any other text."""
    with reading(path), _unpacked(path) as file:
        head = file.read(_HEAD_BYTES).replace(b"\0", b"")
    return head.decode("utf-8-sig", errors="ignore")


def _format(head: str) -> str:
    """`pbf`, `json`, the root element's name in lower case, or nothing."""
    if "\n\tOSMHeader" in head[:16]:
        return "pbf"
    if head.lstrip().startswith("{"):
        return "json"
    root = re.match(r"<([\w:]+)", _PROLOGUE.sub("", head, count=1))
    return root[1].lower() if root else ""


def _what_else(form: str, head: str) -> str:
    if not head.strip():
        return "is empty"
    if form == "osmchange":
        return "lists edits (osmChange), not a map: apply it with `osmium apply-changes`"
    if form == "html":
        body = re.sub(r"(?is)<(style|script)\b.*?</\1>|<[^>]*>", " ", head)
        words = html.unescape(body)
        return f"is a web page, not a map: {quoted(words[max(words.find('Error'), 0) :])}"
    if form:
        return f"is XML, but not OpenStreetMap's: its root is <{form}>"
    if head.startswith("PK\x03\x04"):
        return "is a zip archive: unpack it"
    if not "".join(head.split()).isprintable():
        return "is damaged, or not in OpenStreetMap's XML, JSON or PBF format"
    return f"is damaged, or not a map: it begins {quoted(head)}"
