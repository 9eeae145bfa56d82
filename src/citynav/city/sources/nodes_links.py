"""Street graphs stored as `nodes.txt` and `links.txt`, as Touchdown and StreetLearn have them."""

from pathlib import Path

import numpy as np

from citynav.city.graph import StreetGraph, undirected_edges
from citynav.city.sources.tables import LATITUDE, LONGITUDE, Column, read_table
from citynav.errors import CitynavError

_HEADING = Column(("heading", "headingdeg", "yaw", "panoyawangle", "bearing"), 720)
_NODE_COLUMNS = (
    Column(("id", "panoid", "node", "nodeid")),
    _HEADING,
    LATITUDE,
    LONGITUDE,
)
_LINK_COLUMNS = (
    Column(("from", "fromid", "source", "start", "startpanoid")),
    _HEADING,
    Column(("to", "toid", "target", "end", "endpanoid")),
)


def read_graph(folder: Path) -> StreetGraph:
    """Every node of the folder's tables. A link counts both ways, and its heading is not used."""
    if not folder.is_dir():
        cause = "not a folder" if folder.exists() else "no such folder"
        raise CitynavError(f"{folder}: {cause}; give the one that holds nodes.txt and links.txt")
    nodes_path, links_path = _find(folder, "nodes.txt"), _find(folder, "links.txt")
    nodes: dict[str, list[float]] = {}
    for line, (node_id, *values) in read_table(nodes_path, _NODE_COLUMNS):
        if nodes.setdefault(node_id, values) != values:
            raise CitynavError(f"{nodes_path}, line {line}: node {node_id} is listed twice")
    row = {node_id: index for index, node_id in enumerate(nodes)}
    links = []
    for line, (start, _, end) in read_table(links_path, _LINK_COLUMNS):
        for node_id in (start, end):
            if node_id not in row:
                raise CitynavError(
                    f"{links_path}, line {line}: node {node_id} is not in {nodes_path.name}"
                )
        links.append((row[start], row[end]))
    heading_deg, lat_deg, lng_deg = np.array(list(nodes.values())).T.copy()
    ids = np.array(list(nodes))
    return StreetGraph(ids, lat_deg, lng_deg, heading_deg % 360, undirected_edges(links))


def _find(folder: Path, name: str) -> Path:
    """The file of that name, or failing that one that differs from it only in letter case."""
    others = (path for path in sorted(folder.iterdir(), reverse=True) if path.name.lower() == name)
    return next(others, folder / name)
