"""Street graphs in tables of nodes and links, with or without a JPEG for each node.

Touchdown and StreetLearn's 2019 release have `nodes.txt` and `links.txt`; its later releases have
`*_metadata_nodes.tsv` and `*_metadata_links.tsv`.
"""

import logging
import re
from collections.abc import Container, Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from citynav.city.build import check_node_count
from citynav.city.cameras.pictures import PictureError, decode_band
from citynav.city.graph import StreetGraph, undirected_edges
from citynav.city.tables import LATITUDE, LONGITUDE, Column, read_table
from citynav.city.view_sizes import Band, Picture
from citynav.errors import CitynavError, shortened
from citynav.importers.source import Skipped, Source

MAX_ID_CHARACTERS = 255  # in an array, every id takes as much room as the longest
_NODES_NAME = re.compile(r"nodes\.txt|[^.].*_metadata_nodes\.tsv", re.IGNORECASE)
_PICTURES_NAME = re.compile(r"jpegs_(.+)_\d{4}", re.IGNORECASE)
_HEADING = Column(("heading", "heading_deg", "yaw", "yaw_deg", "pano_yaw_angle", "bearing"), 720)
_NODE_COLUMNS = (Column(("id", "pano_id", "node", "node_id")), _HEADING, LATITUDE, LONGITUDE)
_FROM = Column(("from", "from_id", "source", "src", "start", "start_pano_id"))
_TO = Column(("to", "to_id", "target", "dst", "end", "end_pano_id"))


def find_tables(path: Path) -> list[Path]:
    """The tables of nodes that `path` may mean: itself, or those in, beside or just under it."""
    if not path.is_dir():
        return [path] if _NODES_NAME.fullmatch(path.name) else []
    beside: list[Path] = []
    for alias in (path.resolve(), path.absolute()):
        if release := _PICTURES_NAME.fullmatch(alias.name):
            table = _find(alias.parent, f"{release[1]}_metadata_nodes.tsv")
            beside = [table] if table.exists() else beside
    for candidates in (path.iterdir(), beside, path.glob("jpegs_*/*")):
        if tables := [c for c in candidates if _NODES_NAME.fullmatch(c.name) and c.exists()]:
            return sorted(tables)
    return []


def read_graph(path: Path) -> StreetGraph:
    """Every node of the tables. A link counts both ways, and its heading is not used."""
    table = _nodes_table(path)
    return _graph(table, _nodes(table))


def read_tables(path: Path, is_whole: bool = False) -> Source:
    """Reads the graph. If any nodes have pictures, only those are kept.

    If it `is_whole`, as no region will be cut, too many nodes are refused before a link is read.
    """
    nodes = _nodes(table := _nodes_table(path))
    files = _picture_files(path, table, nodes)
    if is_whole:
        check_node_count(len(files or nodes))
    graph, skipped = _graph(table, nodes), Skipped()
    if not files:
        return Source(graph)
    if unpictured := [node_id for node_id in nodes if node_id not in files]:
        skipped["nodes with no picture"] = unpictured

    def pictures(ids: Sequence[str]) -> Iterator[Picture]:
        return (partial(_band, files[node_id]) for node_id in ids)

    pictured = (row for row, node_id in enumerate(graph.ids) if node_id in files)
    return Source(graph.subgraph(pictured), pictures, skipped)


def _nodes(path: Path) -> dict[str, tuple[float, float, float]]:
    """Heading, latitude and longitude, by id."""
    nodes: dict[str, tuple[float, float, float]] = {}
    for line, (node_id, heading_deg, lat_deg, lng_deg) in read_table(path, _NODE_COLUMNS):
        if len(node_id) > MAX_ID_CHARACTERS:
            raise CitynavError(
                f"{path}, line {line}: the id has more than the {MAX_ID_CHARACTERS} characters"
                " allowed"
            )
        pose = heading_deg, lat_deg, lng_deg
        if nodes.setdefault(node_id, pose) != pose:
            raise CitynavError(f"{path}, line {line}: node {node_id} is listed twice")
    return nodes


def _graph(nodes_path: Path, nodes: dict[str, tuple[float, float, float]]) -> StreetGraph:
    name, row = nodes_path.name, {node_id: row for row, node_id in enumerate(nodes)}
    links_path = _find(nodes_path.parent, name[: -len("nodes.txt")] + "links" + nodes_path.suffix)
    edges = undirected_edges(_links(links_path, name, row))
    heading_deg, lat_deg, lng_deg = np.array(list(nodes.values())).T.copy()
    return StreetGraph(np.array(list(nodes)), lat_deg, lng_deg, heading_deg % 360, edges)


def _nodes_table(path: Path) -> Path:
    tables = find_tables(path)
    if len(tables) > 1:
        raise CitynavError(
            f"{path} holds several cities: give one of {', '.join(map(str, tables))}"
        )
    if not tables and not path.is_dir():
        cause = "not a folder" if path.exists() else "no such folder"
        raise CitynavError(f"{path}: {cause}; give the one that holds nodes.txt and links.txt")
    return tables[0] if tables else path / "nodes.txt"


def _links(path: Path, nodes_name: str, row: dict[str, int]) -> Iterator[tuple[int, int]]:
    is_tsv = path.suffix.lower() == ".tsv"
    rows = read_table(path, (_FROM, _TO) if is_tsv else (_FROM, _HEADING, _TO))
    titles, started = [], False
    for line, cells in rows:
        start, end = cells[0], cells[-1]
        if start in row and end in row:
            started = True
            yield row[start], row[end]
        elif is_tsv and not started and start not in row and end not in row:
            titles.append(line)  # or a header, whose names are not published
        else:
            unknown = shortened(end if start in row else start)
            raise CitynavError(f"{path}, line {line}: node {unknown} is not in {nodes_name}")
    if len(titles) > 1:
        cause = f"{path}, lines {titles[0]} to {titles[-1]} name no node of {nodes_name}"
        if not started:
            raise CitynavError(cause)
        logging.getLogger(__name__).warning("%s: skipped as titles", cause)


def _picture_files(path: Path, table: Path, ids: Container[str]) -> dict[str, Path]:
    """The nodes' pictures, from whichever folder at or beside the table has the most of them."""
    own, releases, name = [], [], table.name.lower()
    for folder in (path, table.parent, *sorted(table.parent.iterdir())):
        if not (release := _PICTURES_NAME.fullmatch(folder.name)):
            own.append(folder)
        elif folder.is_dir() and name.startswith(("nodes.txt", f"{release[1].lower()}_metadata")):
            own += [folder, folder / folder.name]  # the second is as unzipping leaves it
            releases.append(folder)
    found = (
        {
            file.stem: file
            for file in folder.glob("*")
            if file.suffix.lower() in (".jpg", ".jpeg", ".png") and file.stem in ids
        }
        for folder in dict.fromkeys(own)
    )
    files = max(found, key=len, default={})
    if releases and not files:
        raise CitynavError(f"{releases[0]} holds no picture named after a node of {table.name}")
    return files


def _band(path: Path, band: Band) -> np.ndarray:
    try:
        return decode_band(path, band=band)
    except PictureError as error:
        raise CitynavError(f"{path} cannot be used ({error})") from error


def _find(folder: Path, name: str) -> Path:
    """The file of that name, or failing that one that differs from it only in letter case."""
    paths = sorted(folder.iterdir(), reverse=True)
    return next((path for path in paths if path.name.lower() == name.lower()), folder / name)
