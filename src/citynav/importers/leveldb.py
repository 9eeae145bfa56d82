"""StreetLearn's LevelDB: the graph under one key, and a panorama under each node's id."""

import io
import shutil
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf import descriptor_pb2, message_factory

from citynav.city.cameras.pictures import PictureError, decode_band
from citynav.city.geodesy import on_earth
from citynav.city.graph import StreetGraph, street_names, undirected_edges
from citynav.city.view_sizes import Band, Picture
from citynav.errors import CitynavError
from citynav.files import reading
from citynav.importers.source import MAX_UNCUT_NODES, Skipped, Source
from citynav.progress import progress_bar

_GRAPH_KEY = "panos_connectivity"
_WITH_LENGTH, _FIXED_BYTES = 2, {1: 8, 5: 4}  # protobuf's wire types
_MESSAGES = {
    "LatLng": {1: "double lat", 2: "double lng"},
    "Pano": {
        1: "string id",
        3: "bytes street_name",  # a string, read as bytes so that a bad one costs no import
        9: "LatLng coords",
        10: "double alt",
        13: "double heading_deg",
        16: "bytes compressed_image",
    },
    "PanoConnection": {1: "string id", 3: "repeated string neighbor"},
    "StreetLearnGraph": {3: "repeated PanoConnection connection", 5: "repeated Pano pano"},
}


def protobuf_classes(package: str, messages: dict[str, dict[int, str]]) -> list[Any]:
    """A class for each message, from its fields' numbers and declarations."""
    file = descriptor_pb2.FileDescriptorProto(name=f"{package}.proto", package=package)
    for message_name, fields in messages.items():
        message = file.message_type.add(name=message_name)
        for number, text in fields.items():
            *repeated, kind, name = text.split()
            field = message.field.add(name=name, number=number)
            field.label = field.LABEL_REPEATED if repeated else field.LABEL_OPTIONAL
            if kind in messages:
                field.type, field.type_name = field.TYPE_MESSAGE, f".{package}.{kind}"
            else:
                field.type = field.Type.Value(f"TYPE_{kind.upper()}")
    classes = message_factory.GetMessages([file])
    return [classes[f"{package}.{name}"] for name in messages]


_, Pano, _, StreetLearnGraph = protobuf_classes("citynav", _MESSAGES)


@contextmanager
def open_leveldb(folder: Path) -> Iterator[Source]:
    with tempfile.TemporaryDirectory(prefix="citynav-") as scratch:
        with reading(folder):
            database = _open_stand_in(folder, Path(scratch))

        def fetch(key: str) -> bytes | None:
            with reading(folder):
                return database.get(key.encode(), verify_checksums=True, fill_cache=False)

        def pictures(ids: Sequence[str]) -> Iterator[Picture]:
            return (partial(_band, folder, node_id, fetch(node_id)) for node_id in ids)

        with closing(database):
            with reading(folder):
                graph = _graph(folder, fetch, skipped := Skipped())
            yield Source(graph, pictures, skipped)


def _open_stand_in(folder: Path, scratch: Path) -> Any:
    """Opening a LevelDB writes to its folder, so this opens `scratch`, with links to the tables."""
    try:
        import plyvel
    except ImportError as error:
        raise CitynavError(
            f"{folder} is a LevelDB: reading it takes pip install 'citynav[streetlearn]'"
        ) from error
    tables = [file for file in folder.iterdir() if file.suffix in (".ldb", ".sst")]
    for file in [folder / "CURRENT", *folder.glob("MANIFEST-*"), *folder.glob("*.log")]:
        shutil.copyfile(file, scratch / file.name)
    # Recovery may reuse the name of a table that a crash left over, and would write through a
    # link. So it first meets empty files, and removes those that it has no use for.
    for table in tables:
        (scratch / table.name).touch()
    plyvel.DB(str(scratch)).close()
    for table in tables:
        if (link := scratch / table.name).exists() and not link.stat().st_size:
            link.unlink()
            link.symlink_to(table.resolve())
    return plyvel.DB(str(scratch))


def _graph(folder: Path, fetch: Callable[[str], bytes | None], skipped: Skipped) -> StreetGraph:
    if (data := fetch(_GRAPH_KEY)) is None:
        raise CitynavError(
            f"{folder} is cut short, or not StreetLearn's: it has no key {_GRAPH_KEY}"
        )
    if repeats_a_field(data, MAX_UNCUT_NODES):
        raise CitynavError(f"{folder} has more than the {MAX_UNCUT_NODES:,} nodes allowed")
    listed = StreetLearnGraph.FromString(data)
    known = {pano.id: index for index, pano in enumerate(listed.pano)}
    nodes, names = {}, []
    for node_id in progress_bar(sorted(known), "reading", unit=" pictures"):
        if (data := fetch(node_id)) is None:
            raise CitynavError(
                f"{folder} seems cut short: it lacks panorama {node_id!r} of its graph"
            )
        record, pano = Pano.FromString(data), listed.pano[known[node_id]]
        if not record.compressed_image:
            skipped["nodes with no picture"].append(node_id)
        elif not (pano.HasField("coords") and on_earth(pano.coords.lat, pano.coords.lng)):
            skipped["bad coordinates"].append(node_id)
        elif not np.isfinite(record.heading_deg):
            skipped["no heading"].append(node_id)
        else:
            # As upstream: the position is the graph's, and the heading the picture's own.
            nodes[node_id] = (pano.coords.lat, pano.coords.lng, record.heading_deg % 360, pano.alt)
            names.append((record.street_name or pano.street_name).decode(errors="replace"))
    if not nodes:
        raise CitynavError("; ".join([f"{folder} holds no usable panorama", *skipped.lines()]))
    links = [(each.id, to) for each in listed.connection for to in each.neighbor]
    if unknown := {node_id for link in links for node_id in link} - known.keys():
        raise CitynavError(
            f"{folder}: a link names node {min(unknown)!r}, which is not in the graph"
        )
    row = {node_id: index for index, node_id in enumerate(nodes)}
    edges = undirected_edges((row[a], row[b]) for a, b in links if a in row and b in row)
    lat_deg, lng_deg, heading_deg, altitude_m = np.array(list(nodes.values())).T.copy()
    graph = StreetGraph(np.array(list(nodes)), lat_deg, lng_deg, heading_deg, edges, altitude_m)
    # A junction bears the name of only one of its streets, so a link takes its other end's.
    ends = (min(link, key=lambda node: graph.degree[node]) for link in edges.tolist())
    return replace(graph, street_name=street_names(names[end] for end in ends))


def repeats_a_field(message: bytes, most: int) -> bool:
    """Whether a field occurs over `most` times. Parsing would first make an object of each."""
    counts, at = Counter[int](), 0
    while at < len(message):
        key, at = _varint(message, at)
        counts[key] += 1
        if counts[key] > most:
            return True
        if key & 7 in _FIXED_BYTES:
            at += _FIXED_BYTES[key & 7]
        else:
            value, at = _varint(message, at)
            at += value if key & 7 == _WITH_LENGTH else 0
    return False


def _varint(message: bytes, at: int) -> tuple[int, int]:
    """The number that starts at byte `at`, and where it ends."""
    value = shift = 0
    for byte in message[at : at + 10]:
        value |= (byte & 127) << shift
        at, shift = at + 1, shift + 7
        if byte < 128:
            return value, at
    raise ValueError("a protocol buffer has a number that does not end")


def _band(folder: Path, node_id: str, record: bytes | None, band: Band) -> np.ndarray:
    try:
        return decode_band(io.BytesIO(Pano.FromString(record).compressed_image), band=band)
    except PictureError as error:
        raise CitynavError(
            f"{folder}: the picture of node {node_id} cannot be used ({error})"
        ) from error
