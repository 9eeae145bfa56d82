"""Option types and output that several commands share."""

import json
import math
from collections.abc import Callable, Iterator, Mapping
from functools import wraps
from pathlib import Path
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin

import click
from pydantic.fields import FieldInfo

from citynav.settings import Settings
from citynav.user_classes import trusting

PATH = click.Path(path_type=Path)
SEED = click.IntRange(0, 2**63 - 1)
json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
device_option = click.option(
    "--device",
    type=click.Choice(["auto", "cpu", "cuda"]),
    default="auto",
    help="auto means CUDA when there is a GPU.",
)


def options_of(kind: type[Settings], *left_out: str) -> Callable[[Any], Any]:
    """An option for each of the model's fields, but `trust` and those `left_out`."""

    def decorate(command: Any) -> Any:
        for name, field in reversed(kind.model_fields.items()):
            if name not in ("trust", *left_out):
                command = _option(name, field)(command)
        return command

    return decorate


def _option(name: str, field: FieldInfo) -> Callable[[Any], Any]:
    kind: Any = field.annotation
    is_repeated = get_origin(kind) is tuple
    if get_origin(kind) in (tuple, Union, UnionType):
        kind = get_args(kind)[0]
    arguments: dict[str, Any] = {"required": True} if field.is_required() else {}
    if kind is bool:
        arguments["is_flag"] = True
    elif get_origin(kind) is Literal:
        arguments["type"] = click.Choice(get_args(kind))
    else:
        arguments["type"] = PATH if kind is Path else kind
    if not field.is_required():
        arguments["default"] = field.default
    flag = "--" + (field.alias or name).replace("_", "-")
    text = str(field.description) + " May be repeated." * is_repeated
    return click.option(
        flag, name, multiple=is_repeated, metavar=field.title, help=text, **arguments
    )


def display_option(default: str) -> Callable[[Any], Any]:
    return click.option(
        "--display",
        type=click.Choice(["auto", "rviz", "browser", "none"]),
        default=default,
        help="Where to watch; auto is rviz2 if it is installed, and otherwise a page.",
    )


def trust_option(command: Callable[..., None]) -> Callable[..., None]:
    """Adds `--trust`. The command may import those classes, and those that its settings name."""

    @wraps(command)
    def trusted_command(trust: tuple[str, ...], **options: Any) -> None:
        names = list(trust)
        if options.get("config") or options.get("assignments"):
            from citynav.learning.config import asked_layer, named_classes

            names += named_classes(options["config"], asked_layer(options.get("assignments", ())))
        with trusting(names):
            command(**options)

    return click.option(
        "--trust",
        multiple=True,
        metavar="MODULE:CLASS",
        help="Allow this class, which a stored run names, to be imported and run.",
    )(trusted_command)


class Coordinates(click.ParamType):
    """An option's type for latitudes and longitudes in turn, with commas between them."""

    def __init__(self, name: str) -> None:
        self.name = name

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        parts = value.split(",")
        if len(parts) != len(self.name.split(",")):
            self.fail(f"expected {self.name} in degrees, got {value!r}", param, ctx)
        numbers = tuple(click.FLOAT.convert(part, param, ctx) for part in parts)
        if not all(abs(number) <= (90, 180)[i % 2] for i, number in enumerate(numbers)):
            self.fail(f"{value!r}: latitudes reach 90 and longitudes 180", param, ctx)
        return numbers


def finite(_ctx: click.Context, _param: click.Parameter, value: float | None) -> float | None:
    if value is not None and not math.isfinite(value):
        raise click.BadParameter(f"{value} is not a finite number")
    return value


def print_summary(summary: Mapping[str, object], as_json: bool) -> None:
    click.echo(json.dumps(summary) if as_json else "\n".join(_lines(summary)))


def _lines(summary: Mapping[str, object], indent: str = "") -> Iterator[str]:
    summary = {name: value for name, value in summary.items() if name != "by_episode"}
    width = max(map(len, summary))
    for name, value in summary.items():
        if isinstance(value, Mapping):
            yield indent + name
            yield from _lines(value, indent + "  ")
        else:
            text = round(value, 3) if isinstance(value, float) else "-" if value is None else value
            yield f"{indent}{name:{width}}  {text}"
