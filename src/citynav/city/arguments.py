"""Checking what `import_city` and `generate_city` are given, as click does for the commands."""

import math
import os
import reprlib
from collections.abc import Collection, Iterable, Mapping, Set
from contextlib import suppress
from datetime import datetime, timezone
from numbers import Integral, Real
from pathlib import Path
from typing import Any

import numpy as np

from citynav.city import view_sizes
from citynav.compat import parse_iso_time
from citynav.errors import CitynavError


def whole_number(name: str, value: Any, least: int, most: int | None = None) -> int:
    is_whole = isinstance(value, Integral) and not isinstance(value, bool)
    if not is_whole or value < least or (most is not None and value > most):
        reach = "up" if most is None else f"to {most:,}"
        raise _refusal(name, value, f"a whole number from {least} {reach}")
    return int(value)


def number(name: str, value: Any, least: float = -math.inf, most: float = math.inf) -> float:
    if not (_is_finite(value) and least <= value <= most):
        bounded = math.isfinite(least) or math.isfinite(most)
        wanted = f"a number from {least:g} to {most:g}" if bounded else "a finite number"
        raise _refusal(name, value, wanted)
    return float(value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise _refusal(name, value, "True or False")
    return bool(value)


def choice(name: str, value: Any, choices: Collection[str]) -> Any:
    if not isinstance(value, str) or value not in choices:
        raise _refusal(name, value, f"one of {', '.join(choices)}")
    return value


def names(name: str, value: Any) -> tuple[str, ...]:
    """Of one string, or of several."""
    found = tuple(value) if _holds_items(value) else (value,)
    if not all(isinstance(each, str) for each in found):
        raise _refusal(name, value, "a name or several names")
    return found


def coordinates(name: str, value: Any, parts: tuple[str, ...]) -> tuple[float, ...]:
    """Latitudes and longitudes in turn, one for each of `parts`."""
    ordered = _holds_items(value) and not isinstance(value, Set | Mapping)
    found = tuple(value) if ordered else ()
    if len(found) != len(parts) or not all(map(_is_finite, found)):
        raise _refusal(name, value, f"({', '.join(parts)}) as numbers, in degrees")
    if any(abs(degrees) > (90, 180)[i % 2] for i, degrees in enumerate(found)):
        raise _refusal(name, value, "latitudes within 90 degrees and longitudes within 180")
    return tuple(map(float, found))


def path(name: str, value: Any) -> Path:
    """With `~` expanded, as a shell would have done."""
    text = os.fspath(value) if isinstance(value, str | os.PathLike) else None
    if not isinstance(text, str) or "\0" in text:
        raise _refusal(name, value, "a path")
    try:
        return Path(text).expanduser()
    except RuntimeError:  # no such user, so a shell would leave it too
        return Path(text)


def paths(name: str, value: Any) -> tuple[Path, ...]:
    """Of one path, or of several."""
    return tuple(path(name, each) for each in (value if _holds_items(value) else [value]))


def moment(name: str, value: Any) -> datetime:
    """In UTC, unless it names another zone."""
    with suppress(ValueError, TypeError):
        found = value if isinstance(value, datetime) else parse_iso_time(value)
        return found if found.tzinfo else found.replace(tzinfo=timezone.utc)
    raise _refusal(name, value, "a date and a time in ISO 8601, such as 2026-05-01T14:30:00+02:00")


def band(
    view_size_px: Any, view_field_deg: Any, view_size: Any, view_field: Any
) -> view_sizes.Band:
    """For a view whose size and field may each go by either of two names."""
    size = _either(view_sizes.VIEW_SIZE, view_size_px=view_size_px, view_size=view_size)
    field = _either(
        view_sizes.FIELD_OF_VIEW_DEG, view_field_deg=view_field_deg, view_field=view_field
    )
    return view_sizes.Band.for_view(
        whole_number(*size, view_sizes.MIN_VIEW_PX, view_sizes.MAX_VIEW_PX),
        number(*field, view_sizes.MIN_FIELD_DEG, view_sizes.MAX_FIELD_DEG),
    )


def _either(default: float, **synonyms: Any) -> tuple[str, Any]:
    given = [(name, value) for name, value in synonyms.items() if value is not None]
    if len(given) > 1:
        raise CitynavError(f"{' and '.join(synonyms)} are the same option: give only one")
    return given[0] if given else (next(iter(synonyms)), default)


def _holds_items(value: Any) -> bool:
    is_scalar = isinstance(value, str | bytes) or getattr(value, "ndim", 1) == 0
    return isinstance(value, Iterable) and not is_scalar


def _is_finite(value: Any) -> bool:
    with suppress(OverflowError):
        return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)
    return False


def _refusal(name: str, value: Any, wanted: str) -> CitynavError:
    return CitynavError(f"{name} is {' '.join(reprlib.repr(value).split())}: give {wanted}")
