"""StreetLearn's instruction files: a row for each waypoint, and a route's last for its goal."""

from collections.abc import Iterable, Iterator
from itertools import groupby, pairwise
from pathlib import Path
from typing import NamedTuple

from citynav.city.sources.tables import LATITUDE, LONGITUDE, Column, read_table
from citynav.city.store import City
from citynav.envs.streetlearn.instructions.route import Route, Waypoint, plain_text
from citynav.errors import CitynavError
from citynav.files import replace_file, spreadsheet_text

_COLUMNS = (
    Column(("route", "routeindex", "trajectory", "trajectoryindex", "trajectoryid"), 1e15),
    Column(("waypoint", "waypointindex", "step"), 1e15),
    LATITUDE,
    LONGITUDE,
    Column(("heading", "headingdeg", "yaw"), 360),
    Column(("length", "lengthm", "distance"), 1e9),
    Column(("pano", "panoid", "id", "node")),
    Column(("instruction", "instructions", "text"), prose=True),
)


class _Row(NamedTuple):
    line: int
    route: int
    place: int  # along the route
    waypoint: Waypoint


def read_routes(path: Path, city: City) -> list[Route]:
    by_route = groupby(_rows(path, city), lambda row: row.route)
    return [_route(path, city, list(rows)) for _, rows in by_route]


def write_routes(path: Path, city: City, routes: Iterable[Route]) -> None:
    """With no header and no quoting, as StreetLearn reads neither."""
    graph = city.graph
    lines = (
        f"{number}\t{index}\t{graph.lat_deg[node]:.7f}\t{graph.lng_deg[node]:.7f}"
        f"\t{heading_deg:.1f}\t{length_m:.1f}\t{spreadsheet_text(graph.ids[node])}\t{text}\n"
        for number, route in enumerate(routes)
        for index, (node, heading_deg, length_m, text) in enumerate(route)
    )
    replace_file(path, "".join(lines).encode())


def _rows(path: Path, city: City) -> Iterator[_Row]:
    ids = city.graph.ids.tolist()
    nodes = {name: node for node, each in enumerate(ids) for name in (spreadsheet_text(each), each)}
    for line, (route, index, _, _, heading_deg, length_m, pano, text) in read_table(path, _COLUMNS):
        where = f"{path}, line {line}"
        if route % 1 or index % 1:
            raise CitynavError(f"{where}: route {route:g} and waypoint {index:g} must be whole")
        if length_m < 0:
            raise CitynavError(f"{where}: length is {length_m:g}, which is below zero")
        if pano not in nodes:
            raise CitynavError(
                f"{where}: {city.path} has no pano {pano!r}; the routes are of another city,"
                " or leave this region"
            )
        waypoint = Waypoint(nodes[pano], heading_deg % 360, length_m, plain_text(text))
        yield _Row(line, int(route), int(index), waypoint)


def _route(path: Path, city: City, rows: list[_Row]) -> Route:
    if len(rows) < 2:
        raise CitynavError(
            f"{path}, line {rows[0].line}: route {rows[0].route} has one row, and needs a start"
            " and a goal on rows that follow each other"
        )
    for before, row in pairwise(rows):
        where = f"{path}, line {row.line}"
        if row.place <= before.place:
            raise CitynavError(
                f"{where}: waypoint {row.place} of route {row.route} follows waypoint"
                f" {before.place}; list each once, in order"
            )
        if city.graph.piece[row.waypoint.node] != city.graph.piece[before.waypoint.node]:
            raise CitynavError(f"{where}: no street of {city.path} leads here from the row above")
    return tuple(row.waypoint for row in rows)
