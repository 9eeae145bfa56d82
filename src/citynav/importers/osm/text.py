"""OpenStreetMap's XML and JSON, as elements in the layout of Overpass's JSON.

Osmium reads no JSON, refuses Overpass's `<center>` and members with geometry, and passes over its
remarks and JOSM's deletions.
"""

import json
import re
import textwrap
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any
from xml.parsers import expat

from citynav.errors import CitynavError
from citynav.importers.osm.merged import Element

MAX_JSON_BYTES = 250_000_000  # it is parsed whole
_MAX_TAG_BYTES = 1_000_000  # expat parses an unfinished one again with each chunk
_MAX_DEPTH = 32
_HALF_A_CHARACTER = re.compile("[\ud800-\udfff]")


def read_json(path: Path, chunks: Iterable[bytes]) -> Iterator[Element]:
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
                raise ValueError(f"the value of a tag {quoted(key)} is no text")
        yield element


def read_xml(path: Path, chunks: Iterable[bytes]) -> Iterator[Element]:
    builder, read_bytes = _Builder(path), 0
    for chunk in chunks:
        builder.parser.Parse(chunk)
        if (
            read_bytes := read_bytes + len(chunk)
        ) > builder.parser.CurrentByteIndex + _MAX_TAG_BYTES:
            raise ValueError(f"it has a tag of more than {_MAX_TAG_BYTES / 1e6:g} MB")
        yield from builder.take()
    builder.parser.Parse(b"", True)
    yield from builder.take()


def quoted(text: str) -> str:
    """A server's own words, short and on one line."""
    plain = "".join(letter if letter.isprintable() else " " for letter in text)
    return f'"{textwrap.shorten(plain, 200, placeholder=" ...")}"'


def _check_remark(path: Path, remark: str) -> None:
    """A server that fails midway still ends its reply properly, and says so only here."""
    if "error" in remark.partition(":")[0].lower():
        raise CitynavError(
            f"{path} is incomplete, as its server says in it: {quoted(remark)};"
            " download it again, with a longer timeout or a smaller area"
        )


class _Builder:
    def __init__(self, path: Path) -> None:
        self.parser = expat.ParserCreate()
        self.parser.StartElementHandler = self._start
        self.parser.EndElementHandler = self._end
        self.parser.EntityDeclHandler = self._refuse_entity
        self.parser.AttlistDeclHandler = self._refuse_defaults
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

    def _refuse_entity(self, *_: object) -> None:
        raise CitynavError(f"{self._path} declares XML entities, which no map does")

    def _refuse_defaults(self, *_: object) -> None:
        raise CitynavError(f"{self._path} declares XML attributes, which no map does")
