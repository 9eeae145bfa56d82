"""The base of every group of settings."""

import re
from collections.abc import Iterable, Iterator, Mapping
from difflib import SequenceMatcher
from inspect import isclass
from pathlib import Path
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ConfigDict, ValidationError

from citynav.errors import CitynavError, shortened

CONFIG_FOLDER = Path(__file__).parent / "config"
_NEAR = 0.8


class Settings(BaseModel):
    """Frozen, typed and strict about keys. A field's docstring is its description everywhere."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True
    )


SettingsT = TypeVar("SettingsT", bound=Settings)


def validate(
    kind: type[SettingsT], values: Mapping[str, Any], also: Iterable[str] = ()
) -> SettingsT:
    """Build settings from a user's values, or raise one line about the first wrong one.

    `also` are the caller's other options, which a misspelt key may have meant.
    """
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        fault = error.errors()[0]
        key = ".".join(map(str, fault["loc"])) or kind.__name__.removesuffix("Settings").lower()
        key = shortened(key)
        if fault["type"] == "extra_forbidden":
            raise CitynavError(
                f"{key} is not a setting{nearest(key, [*_keys(kind), *also])}"
            ) from error
        if fault["type"] == "value_error":
            raise CitynavError(str(fault["ctx"]["error"])) from error
        if fault["type"] == "missing":
            raise CitynavError(f"{key} must be given") from error
        value = shortened(repr(fault["input"]))
        raise CitynavError(f"{key} is {value}: {fault['msg'].lower()}") from error


def nearest(key: str, known: Iterable[str]) -> str:
    """The end of a message, naming the known key that is near this one, if any is.

    A key is near if it is spelt almost alike, or has all the words of the other. Its last part
    counts on its own too, for a right name under the wrong heading.
    """
    key = key.lower().replace("-", "_")[:100]

    def likeness(other: str) -> tuple[float, float]:
        leaves = key.rpartition(".")[2], other.rpartition(".")[2]
        spelling = SequenceMatcher(None, *leaves).ratio()
        ours, theirs = (set(leaf.split("_")) for leaf in leaves)
        wording = ours <= set(re.split("[._]", other)) or (theirs <= ours and len(theirs) > 1)
        return max(spelling, _NEAR * wording), SequenceMatcher(None, key, other).ratio()

    best = max(known, key=likeness, default="")
    return f"; the nearest is {best}" if likeness(best)[0] >= _NEAR else ""


def _keys(kind: type[Settings]) -> Iterator[str]:
    for name, field in kind.model_fields.items():
        yield name
        for inner in (field.annotation, *get_args(field.annotation)):
            if isclass(inner) and issubclass(inner, Settings):
                yield from (f"{name}.{key}" for key in _keys(inner))
