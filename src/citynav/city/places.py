"""A city's named places, and the landmarks by which goals are described."""

import json
import unicodedata
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
from pydantic import ConfigDict, TypeAdapter, ValidationError

from citynav.city.geodesy import on_earth
from citynav.city.graph import StreetGraph
from citynav.city.tables import LATITUDE, LONGITUDE, read_table
from citynav.errors import CitynavError, shortened
from citynav.files import replace_file, stored_json

FILE, MAX_PLACES, _MAX_NAME = "places.json", 1000, 64
NAMING_TOPIC = "name_place"

# Landmarks are added until every node is this near one.
_SPACING_M = 150.0
_MIN_LANDMARKS = 8
_MAX_PLACED = 644  # as many as the paper has
_MAX_PLACE_LINES = 100_000


class NamedPlace(NamedTuple):
    lat_deg: float
    lng_deg: float
    bearing_deg: float | None = None  # that the robot faced, if it stood there


_PLACES = TypeAdapter(dict[str, NamedPlace], config=ConfigDict(allow_inf_nan=False))


def is_position(text: str) -> bool:
    return "," in text and not text.strip("0123456789+-.,eE ")


def _tidied(name: str) -> str:
    return " ".join(unicodedata.normalize("NFC", name).split())


def checked_name(name: str) -> str:
    """Tidy a place's name. One like a position is refused, since `--goal` would misread it."""
    name = _tidied(name)
    if not (0 < len(name) <= _MAX_NAME and name.isprintable()) or is_position(name):
        raise CitynavError(
            f"{shortened(name, _MAX_NAME)!r} cannot name a place: give 1 to {_MAX_NAME} printable"
            " characters that are not a position"
        )
    return name


def read_places(city: Path) -> dict[str, NamedPlace]:
    if not (city / FILE).exists():
        return {}
    with stored_json(city / FILE) as values:
        try:
            places = _PLACES.validate_python(values)
        except ValidationError as error:
            name = error.errors()[0]["loc"][0]
            raise ValueError(f"{name!r} is not [latitude, longitude, bearing]") from error
        if not all(name.isprintable() and on_earth(*at[:2]) for name, at in places.items()):
            raise ValueError("a name cannot be printed, or its place is not on Earth")
    return {_tidied(name): at for name, at in places.items()}


def add_places(city: Path, new: Mapping[str, NamedPlace]) -> None:
    """Store more named places. A name that is taken, in any letter case, moves."""
    merged = {
        name.casefold(): (name, at) for name, at in [*read_places(city).items(), *new.items()]
    }
    if len(merged) > MAX_PLACES:
        raise CitynavError(f"{city} may have {MAX_PLACES:,} named places, and no more")
    text = json.dumps(dict(merged.values()), indent=1, ensure_ascii=False)
    replace_file(city / FILE, f"{text}\n".encode())


def find_place(city: Path, name: str) -> NamedPlace:
    """Look a place up by its name, in any letter case."""
    places, wanted = read_places(city), checked_name(name).casefold()
    if found := [at for each, at in places.items() if each.casefold() == wanted]:
        return found[0]
    known = f"the names are {shortened(', '.join(places), 200)}" if places else "none has a name"
    raise CitynavError(f"no place is named {name!r}: {known}")


def place_landmarks(graph: StreetGraph) -> np.ndarray:
    """Latitude and longitude `[K, 2]` of nodes spread by farthest-point sampling."""
    nodes: list[int] = []
    for node, gap_m in islice(_farthest_first(graph.xy_m), _MAX_PLACED):
        if len(nodes) >= _MIN_LANDMARKS and gap_m <= _SPACING_M:
            break
        nodes.append(node)
    return np.stack([graph.lat_deg[nodes], graph.lng_deg[nodes]], axis=1)


def spread(xy_m: np.ndarray, count: int) -> np.ndarray:
    """Pick `count` evenly spread points of `[N, 2]`, or all distinct ones if those are fewer."""
    return xy_m[[row for row, _ in islice(_farthest_first(xy_m), count)]]


def read_landmarks(path: Path) -> list[tuple[float, float]]:
    """Read rows of latitude and longitude. Under a header, other columns are allowed."""
    with suppress(RuntimeError, ValueError):  # there is no such user, and so no such file
        path = path.expanduser()
    rows = read_table(path, (LATITUDE, LONGITUDE), _MAX_PLACE_LINES)
    return [(lat_deg, lng_deg) for _, (lat_deg, lng_deg) in rows]


def _farthest_first(xy_m: np.ndarray) -> Iterator[tuple[int, float]]:
    """Yield rows by farthest-point sampling, each with its distance from the earlier ones."""
    row = int(np.linalg.norm(xy_m, axis=1).argmin())
    gap_m = np.full(len(xy_m), np.inf)
    while gap_m[row] > 0:
        yield row, gap_m[row]
        gap_m = np.minimum(gap_m, np.linalg.norm(xy_m - xy_m[row], axis=1))
        row = int(gap_m.argmax())
