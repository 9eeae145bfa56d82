"""Reading OpenStreetMap's PBF, XML and JSON, which are told apart by their first bytes.

Osmium streams PBF. It reads no JSON, refuses Overpass's `<center>` and members with geometry, and
passes over its remarks and JOSM's deletions, so text is parsed here.
"""

import bz2
import gzip
import html
import json
import lzma
import math
import re
import textwrap
import zlib
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from decimal import ROUND_HALF_UP, Decimal
from functools import cached_property, partial
from itertools import islice, zip_longest
from pathlib import Path
from typing import IO, Any
from xml.parsers import expat

import lz4.block
import numpy as np
import osmium

from citynav.errors import CitynavError
from citynav.files import reading
from citynav.importers.leveldb import protobuf_classes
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
_MAX_HEADER_BYTES, _MAX_BLOCK_BYTES = 64 * 1024, 32 * 1024**2  # of the format
_PER_DEG = 10**7  # OpenStreetMap's precision
_ON_A_WAY = -1  # as a version, so that the node's own position wins
_UNKNOWN = -(2**63)  # as an id, of a node with neither id nor position
_MESSAGES = {
    "BlobHeader": {3: "uint32 datasize"},
    "Blob": {1: "repeated bytes raw", 3: "repeated bytes zlib", 6: "repeated bytes lz4"},
    "StringTable": {1: "repeated bytes strings"},
    "PrimitiveBlock": {1: "StringTable table"},
}
_BlobHeader, _Blob, _, _PrimitiveBlock = protobuf_classes("osm", _MESSAGES)

Place = tuple[float, float]  # latitude and longitude
Element = dict[str, Any]
"""A node, way or relation with the keys of Overpass's JSON. Numbers may be text."""


def is_osm(path: Path) -> bool:
    """Whether a file is meant as a map. An error page that was saved in its place counts."""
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


def open_osm(path: Path) -> "OsmFile":
    if (form := checked_format(path)) != "pbf":
        with _unpacked(path) as stream:
            chunks = unpacked_chunks(path, stream, _MAX_RATIO, _ANY_RATIO_BYTES)
            return _MergedFile((_read_json if form == "json" else _read_xml)(path, chunks))
    _check_blocks(path)
    # Absolute, since osmium would download a name such as http:city.pbf.
    file = osmium.io.File(str(path.absolute()), "pbf")
    with osmium.io.Reader(file, osmium.osm.NOTHING) as reader:
        header = reader.header()
    if header.has_multiple_object_versions:
        return _MergedFile(map(_element, osmium.FileProcessor(file)))
    features = {header.get(f"pbf_optional_feature_{index}") for index in range(8)}
    return _StreamedFile(file, has_places_on_ways="LocationsOnWays" in features)


def _packer(path: Path) -> Any:
    with path.open("rb") as file:
        start = file.read(8)
    return next((packer for magic, packer in _PACKERS.items() if start.startswith(magic)), None)


def _unpacked(path: Path) -> IO[bytes]:
    return packer.open(path) if (packer := _packer(path)) else path.open("rb")


def _head(path: Path) -> str:
    """A file's first text, without zero bytes, so that UTF-16 looks like any other."""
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
    parser, read_bytes = expat.ParserCreate(), 0
    done: list[Element] = []
    parents: list[Element] = [{}]

    def start(name: str, given: Element) -> None:
        if len(parents) > _MAX_DEPTH:
            raise ValueError(f"its elements nest more than {_MAX_DEPTH} deep")
        parent = parents[-1]
        parents.append(given)
        if name == "nd":
            parent.setdefault("nodes", []).append(given.get("ref"))
            parent.setdefault("geometry", []).append(given if "lat" in given else None)
        elif name == "tag":
            parent.setdefault("tags", {})[given.get("k", "")] = given.get("v", "")
        elif name == "member":
            parent.setdefault("members", []).append(given)
        elif name in ("remark", "error"):
            given["words"] = ["error: "] if name == "error" else []
            parser.CharacterDataHandler = given["words"].append
        elif name == "action":
            raise CitynavError(
                f"{path} lists edits, not a map: ask Overpass without `diff` or `adiff`"
            )

    def end(name: str) -> None:
        given = parents.pop()
        if name in ("node", "way", "relation"):
            visible = given.get("visible") != "false" and given.get("action") != "delete"
            given["type"], given["visible"] = name, visible
            done.append(given)
        elif name in ("remark", "error"):
            parser.CharacterDataHandler = None
            _check_remark(path, "".join(given["words"]))

    def refuse(what: str, *_: object) -> None:
        raise CitynavError(f"{path} declares XML {what}, which no map does")

    parser.StartElementHandler, parser.EndElementHandler = start, end
    parser.EntityDeclHandler = partial(refuse, "entities")
    parser.AttlistDeclHandler = partial(refuse, "attributes")
    for chunk in chunks:
        parser.Parse(chunk)
        if (read_bytes := read_bytes + len(chunk)) > parser.CurrentByteIndex + _MAX_TAG_BYTES:
            raise ValueError(f"it has a tag of more than {_MAX_TAG_BYTES / 1e6:g} MB")
        yield from done
        done.clear()
    parser.Parse(b"", True)
    yield from done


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


@dataclass(slots=True)
class _Object:
    """A way with its nodes' ids, or a relation with its ways'."""

    id: int
    version: int  # 0 where the file gives none
    visible: bool
    tags: dict[str, str]
    refs: Sequence[int]


class _MergedFile:
    """One map from elements that come in any order, more than once, or in several versions."""

    def __init__(self, elements: Iterable[Element]) -> None:
        self._ways: dict[int, _Object] = {}
        self._relations: dict[int, _Object] = {}
        self._member_nodes: dict[int, Sequence[int]] = {}
        # Arrays, as a dict would take five times the memory.
        self._keys, self._degrees = array("q"), array("d")
        for element in elements:
            self._add(element)
        self._add_node(_UNKNOWN, 0, None)
        ids, versions = np.frombuffer(self._keys, np.int64).reshape(-1, 2).T
        order = np.lexsort((versions, ids))  # so that an id's last row is the one that counts
        self._ids, self._lat_lng = ids[order], np.frombuffer(self._degrees).reshape(-1, 2)[order]
        del self._keys, self._degrees
        for way_id, refs in self._member_nodes.items():
            way = self._ways.setdefault(way_id, _Object(way_id, 0, True, {}, refs))
            way.refs = way.refs if any(self._places(way.refs)) else refs

    def ways(self) -> Iterator[_Object]:
        return (way for way in self._ways.values() if way.visible)

    def relations(self, *keys: str) -> Iterator[_Object]:
        for each in self._relations.values():
            if each.visible and any(key in each.tags for key in keys):
                yield each

    def node_ids(self, way: _Object) -> Sequence[int]:
        return way.refs

    def nodes(self, way: _Object) -> list[tuple[int, Place | None]]:
        return list(zip(way.refs, self._places(way.refs), strict=True))

    def _places(self, refs: Sequence[int]) -> list[Place | None]:
        rows = np.searchsorted(self._ids, refs, side="right") - 1
        known = (self._ids[rows] == refs).tolist()
        return [
            (lat, lng) if found and abs(lat) <= 90 and abs(lng) <= 180 else None
            for found, (lat, lng) in zip(known, self._lat_lng[rows].tolist(), strict=True)
        ]

    def _add(self, element: Element) -> None:
        kind, version = element.get("type"), int(element.get("version", 0))
        visible = element.get("visible", True)
        if kind == "node":
            if (place := _place(element)) or not visible:
                self._add_node(int(element["id"]), version, place if visible else None)
        elif kind in ("way", "relation"):
            refs = self._line(element) if kind == "way" else self._members(element)
            new = _Object(int(element["id"]), version, visible, element.get("tags", {}), refs)
            _merge(self._ways if kind == "way" else self._relations, new)

    def _add_node(self, node_id: int, version: int, place: Place | None) -> None:
        self._keys.extend((node_id, version))
        self._degrees.extend(place or (math.nan, math.nan))

    def _line(self, way: Element) -> Sequence[int]:
        """Returns a way's node ids, and notes the positions that `out geom` puts on it."""
        refs = array("q")
        for ref, point in zip_longest(way.get("nodes", ()), way.get("geometry", ())):
            place = _place(point) if point else None
            refs.append(_id_of(place) if ref is None else int(ref))
            if place:
                self._add_node(refs[-1], _ON_A_WAY, place)
        return refs

    def _members(self, relation: Element) -> list[int]:
        ways = [member for member in relation.get("members", ()) if member["type"] == "way"]
        for member in ways:
            if any(member.get("geometry", ())):
                self._member_nodes[int(member["ref"])] = self._line(member)
        return [int(member["ref"]) for member in ways]


def _merge(objects: dict[int, _Object], new: _Object) -> None:
    """A later version replaces an earlier. Copies of one add up, as `out skel` has no tags."""
    old = objects.setdefault(new.id, new)
    if old.version and new.version and old.version != new.version:
        objects[new.id] = new if new.version > old.version else old
    else:
        old.version, old.visible = old.version or new.version, old.visible and new.visible
        old.tags, old.refs = new.tags or old.tags, new.refs or old.refs


def _place(point: Element) -> Place | None:
    if point.get("lat") is None or point.get("lon") is None:
        return None
    return _rounded_deg(point["lat"]), _rounded_deg(point["lon"])


def _rounded_deg(given: str | float) -> float:
    """Rounds as osmium does, so that a map gives one city in every format."""
    degrees = float(given)
    if not abs(degrees) <= 180 or round(degrees * _PER_DEG) / _PER_DEG == degrees:
        return degrees + 0.0
    return int((Decimal(str(given)) * _PER_DEG).to_integral_value(ROUND_HALF_UP)) / _PER_DEG


def _id_of(place: Place | None) -> int:
    """An id for a node that has only a position, far below those that an editor gives."""
    if place is None or not (abs(place[0]) <= 90 and abs(place[1]) <= 180):
        return _UNKNOWN
    row, column = round((place[0] + 91) * _PER_DEG), round((place[1] + 180) * _PER_DEG)
    return -(row * 361 * _PER_DEG + column)


class _StreamedFile:
    """A PBF file without history. A way is valid only until the next is taken."""

    def __init__(self, file: osmium.io.File, has_places_on_ways: bool) -> None:
        self._file, self._locations = file, None
        if not has_places_on_ways:
            self._locations = osmium.NodeLocationsForWays(osmium.index.create_map("flex_mem"))
            self._locations.ignore_errors()
            with osmium.io.Reader(file, osmium.osm.NODE) as reader:
                osmium.apply(reader, self._locations)

    def ways(self) -> Iterator[Any]:
        found: Any = osmium.FileProcessor(self._file, osmium.osm.WAY)
        if self._locations:
            found = found.with_filter(self._locations)
        return (way for way in found if way.visible)

    def relations(self, *keys: str) -> Iterator[_Object]:
        found: Any = osmium.FileProcessor(self._file, osmium.osm.RELATION)
        for each in found.with_filter(osmium.filter.KeyFilter(*keys)):
            if each.visible:
                way_ids = [member.ref for member in each.members if member.type == "w"]
                yield _Object(each.id, 0, True, dict(each.tags), way_ids)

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


OsmFile = _MergedFile | _StreamedFile
"""A map as it is today. `nodes` gives a way's ids and places; `node_ids` is much quicker."""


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
    left_bytes = max(_MAX_RATIO * path.stat().st_size, _ANY_RATIO_PBF_BYTES)
    for blob in islice(_blobs(path), 1, None):  # the first is the file's header
        for block in _unpacked_blocks(_Blob.FromString(blob)):
            if (left_bytes := left_bytes - len(block)) < 0:
                raise ValueError(f"it unpacks to more than {_MAX_RATIO} times its size")
            # Osmium ends strings with zeros, and would crash on reading past the last tag.
            if b"\0" in b"".join(_PrimitiveBlock.FromString(block).table.strings):
                raise ValueError("a tag or a name holds a zero byte")


def _blobs(path: Path) -> Iterator[bytes]:
    """Osmium itself takes a file that ends inside a block's length for whole."""

    def read(size: int, most: int) -> bytes:
        if not 0 < size <= most:
            raise ValueError(f"it is not in the PBF format, with a block of {size:,} bytes")
        if len(data := file.read(size)) < size:
            raise CitynavError(f"{path} is cut short: it ends inside a block")
        return data

    with path.open("rb") as file:
        while file.peek():
            header = read(int.from_bytes(read(4, 4), "big"), _MAX_HEADER_BYTES)
            yield read(_BlobHeader.FromString(header).datasize, _MAX_BLOCK_BYTES)


def _unpacked_blocks(blob: Any) -> Iterator[bytes]:
    yield from blob.raw
    yield from (zlib.decompressobj().decompress(each, _MAX_BLOCK_BYTES) for each in blob.zlib)
    yield from (lz4.block.decompress(each, _MAX_BLOCK_BYTES) for each in blob.lz4)
