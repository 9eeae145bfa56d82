"""`--visit` and `--change` of `eval` and `report`, and the table of their scores."""

from collections.abc import Iterator, Mapping
from typing import Any

import click

from citynav.cli.options import PATH, print_summary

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
