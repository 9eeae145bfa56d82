"""The base of every group of settings."""

from collections.abc import Iterator, Mapping
from difflib import SequenceMatcher
from inspect import isclass
from pathlib import Path
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ConfigDict, ValidationError

from citynav.errors import CitynavError

CONFIG_FOLDER = Path(__file__).parent / "config"


class Settings(BaseModel):
    """Frozen, typed and strict about keys. A field's docstring is its description everywhere."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True
    )


SettingsT = TypeVar("SettingsT", bound=Settings)


def validate(kind: type[SettingsT], values: Mapping[str, Any]) -> SettingsT:
    """Settings from users' values, or one line about the first that is wrong."""
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        fault = error.errors()[0]
        key = ".".join(map(str, fault["loc"]))
        if fault["type"] == "extra_forbidden":
            raise CitynavError(
                f"{key} is not a setting; the nearest is {_nearest(key, kind)}"
            ) from error
        if fault["type"] == "value_error":
            raise CitynavError(str(fault["ctx"]["error"])) from error
        if fault["type"] == "missing":
            raise CitynavError(f"{key} must be given") from error
        raise CitynavError(f"{key} is {fault['input']!r}: {fault['msg'].lower()}") from error


def _nearest(key: str, kind: type[Settings]) -> str:
    """Its last part counts on its own too, for a right name under the wrong heading."""
    key = key.lower().replace("-", "_")[:100]

    def likeness(known: str) -> tuple[bool, float]:
        leaves = key.rpartition(".")[2], known.rpartition(".")[2]
        ratio = SequenceMatcher(None, key, known).ratio() + SequenceMatcher(None, *leaves).ratio()
        return leaves[0] == leaves[1], ratio

    return max(_keys(kind), key=likeness)


def _keys(kind: type[Settings]) -> Iterator[str]:
    for name, field in kind.model_fields.items():
        yield name
        for inner in (field.annotation, *get_args(field.annotation)):
            if isclass(inner) and issubclass(inner, Settings):
                yield from (f"{name}.{key}" for key in _keys(inner))
