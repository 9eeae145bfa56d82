"""Places that have names, which are kept in a city's folder and can be added to at any time."""

import json
import unicodedata
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from pydantic import ConfigDict, TypeAdapter, ValidationError

from citynav.city.geodesy import on_earth
from citynav.errors import CitynavError, shortened
from citynav.files import replace_file, stored_json

FILE, MAX_PLACES, MAX_NAME = "places.json", 1000, 64
NAMING_TOPIC = "name_place"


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
    """With single spaces. Numbers are refused, since `--goal` would read them as a position."""
    name = _tidied(name)
    if not (0 < len(name) <= MAX_NAME and name.isprintable()) or is_position(name):
        raise CitynavError(
            f"{shortened(name, MAX_NAME)!r} cannot name a place: give 1 to {MAX_NAME} printable"
            " characters that are not a position"
        )
    return name


def read_places(city: Path) -> dict[str, NamedPlace]:
    if not (city / FILE).exists():
        return {}
    with stored_json(city / FILE) as told:
        try:
            places = _PLACES.validate_python(told)
        except ValidationError as error:
            name = error.errors()[0]["loc"][0]
            raise ValueError(f"{name!r} is not [latitude, longitude, bearing]") from error
        if not all(name.isprintable() and on_earth(*at[:2]) for name, at in places.items()):
            raise ValueError("a name cannot be printed, or its place is not on Earth")
    return {_tidied(name): at for name, at in places.items()}


def add_places(city: Path, new: Mapping[str, NamedPlace]) -> None:
    """A name that is taken, in any letter case, moves to its new place."""
    merged = {
        name.casefold(): (name, at) for name, at in [*read_places(city).items(), *new.items()]
    }
    if len(merged) > MAX_PLACES:
        raise CitynavError(f"{city} may have {MAX_PLACES:,} named places, and no more")
    text = json.dumps(dict(merged.values()), indent=1, ensure_ascii=False)
    replace_file(city / FILE, f"{text}\n".encode())


def find_place(city: Path, name: str) -> NamedPlace:
    """Letter case does not count."""
    places, wanted = read_places(city), checked_name(name).casefold()
    if found := [at for each, at in places.items() if each.casefold() == wanted]:
        return found[0]
    known = f"the names are {shortened(', '.join(places), 200)}" if places else "none has a name"
    raise CitynavError(f"no place is named {name!r}: {known}")
