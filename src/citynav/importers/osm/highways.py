"""Which of OpenStreetMap's ways are streets, and which of those are closed to the public."""

from collections.abc import Mapping

_MAIN = ("motorway", "trunk", "primary", "secondary", "tertiary")
_STREETS = {*_MAIN, *(f"{kind}_link" for kind in _MAIN)}
_STREETS |= {"residential", "unclassified", "living_street", "pedestrian", "service", "road"}
_PATHS = {"footway", "path", "cycleway", "track"}
_NO_THROUGH_WAY = {"driveway", "parking_aisle", "drive-through", "emergency_access"}
_FOR_WALKING = {"footway", "path", "pedestrian"}
_PUBLIC_MODES = ("foot", "bicycle", "vehicle", "motor_vehicle", "motorcar")
_CLOSED = {"private", "no"}
_OPEN = {"yes", "designated", "official", "permissive", "destination"}


def is_street(tags: Mapping[str, str], footpaths: bool) -> bool:
    kind = tags.get("highway")
    if kind in _PATHS:
        wanted = footpaths and tags.get("footway") != "sidewalk"
    else:
        wanted = kind in _STREETS and tags.get("service") not in _NO_THROUGH_WAY
    return wanted and tags.get("area") != "yes" and tags.get("indoor", "no") == "no"


def is_private(tags: Mapping[str, str]) -> bool:
    """A tag for one way of travelling, such as `foot=yes`, overrides the general `access`."""
    access = _values(tags, "access")
    closed = bool(access & _CLOSED and not access & _OPEN) or (
        tags.get("highway") in _FOR_WALKING and tags.get("foot") == "private"
    )
    return closed and not any(_values(tags, mode) & _OPEN for mode in _PUBLIC_MODES)


def _values(tags: Mapping[str, str], key: str) -> set[str]:
    return {value.strip() for value in tags.get(key, "").lower().split(";")}
