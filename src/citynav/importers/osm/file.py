"""Reading OpenStreetMap's PBF, XML and JSON, which are told apart by their first bytes.

Osmium streams PBF. It reads no JSON, refuses Overpass's `<center>` and members with geometry, and
passes over its remarks and JOSM's deletions, so text is parsed here.
"""

import bz2
import gzip
import html
import json
import lzma
import re
import textwrap
import zlib
from collections.abc import Iterable, Iterator
from functools import cached_property, partial
from pathlib import Path
from typing import IO, Any
from xml.parsers import expat

import lz4.block
import osmium

from citynav.errors import CitynavError
from citynav.files import reading
from citynav.importers.osm.elements import Element, MergedFile, OsmFile, Place, Relation, Way
from citynav.importers.protos import Blob, BlobHeader, PrimitiveBlock
from citynav.importers.source import unpacked_chunks

CREDIT = "Map data © OpenStreetMap contributors (ODbL)"
MAX_FILE_BYTES = 1_000_000_000
_MAX_RATIO = 100  # a map packs to about a fifteenth as text, and its PBF blocks to a half
_ANY_RATIO_BYTES, _ANY_RATIO_PBF_BYTES = 10_000_000, 100_000_000
_HEAD_BYTES = 16_384
_PACKERS: dict[bytes, Any] = {b"\x1f\x8b": gzip, b"BZh": bz2, b"\xfd7zXZ": lzma}
_NAME = re.compile(r"(.*\.(osm|osh|osc|pbf)|map|interpreter)(\.(gz|bz2|xz))?", re.IGNORECASE)
_PROLOGUE = re.compile(r"(?:\s|<\?.*?\?>|<!--.*?-->|<![^>]*>)*", re.DOTALL)
_OF_OSM = re.compile(r'"elements"\s*:|overpass|osm3s', re.IGNORECASE)
MAX_JSON_BYTES = 250_000_000  # it is parsed whole
_MAX_TAG_BYTES = 1_000_000  # expat parses an unfinished one again with each chunk
_MAX_DEPTH = 32
_HALF_A_CHARACTER = re.compile("[\ud800-\udfff]")
_KINDS = {"n": "node", "w": "way", "r": "relation"}
_LENGTH_BYTES, _MAX_HEADER_BYTES, _MAX_BLOCK_BYTES = 4, 64 * 1024, 32 * 1024**2  # of the format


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
        return _open_pbf(path)
    with _unpacked(path) as file:
        chunks = unpacked_chunks(path, file, _MAX_RATIO, _ANY_RATIO_BYTES)
        return MergedFile((_read_json if form == "json" else _read_xml)(path, chunks))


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
        return f"is a web page, not a map: {_quoted(words[max(words.find('Error'), 0) :])}"
    if form:
        return f"is XML, but not OpenStreetMap's: its root is <{form}>"
    if head.startswith("PK\x03\x04"):
        return "is a zip archive: unpack it"
    if not "".join(head.split()).isprintable():
        return "is damaged, or not in OpenStreetMap's XML, JSON or PBF format"
    return f"is damaged, or not a map: it begins {_quoted(head)}"


def _read_json(path: Path, chunks: Iterable[bytes]) -> Iterator[Element]:
    data = bytearray()
    for chunk in chunks:
        data += chunk
        if len(data) > MAX_JSON_BYTES:
            raise CitynavError(
                f"{path} is larger than the {MAX_JSON_BYTES / 1e6:g} MB allowed of JSON:"
                " ask for XML"
            )
    reply = json.loads(data)
    _check_remark(path, reply.get("remark", ""))
    if "features" in reply:
        raise CitynavError(
            f"{path} is GeoJSON, which does not say where ways meet: export the raw OSM data"
        )
    for element in reply["elements"]:
        if "error" in element:
            _check_remark(path, f"error: {element['error']}")
        for key, value in element.get("tags", {}).items():
            if not isinstance(value, str) or _HALF_A_CHARACTER.search(value):
                raise ValueError(f"the value of a tag {_quoted(key)} is no text")
        yield element


def _read_xml(path: Path, chunks: Iterable[bytes]) -> Iterator[Element]:
    builder, read_bytes = _Builder(path), 0
    for chunk in chunks:
        builder.parser.Parse(chunk)
        read_bytes += len(chunk)
        if read_bytes > builder.parser.CurrentByteIndex + _MAX_TAG_BYTES:
            raise ValueError(f"it has a tag of more than {_MAX_TAG_BYTES / 1e6:g} MB")
        yield from builder.take()
    builder.parser.Parse(b"", True)
    yield from builder.take()


def _quoted(text: str) -> str:
    """A server's own words, short and on one line."""
    plain = "".join(letter if letter.isprintable() else " " for letter in text)
    return f'"{textwrap.shorten(plain, 200, placeholder=" ...")}"'


def _check_remark(path: Path, remark: str) -> None:
    """A server that fails midway still ends its reply properly, and says so only here."""
    if "error" in remark.partition(":")[0].lower():
        raise CitynavError(
            f"{path} is incomplete, as its server says in it: {_quoted(remark)};"
            " download it again, with a longer timeout or a smaller area"
        )


class _Builder:
    def __init__(self, path: Path) -> None:
        self.parser = expat.ParserCreate()
        self.parser.StartElementHandler = self._start
        self.parser.EndElementHandler = self._end
        self.parser.EntityDeclHandler = partial(self._refuse_declared, "entities")
        self.parser.AttlistDeclHandler = partial(self._refuse_declared, "attributes")
        self._path, self._depth = path, 0
        self._done: list[Element] = []
        self._element: Element = {}
        self._line: Element = {}  # the way or member that an <nd> belongs to
        self._words: list[str] = []

    def take(self) -> list[Element]:
        done, self._done = self._done, []
        return done

    def _start(self, name: str, given: dict[str, Any]) -> None:
        self._depth += 1
        if self._depth > _MAX_DEPTH:
            raise ValueError(f"its elements nest more than {_MAX_DEPTH} deep")
        if name == "nd":
            self._line.setdefault("nodes", []).append(given.get("ref"))
            self._line.setdefault("geometry", []).append(given if "lat" in given else None)
        elif name == "tag":
            self._element.setdefault("tags", {})[given.get("k", "")] = given.get("v", "")
        elif name in ("node", "way", "relation"):
            given["type"] = name
            given["visible"] = given.get("visible") != "false" and given.get("action") != "delete"
            self._element = self._line = given
        elif name == "member":
            self._element.setdefault("members", []).append(given)
            self._line = given
        elif name in ("remark", "error"):
            self._words = ["error: "] if name == "error" else []
            self.parser.CharacterDataHandler = self._words.append
        elif name == "action":
            raise CitynavError(
                f"{self._path} lists edits, not a map: ask Overpass without `diff` or `adiff`"
            )

    def _end(self, name: str) -> None:
        self._depth -= 1
        if name in ("node", "way", "relation"):
            self._done.append(self._element)
            self._element, self._line = {}, {}
        elif name in ("remark", "error"):
            self.parser.CharacterDataHandler = None
            _check_remark(self._path, "".join(self._words))

    def _refuse_declared(self, what: str, *_: object) -> None:
        raise CitynavError(f"{self._path} declares XML {what}, which no map does")


def _open_pbf(path: Path) -> OsmFile:
    _check_blocks(path)
    # Absolute, since osmium would download a name such as http:city.pbf.
    file = osmium.io.File(str(path.absolute()), "pbf")
    with osmium.io.Reader(file, osmium.osm.NOTHING) as reader:
        header = reader.header()
    if header.has_multiple_object_versions:
        return MergedFile(map(_element, osmium.FileProcessor(file)))
    features = {header.get(f"pbf_optional_feature_{index}") for index in range(8)}
    return _StreamedFile(file, has_places_on_ways="LocationsOnWays" in features)


class _StreamedFile:
    def __init__(self, file: osmium.io.File, has_places_on_ways: bool) -> None:
        self._file, self._locations = file, None
        if not has_places_on_ways:
            self._locations = osmium.NodeLocationsForWays(osmium.index.create_map("flex_mem"))
            self._locations.ignore_errors()
            with osmium.io.Reader(file, osmium.osm.NODE) as reader:
                osmium.apply(reader, self._locations)

    def ways(self) -> Iterator[Way]:
        found: Any = osmium.FileProcessor(self._file, osmium.osm.WAY)
        if self._locations:
            found = found.with_filter(self._locations)
        return (way for way in found if way.visible)

    def relations(self, *keys: str) -> Iterator[Relation]:
        found: Any = osmium.FileProcessor(self._file, osmium.osm.RELATION)
        for each in found.with_filter(osmium.filter.KeyFilter(*keys)):
            if each.visible:
                way_ids = [member.ref for member in each.members if member.type == "w"]
                yield Relation(each.id, dict(each.tags), way_ids)

    def node_ids(self, way: Any) -> list[int]:
        return [node.ref for node in way.nodes]

    def nodes(self, way: Any) -> list[tuple[int, Place | None]]:
        return [(node.ref, self._place(node)) for node in way.nodes]

    def _place(self, node: Any) -> Place | None:
        if node.location.valid():
            return node.lat, node.lon
        return self._drawn.get(node.ref) if node.ref < 0 else None

    @cached_property
    def _drawn(self) -> dict[int, Place]:
        """Nodes added in an editor: their ids are negative, which osmium's index does not hold."""
        nodes: Any = osmium.FileProcessor(self._file, osmium.osm.NODE)
        return {n.id: (n.lat, n.lon) for n in nodes if n.id < 0 and n.location.valid()}


def _element(each: Any) -> Element:
    element = {"type": _KINDS[each.type_str()], "id": each.id, "tags": dict(each.tags)}
    element |= {"version": each.version, "visible": each.visible}
    if each.is_way():
        element["nodes"] = [node.ref for node in each.nodes]
    elif each.is_relation():
        element["members"] = [{"type": _KINDS[m.type], "ref": m.ref} for m in each.members]
    elif each.location.valid():
        element |= {"lat": each.lat, "lon": each.lon}
    return element


def _check_blocks(path: Path) -> None:
    places = list(_blob_places(path))
    left_bytes = max(_MAX_RATIO * path.stat().st_size, _ANY_RATIO_PBF_BYTES)
    with path.open("rb") as file:
        for start, size in places[1:]:  # the first is the file's header
            file.seek(start)
            for block in _blocks(file.read(size)):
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


def _blocks(data: bytes) -> Iterator[bytes]:
    blob = Blob.FromString(data)
    yield from blob.raw
    for packed in blob.zlib_data:
        yield zlib.decompressobj().decompress(packed, _MAX_BLOCK_BYTES)
    for packed in blob.lz4_data:
        yield lz4.block.decompress(packed, _MAX_BLOCK_BYTES)
