"""Option types and output that several commands share."""

import json
import math
from collections.abc import Callable, Iterator, Mapping
from functools import wraps
from pathlib import Path
from typing import Any

import click

from citynav.user_classes import trusting

PATH = click.Path(path_type=Path)
SEED = click.IntRange(0, 2**63 - 1)
DEVICE = click.Choice(["auto", "cpu", "cuda"])
json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
device_option = click.option(
    "--device", type=DEVICE, default="auto", help="auto means CUDA when there is a GPU."
)
episodes_option = click.option(
    "--episodes",
    type=click.IntRange(1, 10_000),
    default=64,
    help="To score on; 1000 steps each in a city.",
)
evaluation_seed_option = click.option(
    "--seed", type=SEED, default=0, help="No evaluation seed is ever trained on."
)


def display_option(default: str) -> Callable[[Any], Any]:
    return click.option(
        "--display",
        type=click.Choice(["auto", "rviz", "browser", "none"]),
        default=default,
        help="Where to watch; auto is rviz2 if it is installed, and otherwise a page.",
    )


def trust_option(command: Callable[..., None]) -> Callable[..., None]:
    """`--trust`, which holds while the command runs. So do the classes named in its settings."""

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
    """Latitudes and longitudes in turn, with commas between them."""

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
    if as_json:
        click.echo(json.dumps(summary))
        return
    click.echo("\n".join(_lines(summary)))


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


_DIGITS = {
    "oracle_ratio": 3,
    "oracle_ratio_stderr": 3,
    "goal_reward": 1,
    "fail_rate": 3,
    "half_trip_steps": 1,
    "spl": 3,
}

visit_option = click.option(
    "--visit",
    "visits",
    multiple=True,
    type=PATH,
    metavar="CITY",
    help="Score on this city's pictures of the same streets.",
)
change_option = click.option(
    "--change",
    "changes",
    multiple=True,
    metavar="NAME",
    help="Score on changed views: exposure, colour, grey, noise, blur, tilt, occlusion or sky;"
    " all for each in turn, mixed for one an episode, blank for no picture.",
)


def print_scores(summary: Mapping[str, Any]) -> None:
    """The headline's measures, and then a row for each set of pictures."""
    training = summary["training_pictures"]
    print_summary({name: v for name, v in summary.items() if not isinstance(v, Mapping)}, False)
    if probes := {name: value for name, value in training.items() if name not in summary}:
        print_summary({"training_pictures": probes}, False)
    for title, scores in {"pictures": summary, **summary.get("cities", {})}.items():
        rows = list(_rows(scores))
        width = max(len(title), *(len(label) for label, _, _ in rows))
        click.echo(f"\n{title:{width}}  {'  '.join(name.rjust(5) for name in _DIGITS)}")
        for label, measures, remark in rows:
            cells = (_cell(name, measures[name]) for name in _DIGITS)
            click.echo(f"{label:{width}}  {'  '.join(cells)}  {remark}".rstrip())


def _rows(summary: Mapping[str, Any]) -> Iterator[tuple[str, Mapping[str, Any], str]]:
    if summary["unseen_sets"]:
        yield "unseen, mean", summary, ""
    yield "training pictures", summary["training_pictures"], ""
    for folder, visit in summary["visits"].items():
        remark = f"covers {visit['coverage']:.1%} of the city"
        if visit["coverage"] < 1:
            remark += f"; {visit['uncovered_steps']:.1%} of the steps had no picture"
        yield folder, visit, remark if visit["unseen"] else f"not unseen: trained on; {remark}"
        yield from ((f"  + {name}", each, "") for name, each in visit["changes"].items())
    for name, measures in summary["changes"].items():
        if name == "blank":
            yield name, measures, "a control: not in the mean"
        elif not summary["visits"]:
            yield name, measures, ""


def _cell(name: str, value: float | None) -> str:
    return ("-" if value is None else f"{value:.{_DIGITS[name]}f}").rjust(len(name))
