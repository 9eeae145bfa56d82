"""Findings as one HTML page that needs no other file."""

import base64
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import jinja2
import yaml

from citynav.evaluation.metrics import Measures, summarise
from citynav.evaluation.report import figures
from citynav.evaluation.report.findings import Findings, Picture

_NOT_THE_METHOD = {"seed", "device", "cities"}


class _Comparison(NamedTuple):
    world: str
    groups: dict[str, list[Measures]]
    curves: Picture | None
    on_unseen: bool


def render_page(findings: Sequence[Findings], episodes: int, seed: int) -> str:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    templates.filters |= {
        "base64": lambda data: base64.b64encode(data).decode(),
        "summarise": summarise,
        "yaml": lambda settings: yaml.safe_dump(
            settings.model_dump(mode="json"), sort_keys=False, allow_unicode=True
        ),
    }
    runs = list(dict.fromkeys(str(found.run.folder) for found in findings))
    return templates.get_template("page.html").render(
        runs=runs,
        findings=findings,
        comparisons=_comparisons(findings) if len(runs) > 1 else [],
        episodes=episodes,
        seed=seed,
    )


def _comparisons(findings: Sequence[Findings]) -> list[_Comparison]:
    """One for each world. Runs that differ only in their seed make a group."""
    worlds: dict[str, dict[str, list[Findings]]] = defaultdict(lambda: defaultdict(list))
    for found in findings:
        config = found.run.config
        method = config.model_copy(update={"transfer_from": config.transfer_from and "a run"})
        key = f"{len(found.run.city_records)} {method.model_dump_json(exclude=_NOT_THE_METHOD)}"
        worlds[found.world_key][key].append(found)
    comparisons = []
    for methods in worlds.values():
        # The plot's legend has only the numbers, since its font lacks most scripts.
        numbered = dict(enumerate(methods.values(), 1))
        groups = {
            f"{number}: {', '.join(str(f.run.folder) for f in group)}": group
            for number, group in numbered.items()
        }
        scores = {name: [f.headline for f in group] for name, group in groups.items()}
        everyone = [found for group in groups.values() for found in group]
        if len(everyone) == 1:
            continue
        if len(groups) > 1:
            scores["all of these"] = [found.headline for found in everyone]
        curves = _curves(numbered, everyone[0].baselines)
        on_unseen = bool(everyone[0].picture_rows)
        comparisons.append(_Comparison(everyone[0].world, scores, curves, on_unseen))
    return comparisons


def _curves(groups: dict[int, list[Findings]], baselines: dict[str, float]) -> Picture | None:
    curves = {f"group {n}": [f.curve for f in group if f.curve] for n, group in groups.items()}
    if not any(curves.values()):
        return None
    caption = "The mean of each group, in a band of one standard deviation."
    if not all(f.curve and len(f.curve.steps) for group in groups.values() for f in group):
        caption += " Runs that have no curve are left out."
    return Picture("Learning curves", caption, figures.learning(curves, baselines))
