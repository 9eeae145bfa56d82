"""`--visit` and `--change` of `eval` and `report`, and the table of their scores."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import click

from citynav.cli.options import PATH, print_facts
from citynav.errors import CitynavError

_DIGITS = {"oracle_ratio": 3, "goal_reward": 1, "fail_rate": 3, "half_trip_steps": 1, "spl": 3}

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


def refuse_pictures(run: object, visits: tuple[Path, ...], changes: tuple[str, ...]) -> None:
    """For a run that learned GridWorld."""
    if visits or changes:
        raise CitynavError(
            f"{run} learned GridWorld, which has no camera: it takes no --visit or --change"
        )


def print_scores(facts: Mapping[str, Any]) -> None:
    """The headline's measures, and then a row for each set of pictures."""
    training = facts["training_pictures"]
    print_facts({name: v for name, v in facts.items() if not isinstance(v, Mapping)}, False)
    if probes := {name: value for name, value in training.items() if name not in facts}:
        print_facts({"training_pictures": probes}, False)
    for title, scores in {"pictures": facts, **facts.get("cities", {})}.items():
        rows = list(_rows(scores))
        width = max(len(title), *(len(label) for label, _, _ in rows))
        click.echo(f"\n{title:{width}}  {'  '.join(name.rjust(5) for name in _DIGITS)}")
        for label, measures, remark in rows:
            cells = (_cell(name, measures[name]) for name in _DIGITS)
            click.echo(f"{label:{width}}  {'  '.join(cells)}  {remark}".rstrip())


def _rows(facts: Mapping[str, Any]) -> Iterator[tuple[str, Mapping[str, Any], str]]:
    if facts["unseen_sets"]:
        yield "unseen, mean", facts, ""
    yield "training pictures", facts["training_pictures"], ""
    for folder, visit in facts["visits"].items():
        remark = f"covers {visit['coverage']:.1%} of the city"
        if visit["coverage"] < 1:
            remark += f"; {visit['uncovered_steps']:.1%} of the steps had no picture"
        yield folder, visit, remark if visit["unseen"] else f"not unseen: trained on; {remark}"
        yield from ((f"  + {name}", each, "") for name, each in visit["changes"].items())
    for name, measures in facts["changes"].items():
        if name == "blank":
            yield name, measures, "a control: not in the mean"
        elif not facts["visits"]:
            yield name, measures, ""


def _cell(name: str, value: float | None) -> str:
    return ("-" if value is None else f"{value:.{_DIGITS[name]}f}").rjust(len(name))
